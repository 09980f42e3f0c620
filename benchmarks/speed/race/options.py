"""The command line of the race."""

import argparse
import math
from pathlib import Path

from benchmarks.common.contenders import CONTENDERS
from benchmarks.common.model import SHAPES
from benchmarks.speed.race.cases import CASES, DEFAULT_CASES


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.speed.race",
        description="Races zero1_optim against its peers. Starts local ranks, or joins torchrun.",
        epilog=_catalogue(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, metavar="NAME", help="default: those marked * below")
    add("--contenders", nargs="+", choices=CONTENDERS, metavar="NAME", help="default: by case")
    add("--rounds", type=_count, help="turns that each contender gets (default: by case)")
    add("--steps", type=_count, help="timed steps in a turn (default: by case)")
    add("--bucket-cap-mb", type=_size, metavar="MB", help="for zero1_optim (default: its own)")
    add("--no-memory", dest="memory", action="store_false", help="skip the memory pass")
    add("--model", choices=SHAPES, help="in place of each case's model")
    add("--tokens", type=_count, help="in place of each case's tokens a rank")
    add("--ranks", type=_count, help="in place of each distributed case's number of local ranks")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    add(
        "--output",
        type=Path,
        default=Path("build/benchmarks"),
        metavar="FOLDER",
        help="for race.md, race.json and race.png (default: %(default)s)",
    )
    return parser.parse_args(arguments)


def _catalogue() -> str:
    cases = [
        f"{'*' if case in DEFAULT_CASES else ' '} {name:<19}{case.describe()}"
        for name, case in CASES.items()
    ]
    contenders = [f"  {name:<22}{contender.label}" for name, contender in CONTENDERS.items()]
    return "\n".join(["cases:", *cases, "", "contenders:", *contenders])


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _size(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
