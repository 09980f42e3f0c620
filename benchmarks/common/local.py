"""Runs a measurement on fresh local CPU ranks, and prints tables of the results."""

import argparse
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from tests import harness, simdevice

Figures = dict[str, float]


def wants_tiny(description: str) -> bool:
    """Parses the command line of a benchmark whose sizes are fixed."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="only show that it runs, in seconds")
    return bool(parser.parse_args().tiny)


def _measure(work: Callable[[], Figures], simulated: bool) -> Figures:
    if simulated:  # without the tests' delays, and their default device, which is Python code
        simdevice.load().delay_collectives(0)
        torch.set_default_device(None)
    importlib.import_module("torch.distributed.checkpoint")  # not a cost of each call
    figures = work()
    dist.barrier()
    return figures


def run_job(size: int, work: Callable[[], Figures], simulated: bool = False) -> Figures:
    """Runs ``work`` on fresh ranks, and returns the worst of each figure."""
    backend = harness.SIMULATED if simulated else "gloo"
    ranks = harness.run(size, partial(_measure, work, simulated), backend=backend, timeout=3600)
    return {key: max(figures[key] for figures in ranks) for key in ranks[0]}


def _cell(key: str, value: float) -> str:
    return f"{value:.0f}" if key.endswith("MB") or isinstance(value, int) else f"{value:.2f}"


def print_table(title: str, heading: str, rows: dict[Any, Figures]) -> None:
    columns = [heading, *next(iter(rows.values()))]
    lines = [columns, ["---:"] * len(columns)]
    for label, figures in rows.items():
        cells = (_cell(key, value) for key, value in figures.items())
        lines.append([str(label), *cells])
    widths = [max(map(len, column)) for column in zip(*lines)]
    print(f"{title}\n")
    for line in lines:
        print(f"| {' | '.join(map(str.rjust, line, widths))} |")
    print(flush=True)
