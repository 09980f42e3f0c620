"""Races zero1_optim against its peers.

python -m benchmarks.speed.race --help
torchrun --nproc-per-node 8 -m benchmarks.speed.race
"""

import argparse
import os
import sys

import torch

from benchmarks.common.errors import BenchmarkError
from benchmarks.memory import can_measure
from benchmarks.speed.race.cases import CaseSetup
from benchmarks.speed.race.jobs import Launcher, launcher_size
from benchmarks.speed.race.link import LinkUnavailable
from benchmarks.speed.race.measure import measure
from benchmarks.speed.race.options import parse_options
from benchmarks.speed.race.report import Report
from benchmarks.speed.race.schedule import schedule


def main(arguments: list[str] | None = None) -> None:
    try:
        _race(parse_options(arguments))
    except BenchmarkError as error:
        sys.exit(f"error: {error}")


def _race(options: argparse.Namespace) -> None:
    leader = launcher_size() is None or os.environ["RANK"] == "0"
    report = Report(options.output, leader, options.bucket_cap_mb)
    options.device = _choose_device(options.device)
    if options.memory and not can_measure(options.device):
        report.note("skipped the memory pass: on the CPU it takes Linux with glibc")
        options.memory = False
    cases = schedule(options, report.note)
    launcher = Launcher(options.device, {name for case in cases for name in case.contenders})
    report.prepare()
    for case in cases:
        setup = CaseSetup.of(case, torch.device(options.device), options.bucket_cap_mb)
        try:
            report.add(measure(launcher, setup, memory=options.memory, progress=leader))
        except LinkUnavailable as reason:
            report.note(f"skipped case {case.name}, which needs a slow link: {reason}")
    if not report.results:
        raise BenchmarkError("every chosen case was skipped; the notes above say why")
    report.finish()
    # The leader alone fails: torchrun would stop it in mid-report if another rank did.
    if leader and (disagreements := report.disagreements()):
        raise BenchmarkError(
            "the contenders did not train alike, so their figures cannot be compared; "
            "the losses in race.json show where they part:\n  " + "\n  ".join(disagreements)
        )


def _choose_device(wanted: str | None) -> str:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise BenchmarkError("--device cuda was given, but torch sees no GPU; use --device cpu")
    return wanted or ("cuda" if torch.cuda.is_available() else "cpu")


if __name__ == "__main__":
    main()
