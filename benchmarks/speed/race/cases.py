"""The named workloads."""

from dataclasses import dataclass

import torch

from benchmarks.common.training import Setup

_OURS = ("ours", "ours-overlap", "ours-ddp", "ours-takeover")
_PEERS = ("ddp", "torch-zero", "fairscale", "deepspeed", "fsdp2")
_ALONE = ("plain", "ours")


@dataclass(frozen=True)
class Case:
    """A workload, who runs it, and for how long."""

    name: str
    ranks: int = 2
    model: str = "27m"  # a key of model.SHAPES
    tokens: int = 16  # for each rank and micro-batch
    fused: bool = False
    micro_batches: int = 1
    no_sync: bool = False  # accumulate locally, even where that costs a full gradient's memory
    link_mbit: int | None = None  # shared by all ranks and both directions
    steady_heap: bool = False  # for contenders that differ by less than two heaps do
    rounds: int = 6  # with none, the case measures memory and traffic only
    steps: int = 3  # timed in each round
    contenders: tuple[str, ...] = (*_PEERS, *_OURS, "floor")

    def describe(self) -> str:
        parts = [
            f"{self.ranks} rank{'s' * (self.ranks > 1)}",
            f"{self.model} model",
            f"{self.tokens} tokens a rank",
            "fused AdamW" if self.fused else "default AdamW",
        ]
        if self.micro_batches > 1:
            parts.append(f"{self.micro_batches} micro-batches" + " with no_sync" * self.no_sync)
        if self.link_mbit:
            parts.append(f"{self.link_mbit / 1000:g} Gbit/s link")
        if self.steady_heap:
            parts.append("freed memory kept")
        return ", ".join(parts)


@dataclass(frozen=True, kw_only=True)
class CaseSetup(Setup):
    """A case on a device, as the ranks get it."""

    case: Case

    @classmethod
    def of(cls, case: Case, device: torch.device, bucket_cap_mb: float | None) -> "CaseSetup":
        return cls(device, case.fused, case.micro_batches, case.no_sync, bucket_cap_mb, case=case)


def _memory_case(name: str, micro_batches: int = 1, no_sync: bool = False) -> Case:
    return Case(
        name,
        ranks=4,
        fused=True,
        micro_batches=micro_batches,
        no_sync=no_sync,
        rounds=0,
    )


DEFAULT_CASES = (
    Case("2-ranks", rounds=16),
    Case("4-ranks", ranks=4, rounds=24),
    Case("fused", fused=True, rounds=20),
    Case("small-tensors", model="deep", rounds=20),
    Case("slow-link", tokens=128, link_mbit=2000, rounds=8, steps=2),
    Case("compute-heavy", tokens=384, rounds=8, steps=2),
    Case("untied", model="36m-untied", rounds=4),
    Case("one-process", ranks=1, steady_heap=True, rounds=150, steps=1, contenders=_ALONE),
    _memory_case("memory"),
    _memory_case("memory-accumulate", micro_batches=2),
)
_ON_REQUEST = (
    _memory_case("memory-no-sync", micro_batches=2, no_sync=True),
    Case("large", model="273m", tokens=2048, fused=True),  # for GPUs
    Case("tiny", model="tiny", rounds=2, steps=2),
)
CASES = {case.name: case for case in (*DEFAULT_CASES, *_ON_REQUEST)}
