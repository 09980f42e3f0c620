"""The options of ``python -m zero1_optim demo``."""

import argparse
import os
from datetime import timedelta
from pathlib import Path

from ..comm.launch import read_launch, rendezvous_url
from .compare import CHECKED_STEPS
from .job import Job
from .text import MAX_BYTES, read_text

SUMMARY = "train a small transformer with ShardedAdamW and with DDP plus AdamW, and compare"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 0 if the two runs agree, and 3 if they do not."
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help=f"train on this file's first {MAX_BYTES >> 20} MiB, in any encoding "
        "(default: the language reference that comes with Python)",
    )
    parser.add_argument(
        "--steps",
        type=_positive,
        default=CHECKED_STEPS,
        metavar="N",
        help=f"steps to train; the runs are compared after at most {CHECKED_STEPS} "
        "(default: %(default)s)",
    )
    parser.add_argument(
        "--ranks",
        type=_positive,
        metavar="N",
        help="local ranks to start when there is no launcher (default: 2)",
    )
    parser.add_argument(
        "--backend",
        choices=["gloo", "nccl"],
        help="gloo runs on the CPU (default: on GPUs where there are some)",
    )
    parser.add_argument(
        "--timeout",
        type=_positive,
        default=120,
        metavar="SECONDS",
        help="how long to wait for another rank (default: %(default)s)",
    )


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    try:
        text = read_text(args.text)
        launch = read_launch(os.environ)
        if launch.size > 1:
            rendezvous_url(launch, os.environ)  # so that a missing address gets no traceback
    except OSError as error:
        parser.error(f"cannot read --text {args.text}: {error.strerror}")
    except ValueError as error:
        parser.error(str(error))

    job = Job(text, args.steps, args.backend, timedelta(seconds=args.timeout))
    if launch.launcher is None:
        return job.spawn(args.ranks or 2)
    if args.ranks not in (None, launch.size):
        parser.error(f"{launch.launcher.name} started {launch.size} ranks; leave out --ranks")
    return job.join()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)
