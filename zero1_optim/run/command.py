"""The options of ``zero1-optim run``."""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from . import program
from .report import is_first_rank

SUMMARY = "run a training command as it is, with its optimizers sharded"
_SUPERVISOR = str(Path(__file__).resolve().with_name("supervisor.py"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    program.add_arguments(parser)


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> NoReturn:
    words, settings = program.read_arguments(parser, args)
    descriptor, notes = tempfile.mkstemp(prefix="zero1_optim-")
    os.close(descriptor)
    environ = program.environment({**settings, "notes": notes, "speaks": is_first_rank()})
    # A fresh Python, which gives back the memory that torch has taken in this one.
    os.execve(sys.executable, [sys.executable, "-I", "-S", _SUPERVISOR, *words], environ)
