"""What every transport offers."""

import concurrent.futures
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...layout.plan import Bucket
from ..link import Worker
from ..monitor import Monitor

Land = Callable[[Tensor, float], None]  # takes a tensor, and the factor that makes it the sum


def nothing() -> None:
    pass


def in_this_mode(job: Callable[[], Any]) -> Callable[[], Any]:
    """A job runs later or on another thread, and only inference mode may write what that made."""
    return torch.inference_mode()(job) if torch.is_inference_mode_enabled() else job


class Summand(NamedTuple):
    """This rank's gradients for a bucket."""

    bucket: Bucket
    flat: Tensor
    land: Land
    spare: Tensor | None  # memory of the shard's size that may be used for the sum


class Transfer:
    """Buckets under way. What must follow their arrival has run once `finish` returns."""

    def __init__(
        self, monitor: Monitor, awaited: str, worker: Worker | None, job: Callable[[], Any]
    ) -> None:
        self._monitor, self._awaited, self._worker = monitor, awaited, worker
        self._job: Callable[[], Any] | None = in_this_mode(job)
        self._future: Future[Any] | None = None
        self._finished = False

    def hand_over(self) -> "Transfer":
        """Has the worker wait for the bucket. The bucket travels without, and at less cost."""
        if self._worker is not None and self._job is not None:
            self._future, self._job = self._worker.submit(self._job), None
        return self

    def arrived(self, seconds: float) -> bool:
        if self._finished:
            return True
        future = self.hand_over()._future
        assert future is not None
        return future.done() or (
            seconds > 0 and bool(concurrent.futures.wait([future], seconds).done)
        )

    def finish(self) -> None:
        future = self.hand_over()._future
        if future is not None and not self._finished:
            self._monitor.wait(future, self._awaited)
            self._finished = True


class Transport(Protocol):
    """Each method is a collective. What the plan must know of one is in `layout.traits`."""

    name: str
    gathers_waves: bool  # whether `all_gather` takes several buckets, and no memory of its own

    def padding(self, bucket: Bucket) -> int:
        """The zeros to append to a bucket's gradients. A caller who packs them spares a copy."""

    def reduce_scatter(self, wave: Sequence[Summand]) -> list[Transfer]:
        """Starts summing each bucket on its owners. Returns a transfer for each."""

    def all_gather(
        self, wave: Sequence[tuple[Bucket, Tensor]], then: Callable[[], None] = nothing
    ) -> Transfer:
        """Starts filling each tensor with the other owners' shards of its bucket."""

    def total(self, tensor: Tensor) -> Tensor:
        """A small tensor's sum over all ranks."""

    def start_total(self, tensor: Tensor) -> Callable[[], Tensor]:
        """The same, for a result that is asked for later. Until then no stream waits."""
