"""The step time and the peak of memory of the dry run's model, measured and forecast."""

import gc
import os
import time

import torch
import torch.distributed as dist

from benchmarks.dryrun.cells import Case, Contender
from benchmarks.dryrun.contenders import Trainer
from benchmarks.dryrun.simulator import Simulator
from tests import simdevice
from tests.hazards import device, everyones, simulated, synchronize

# Two ranks of it fit a GPU of 16 GiB. The dry run prices all products as bf16's.
MEASURED = "124m-bf16-8192"
REHEARSED = "layers=2,width=64,vocabulary=256-bf16-32"
CONTENDERS = ("ddp", "ours")
_WARM_UP, _TIMED = 4, 8

# By the source, the contender and the count of ranks: milliseconds, and the peak in bytes.
Figures = dict[tuple[str, str, int], tuple[float | None, int]]


def measure(case: str) -> Figures:
    ranks, square = dist.get_world_size(), torch.ones(8, 8, device=device(), requires_grad=True)
    square.mm(square).sum().backward()  # else cuBLAS's workspaces would count for the first alone
    return {("measured", name, ranks): _measure(Case.parse(case), name) for name in CONTENDERS}


def forecast(case: str) -> Figures:
    """For an H100, whichever GPU is here."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the simulated device must be the only accelerator
    figures: Figures = {}
    with Simulator() as simulator:
        for ranks in (1, 2):
            for name in CONTENDERS:
                entry = simulator.measure(case, name, ranks)
                figures["forecast", name, ranks] = entry.ms["nvlink"], entry.peak_bytes
    return figures


def _measure(case: Case, name: str) -> tuple[float | None, int]:
    gc.collect()
    before, _ = _memory()
    trainer = Trainer(case, Contender.parse(name), device().type)
    trainer.fill(case.shape.vocabulary)

    def seconds(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            trainer.step(lambda phase: None)
        synchronize()
        return (time.perf_counter() - start) / steps

    seconds(_WARM_UP)
    simdevice.load().reset() if simulated() else torch.cuda.reset_peak_memory_stats()
    milliseconds = 1e3 * seconds(_TIMED)
    peak = max(everyones(_memory()[1] - before))
    # Ranks that share a GPU take turns on it, which says nothing of a real job's time.
    real = not simulated() and dist.get_world_size() <= torch.cuda.device_count()
    return milliseconds if real else None, peak


def _memory() -> tuple[int, int]:
    """The bytes of live tensors, now and at most."""
    if simulated():
        return simdevice.counts()["allocated"], simdevice.counts()["peak"]
    return torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
