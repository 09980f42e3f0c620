"""Turns the ranks' samples into figures, and checks that the contenders trained alike."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from benchmarks.common.contenders import CONTENDERS
from benchmarks.speed.race.cases import Case
from benchmarks.speed.race.rank import Sample

# Summing in another order moves a loss far less than this, and a missed update far more.
LOSS_TOLERANCE = 1e-4


@dataclass
class Entry:
    """One contender's figures in one case. None stands for "not measured"."""

    step_ms: list[float] = field(default_factory=list)
    median_ms: float | None = None
    quartiles_ms: tuple[float, float] | None = None
    bytes_per_step: float | None = None  # sent by the average rank
    peak_model_sizes: float | None = None  # the worst rank, from before the model is built
    startup_peak_model_sizes: float | None = None  # construction and the first step
    steady_peak_model_sizes: float | None = None  # the next two steps
    code_model_sizes: float | None = None  # library code, which the peaks include
    losses: dict[str, list[list[float]]] = field(default_factory=dict)  # by pass, step and rank

    def add_losses(self, pass_name: str, samples: list[Sample]) -> None:
        steps = zip(*(sample.losses for sample in samples))
        self.losses.setdefault(pass_name, []).extend(map(list, steps))

    def add_round(self, samples: list[Sample]) -> None:
        self.add_losses("timing", samples)
        # Ranks wait for each other, so each rank's interval spans a whole step of the job.
        self.step_ms += map(statistics.mean, zip(*(sample.step_ms for sample in samples)))
        self.median_ms = statistics.median(self.step_ms)
        if len(self.step_ms) > 1:
            low, _, high = statistics.quantiles(self.step_ms, method="inclusive")
            self.quartiles_ms = low, high
        self.bytes_per_step = _mean_traffic(samples)

    def add_memory(self, samples: list[Sample], model_bytes: int) -> None:
        self.add_losses("memory", samples)
        startup = max(sample.startup_peak_bytes for sample in samples) / model_bytes
        steady = max(sample.steady_peak_bytes for sample in samples) / model_bytes
        self.startup_peak_model_sizes, self.steady_peak_model_sizes = startup, steady
        self.peak_model_sizes = max(startup, steady)
        self.code_model_sizes = max(sample.code_bytes for sample in samples) / model_bytes
        if self.bytes_per_step is None:
            self.bytes_per_step = _mean_traffic(samples)


def _mean_traffic(samples: list[Sample]) -> float | None:
    sent = [sample.bytes_per_step for sample in samples if sample.bytes_per_step is not None]
    return statistics.mean(sent) if len(sent) == len(samples) else None


@dataclass
class Result:
    """The figures of one case."""

    case: Case
    device: str
    model_bytes: int
    entries: dict[str, Entry]

    def learners(self) -> list[str]:
        """The contenders that really train. The first is the reference for the loss."""
        return [name for name in self.entries if CONTENDERS[name].kind != "floor"]

    def best_peer_ms(self) -> float | None:
        peers = (entry for name, entry in self.entries.items() if CONTENDERS[name].kind == "peer")
        return min((entry.median_ms for entry in peers if entry.median_ms), default=None)

    def loss_gap(self, name: str) -> float:
        """The largest relative difference from the reference, over every step on every rank."""
        return max(self._loss_gaps(name))

    def disagreements(self) -> list[str]:
        return [
            f"in case {self.case.name}, the loss of {name} "
            + (
                f"differs from that of {self.learners()[0]} by {gap:.1e} of its value "
                f"(the limit is {LOSS_TOLERANCE:.0e})"
                if math.isfinite(gap)
                else "or of the reference is not finite"
            )
            for name in self.learners()
            if (gap := self.loss_gap(name)) > LOSS_TOLERANCE
        ]

    def _loss_gaps(self, name: str) -> Iterator[float]:
        for pass_name, reference in self.entries[self.learners()[0]].losses.items():
            for wanted, got in zip(reference, self.entries[name].losses[pass_name], strict=True):
                for expected, actual in zip(wanted, got, strict=True):
                    gap = abs(actual - expected) / expected
                    yield math.inf if math.isnan(gap) else gap
