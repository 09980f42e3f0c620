"""The user's command: how it is given, what starts it, and the variables that reach into it.

The command may be a launcher or a shell script, with the training many processes below it. So the
options travel in one inherited variable, ``ZERO1_OPTIM_RUN``, and no shell comes in between to
change the arguments. A worker that does not inherit the environment is not reached.
"""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from ..flags import add_option_flags, given_flags, read_options, with_flags

_STARTUP = str(Path(__file__).resolve().with_name("startup"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module | command) [its arguments]"
    parser.allow_abbrev = False  # argparse would match the script's flags against ours
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, not a file")
    parser.add_argument(
        "--require", action="store_true", help="fail unless every optimizer is sharded"
    )
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    add_option_flags(parser)


def read_arguments(
    parser: argparse.ArgumentParser, args: argparse.Namespace
) -> tuple[list[str], dict[str, Any]]:
    """The words to execute, and the settings for its processes."""
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        parser.error("name the script or command to run, or a module after -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("python's -E, -I and -S would keep us out of the script; leave them out")
    try:
        read_options(flags := given_flags(args))
    except ValueError as error:
        parser.error(with_flags(str(error)))
    try:
        start = [*_python(), "-m", program[0]] if args.module else _start_of(program[0])
    except (ValueError, OSError) as error:
        parser.error(str(error))
    return [*start, *program[1:]], {"flags": flags, "require": args.require}


def environment(settings: dict[str, Any]) -> dict[str, str]:
    """PYTHONPATH serves where ``zero1_optim.pth`` is not installed, as in a bare clone."""
    path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    settings = {**settings, "prefix": sys.prefix, "startup": _STARTUP}
    return {**os.environ, "PYTHONPATH": path, "ZERO1_OPTIM_RUN": json.dumps(settings)}


def _start_of(name: str) -> list[str]:
    """As python and the shell find it. A file in the working directory needs no ``./`` or x bit."""
    path, script = Path(name), [*_python(), "--", name]
    if " " in name and not os.path.exists(name):  # as when a whole command is in quotes
        return [_find(name)]
    if path.suffix in (".py", ".pyc", ".pyz", ".zip") or (path / "__main__.py").is_file():
        return script
    if not path.is_file():
        return [_find(name)]
    with path.open("rb") as file:
        first = file.readline(4096).removeprefix(b"\xef\xbb\xbf")
    if first.startswith(b"#!") and (interpreter := os.fsdecode(first[2:]).strip().split(None, 1)):
        if b"python" in first:
            return script
        return [_find(interpreter[0]), *interpreter[1:], name]
    if b"\0" in first:  # a compiled program
        return [str(path.absolute())]
    return [shutil.which("bash") or _find("sh"), name] if path.suffix == ".sh" else script


def _find(name: str) -> str:
    """The console scripts of our own environment count, though it may not be activated."""
    found = shutil.which(name) or shutil.which(name, path=os.path.dirname(sys.executable))
    if found is None:
        raise ValueError(
            f"{name!r} is neither a file nor a command on PATH; give the command and each of its "
            "arguments as separate words, and set variables in front of ours"
        )
    return found


def _python() -> list[str]:
    return [sys.executable, *_python_options()]


def _python_options() -> list[str]:
    """What stood between ``python`` and ``-m zero1_optim``, such as torchrun's ``-u``."""
    *options, module = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1] or [""]
    if not module.endswith("zero1_optim"):  # the console script
        return options
    ending = module if module.startswith("-") else options.pop()  # as -m, -um or -mzero1_optim
    letters = ending.partition("m")[0]
    return options if letters == "-" else [*options, letters]
