"""The options of ``python -m zero1_optim run``."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from ..flags import add_option_flags, given_flags, read_options
from .report import is_first_rank

SUMMARY = "run a DDP training script as it is, with its optimizers sharded"
_STARTUP = str(Path(__file__).resolve().with_name("startup"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module) [its arguments]"
    parser.allow_abbrev = False  # argparse would match the script's flags against ours
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, not a file")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    add_option_flags(parser)


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> NoReturn:
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        parser.error("name the script to run, or a module after -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("python's -E, -I and -S would keep us out of the script; leave them out")
    try:
        read_options(flags := given_flags(args))
    except ValueError as error:
        parser.error(str(error))

    settings = {"flags": flags, "prefix": sys.prefix, "pid": os.getpid(), "unreported": None}
    if is_first_rank():
        descriptor, settings["unreported"] = tempfile.mkstemp(prefix="zero1_optim-")
        os.close(descriptor)
    path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    environ = {**os.environ, "PYTHONPATH": path, "ZERO1_OPTIM_RUN": json.dumps(settings)}
    python = [sys.executable, *_python_options(), "-m" if args.module else "--"]
    os.execve(sys.executable, [*python, *program], environ)


def _python_options() -> list[str]:
    """What stood between ``python`` and ``-m zero1_optim``, such as torchrun's ``-u``."""
    *options, module = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    ending = module if module.startswith("-") else options.pop()  # as -m, -um or -mzero1_optim
    letters = ending.partition("m")[0]
    return options if letters == "-" else [*options, letters]
