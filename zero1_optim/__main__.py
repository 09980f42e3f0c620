"""``zero1-optim`` and ``python -m zero1_optim``: picks the subcommand."""

import argparse
import sys
from collections.abc import Sequence

from .checkpoint import export as export_command
from .compare import command as compare_command
from .demo import command as demo_command
from .memory import command as estimate_command
from .run import command as run_command


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line and returns its exit status."""
    commands = {
        "run": run_command,
        "compare": compare_command,
        "demo": demo_command,
        "estimate": estimate_command,
        "export": export_command,
    }
    by_script = sys.argv[0].endswith("zero1-optim")
    parser = argparse.ArgumentParser(prog="zero1-optim" if by_script else "python -m zero1_optim")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in commands.items():
        summary = command.SUMMARY
        command.add_arguments(subparsers.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    return commands[args.command].run(subparsers.choices[args.command], args)


if __name__ == "__main__":
    sys.exit(main())
