"""The command line of the dry run."""

import argparse
from pathlib import Path

from benchmarks.dryrun.cells import DEFAULT_CASES, DEFAULT_RANKS, DEFAULT_WARM_UP, KINDS, SHAPES
from benchmarks.dryrun.machines import MACHINES

_EPILOG = f"""\
cases: SHAPE-DTYPE-TOKENS[-muon|-muonadam][-accumN], with the tokens of one rank's micro-batch
  default: {" ".join(DEFAULT_CASES)}
  shapes: {", ".join(SHAPES)}; 1b:layers=8,tied=false; layers=8,width=512,vocabulary=32000

contenders: {", ".join(KINDS)}
  ours:bucket_cap_mb=100,master_dtype=fp32   passes any keywords to ShardedOptimizer
  ours:overlap                               calls overlap_gather
  ours:average                               keeps a WeightAverage
  fsdp2:always_sync                          accumulates without no_sync(); for any contender"""


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.dryrun",
        description="Simulates the time of a step at full size on GPUs, and finds its peak memory.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--cases", nargs="+", default=DEFAULT_CASES, metavar="CASE", help="see below")
    add("--contenders", nargs="+", default=list(KINDS), metavar="NAME", help="default: all four")
    add("--ranks", nargs="+", type=int, default=[DEFAULT_RANKS], help="default: %(default)s")
    add(
        "--warm-up",
        type=int,
        default=DEFAULT_WARM_UP,
        metavar="STEPS",
        help="the fewest steps before the timed one (default: %(default)s)",
    )
    add(
        "--trace",
        nargs="+",
        choices=MACHINES,
        default=[],
        metavar="MACHINE",
        help=f"write each timed step as a Chrome trace, on any of {', '.join(MACHINES)}",
    )
    add("--quick", action="store_true", help="rank 0 stands for all: faster, and approximate")
    add("--fresh", action="store_true", help="record anew, though the code has not changed")
    add("--no-chart", dest="chart", action="store_false", help="skip the chart")
    add(
        "--output",
        type=Path,
        default=Path("build/benchmarks"),
        metavar="FOLDER",
        help="for dryrun.md, dryrun.json, dryrun.png and the traces (default: %(default)s)",
    )
    return parser.parse_args(arguments)
