"""Runs a measurement on fresh local CPU ranks, and prints tables of the results."""

import importlib
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from tests import simdevice

Figures = dict[str, float]


def _rank_main(
    work: Callable[[], Figures], size: int, store: str, simulated: bool, rank: int
) -> Figures:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if simulated:
        simdevice.load()
    backend = simdevice.BACKEND if simulated else "gloo"
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=size)
    importlib.import_module("torch.distributed.checkpoint")  # not a cost of each call
    figures = work()
    dist.barrier()
    return figures


def run_job(size: int, work: Callable[[], Figures], simulated: bool = False) -> Figures:
    """Runs ``work`` on fresh ranks, and returns the worst of each figure."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "zero1_optim"])
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, context) as pool:
        main = partial(_rank_main, work, size, f"{folder}/store", simulated)
        ranks = list(pool.map(main, range(size)))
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
