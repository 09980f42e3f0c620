"""What a rank writes after each step, as one file, and a whole run of those."""

import os
import statistics
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor


@dataclass
class Step:
    rank: int
    ranks: int
    optimizer: str  # its place in the order of first steps, and its class
    number: int  # from 1
    norms: Tensor  # of each gradient as the step found it, and all that clipping has seen before
    epsilon: float  # of the coarsest dtype that gradients have had
    weights: Tensor  # samples after the step, scaled so that each tensor counts by its size
    start: Tensor | None  # the same before it, for the first step
    seconds: float | None  # since this optimizer's last step, without the recording
    peak_bytes: int
    memory: str  # which the peak is of
    store_file: str | None  # of a process group that meets through a file

    def write(self, folder: Path, index: int) -> None:
        path = folder / f"{os.getpid()}-{index}"
        torch.save(vars(self), path)
        path.rename(path.with_suffix(".step"))  # so that it is never seen half written

    @classmethod
    def read(cls, path: Path) -> "Step":
        return cls(**torch.load(path, weights_only=True))


@dataclass
class Run:
    steps: dict[tuple[int, str, int], Step]  # by rank, optimizer and number
    notes: list[tuple[str, str]]

    @property
    def length(self) -> int:
        return max(step.number for step in self.steps.values())

    @property
    def fullest(self) -> Step:
        return max(self.steps.values(), key=lambda step: step.peak_bytes)

    @property
    def step_seconds(self) -> float | None:
        """The median, of the optimizer that steps most often. The second step may still warm up."""
        often = max(self.steps.values(), key=lambda step: step.number).optimizer
        steps = [s for s in self.steps.values() if s.optimizer == often]
        times = [s.seconds for s in steps if s.seconds and s.number >= min(3, self.length)]
        return statistics.median(times) if times else None

    def noted(self, kind: str) -> list[str]:
        return [text for each, text in self.notes if each == kind]
