"""The options of ``zero1-optim compare``."""

import argparse
import contextlib
import json
import os
import signal
import sys
from pathlib import Path

from ..comm.launch import read_launch
from ..flags import positive
from ..run import program
from ..run.supervisor import unmet_requirement
from . import table
from .gaps import measure
from .job import Job, JobFailed
from .recorder import PLAIN, SHARDED
from .verdict import UNDECIDED, judge

SUMMARY = "run a training command plain and sharded, and compare results, time and memory"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", type=positive, default=20, metavar="N", help="of each run (default: 20)")
    add("--json", type=_path, metavar="FILE", help="write the result there too")
    program.add_arguments(parser)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # a shell leaves the tilde in --json=~/result.json


def _is_writable(path: Path) -> bool:
    if os.path.exists(path):
        return not path.is_dir() and os.access(path, os.W_OK)
    return os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    job = Job(*program.read_arguments(parser, args), args.steps)
    if args.json and not _is_writable(args.json):
        parser.error(f"cannot write {args.json}; give --json a file in a folder that exists")
    with contextlib.suppress(ValueError):  # the script may set the rest itself
        if read_launch(os.environ).size > 1:
            parser.error("this is one rank of a job; put compare in front of the launcher")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))  # which ends the job
    print(
        f"The command runs twice, plain and sharded, and is killed after {job.steps} optimizer "
        "steps. If the runs differ, it runs up to twice more. Each run writes whatever the "
        "command writes until then.",
        file=sys.stderr,
    )
    try:
        plain, sharded = job.run(PLAIN, "plain"), job.run(SHARDED, "sharded")
        if args.require and (problem := unmet_requirement(sharded.notes)):
            raise JobFailed(f"--require failed: {problem}")
        gaps = measure(plain, sharded)
        verdict = judge(job, plain, gaps)
    except JobFailed as error:
        print(error, file=sys.stderr)
        result = {"agree": False, "verdict": "failed", "explanation": str(error)}
        status = UNDECIDED
    else:
        result, status = table.result(plain, sharded, gaps, verdict), verdict.status
        print(table.show(result))
    if args.json:
        args.json.write_text(json.dumps(result, indent=2) + "\n")
    return status
