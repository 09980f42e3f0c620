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

Figures = dict[str, float]


def _rank_main(work: Callable[[], Figures], size: int, store: str, rank: int) -> Figures:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    importlib.import_module("torch.distributed.checkpoint")  # not a cost of each call
    figures = work()
    dist.barrier()
    return figures


def run_job(size: int, work: Callable[[], Figures]) -> Figures:
    """Runs ``work`` on fresh ranks, and returns the worst of each figure."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "zero1_optim"])
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, context) as pool:
        ranks = list(pool.map(partial(_rank_main, work, size, f"{folder}/store"), range(size)))
    return {key: max(figures[key] for figures in ranks) for key in ranks[0]}


def print_table(title: str, heading: str, rows: dict[Any, Figures]) -> None:
    columns = [heading, *next(iter(rows.values()))]
    lines = [columns, ["---:"] * len(columns)]
    for label, figures in rows.items():
        cells = (f"{v:.0f}" if key.endswith("MB") else f"{v:.2f}" for key, v in figures.items())
        lines.append([str(label), *cells])
    widths = [max(map(len, column)) for column in zip(*lines)]
    print(f"{title}\n")
    for line in lines:
        print(f"| {' | '.join(map(str.rjust, line, widths))} |")
    print(flush=True)
