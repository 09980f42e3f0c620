"""What one rank of one contender does when it is asked to measure."""

import itertools
import time
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.common.contenders import CONTENDERS
from benchmarks.common.model import SHAPES, build_model, make_batch
from benchmarks.common.training import Trainer
from benchmarks.memory import PeakMeter, keep_freed_memory
from benchmarks.speed.race.cases import CaseSetup
from benchmarks.traffic import tcp_bytes_sent


@dataclass
class Sample:
    """One rank's readings over a run of steps."""

    losses: list[float]
    bytes_per_step: float | None
    step_ms: list[float] = field(default_factory=list)
    startup_peak_bytes: int = 0
    steady_peak_bytes: int = 0
    code_bytes: int = 0


class Rank:
    """Holds a contender's model and optimizer between requests. All ranks get the same requests."""

    def __init__(self, contender: str, setup: CaseSetup) -> None:
        self._build = CONTENDERS[contender].build
        self._setup = setup
        self._shape = SHAPES[setup.case.model]
        self._seeds = itertools.count(dist.get_rank(), dist.get_world_size())
        self._trainer: Trainer

    def start(self) -> Sample:
        """Prepares for timing."""
        if self._setup.case.steady_heap:
            keep_freed_memory()
        return self._first_step()

    def _first_step(self) -> Sample:
        self._trainer = self._build(build_model(self._shape, self._setup.device), self._setup)
        return self._run(1)

    def time_round(self) -> Sample:
        """Times the case's steps after an untimed one, which refills caches and pipelines."""
        return self._run(1 + self._setup.case.steps)

    def measure_memory(self) -> Sample:
        """Measures the peak over construction and the first step, and then over two more."""
        meter = PeakMeter(self._setup.device)
        first = self._first_step()
        startup_peak_bytes = meter.take()
        steady = self._run(2)  # DDP reaches its peak only in the third step
        return Sample(
            first.losses + steady.losses,
            steady.bytes_per_step,
            startup_peak_bytes=startup_peak_bytes,
            steady_peak_bytes=meter.take(),
            code_bytes=meter.code_growth(),
        )

    def _run(self, steps: int) -> Sample:
        data = [self._next_batches() for _ in range(steps)]
        clock = _Clock(self._setup.device)
        losses = []
        before = self._bytes_sent()
        dist.barrier()
        # No barrier between steps: it would undo any overlap of one step with the next.
        for batches in data:
            losses.append(self._trainer.step(batches))
            clock.tick()
        self._trainer.settle()
        dist.barrier()
        after = self._bytes_sent()
        sent = None if before is None or after is None else (after - before) / steps
        return Sample([loss.item() for loss in losses], sent, clock.intervals_ms())

    def _next_batches(self) -> list[Tensor]:
        case = self._setup.case
        return [
            make_batch(self._shape, case.tokens, seed).to(self._setup.device)
            for seed in itertools.islice(self._seeds, case.micro_batches)
        ]

    def _bytes_sent(self) -> int | None:
        # NCCL sends over NVLink, shared memory or InfiniBand, which the sockets do not see.
        return tcp_bytes_sent() if self._setup.device.type == "cpu" else None


class _Clock:
    """Marks the ends of steps. On a GPU it uses events, so that the host never waits."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[Any] = []

    def tick(self) -> None:
        if self._on_gpu:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    def intervals_ms(self) -> list[float]:
        if self._on_gpu:
            torch.cuda.synchronize()
            return [start.elapsed_time(end) for start, end in itertools.pairwise(self._marks)]
        return [1000 * (end - start) for start, end in itertools.pairwise(self._marks)]
