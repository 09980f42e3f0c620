"""The options of ``zero1-optim run``."""

import argparse
import json
import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from . import program
from .report import is_first_rank
from .startup._zero1_optim_hooks import add_note

SUMMARY = "run a training command as it is, with its optimizers sharded"
_SUPERVISOR = str(Path(__file__).resolve().with_name("supervisor.py"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    program.add_arguments(parser)


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> NoReturn:
    words, settings = program.read_arguments(parser, args)
    outer = json.loads(os.environ.get("ZERO1_OPTIM_RUN", "{}"))
    if os.path.exists(outer.get("notes", "")):
        _join(outer, words, settings)
    descriptor, notes = tempfile.mkstemp(prefix="zero1_optim-")
    os.close(descriptor)
    environ = program.environment({**settings, "notes": notes, "speaks": is_first_rank()})
    # A fresh Python, which gives back the memory that torch has taken in this one.
    os.execve(sys.executable, [sys.executable, "-I", "-S", _SUPERVISOR, *words], environ)


def _join(outer: dict[str, Any], words: list[str], settings: dict[str, Any]) -> NoReturn:
    """A shell script with this command in it is itself under ``run`` or ``compare``.

    That one must go on hearing from the workers, so it stays in charge, and its flags prevail.
    """
    if settings["require"]:
        add_note(outer["notes"], "require", "")
    flags, require = settings["flags"] | outer["flags"], settings["require"] or outer["require"]
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    os.execve(words[0], words, program.environment(outer | {"flags": flags, "require": require}))
