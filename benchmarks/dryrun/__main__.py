"""python -m benchmarks.dryrun --help"""

import argparse
import itertools
import sys

from benchmarks.common.errors import BenchmarkError
from benchmarks.dryrun.cells import Case, Cell, Contender
from benchmarks.dryrun.machines import MACHINES
from benchmarks.dryrun.options import parse_options
from benchmarks.dryrun.replay import Replay
from benchmarks.dryrun.report import Report
from benchmarks.dryrun.results import Entry, Result
from benchmarks.dryrun.simulator import Simulator
from benchmarks.dryrun.timeline import write_timeline


def main(arguments: list[str] | None = None) -> None:
    try:
        _run(parse_options(arguments))
    except BenchmarkError as error:
        sys.exit(f"error: {error}")


def _run(options: argparse.Namespace) -> None:
    contenders = list(map(Contender.parse, options.contenders))
    tables = [
        [Cell(case, contender, ranks, options.warm_up, options.quick) for contender in contenders]
        for case, ranks in itertools.product(map(Case.parse, options.cases), options.ranks)
    ]
    report, failures = Report(options.output), 0
    with Simulator(fresh=options.fresh) as simulator:
        for cells in tables:
            result = Result(cells[0].case.name, cells[0].ranks, options.quick)
            for cell in cells:
                which = f"{cell.contender.name} in {result.case} with --ranks {result.ranks}"
                try:
                    entry = result.entries[cell.contender.name] = _measure(simulator, cell, options)
                except BenchmarkError as error:
                    report.note(f"no figures for {which}: {error}")
                    failures += 1
                    continue
                if not entry.steady:
                    report.note(f"the steps of {which} still differ; raise --warm-up")
            if result.entries:
                report.add(result)
    report.finish(options.chart)
    if failures:
        raise BenchmarkError(f"{failures} of the cells failed; the notes above say why")


def _measure(simulator: Simulator, cell: Cell, options: argparse.Namespace) -> Entry:
    recordings = simulator.record(cell)
    for name in options.trace:
        path = options.output / f"{cell.file_stem}_{name}.trace.json"
        write_timeline(Replay([r.trace for r in recordings]), MACHINES[name], path)
    return Entry.of(recordings)


if __name__ == "__main__":
    main()
