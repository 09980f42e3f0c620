"""A backend's own collectives, such as NCCL's.

A bucket is one reduce-scatter and one all-gather, or a reduce and a broadcast if it has one owner.
The host never waits for the device: finishing a transfer only orders two streams. Shards must be
equal, which costs a padded copy of any bucket that N does not divide.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ... import _torch
from ...layout.plan import Bucket
from ..context import CommContext
from ..link import Worker
from ..monitor import Monitor
from .interface import Land, Summand, Transfer, in_this_mode, nothing


class _Collective(Transfer):
    """gloo's work blocks the host, so a worker waits for it. NCCL's only orders streams."""

    def __init__(
        self,
        monitor: Monitor,
        awaited: str,
        work: Any,
        waiter: Worker | None,
        device: torch.device,
        then: Callable[[], None],
    ) -> None:
        super().__init__(monitor, awaited, waiter, work.wait)
        self._work, self._then = work, in_this_mode(then)
        self._stream = None if device.type == "cpu" else torch.accelerator.current_stream(device)

    def finish(self) -> None:
        if self._work is not None:
            super().finish()
            with back_on(self._stream):
                self._work.wait()
                self._then()
                self._work, self._job, self._then = None, None, nothing


@contextlib.contextmanager
def back_on(stream: torch.Stream | None) -> Iterator[None]:
    """Works on the stream that launched a collective, and then has the current one wait for it.

    Its buffers go back to that stream's pool, so that is the one which must have waited.
    """
    current = None if stream is None else torch.accelerator.current_stream(stream.device)
    if stream is None or current is None or stream == current:
        yield
        return
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(current)
    current.wait_stream(stream)


class Native:
    gathers_waves = False

    def __init__(
        self, context: CommContext, backend: Any, name: str, waiter: Worker | None
    ) -> None:
        self.name = f"{name} collectives"
        self._context, self._backend, self._waiter = context, backend, waiter
        self._reduce_scatter, self._all_gather = _torch.backends.single_tensor_collectives(backend)
        self._rank, self._size = backend.rank(), backend.size()

    def padding(self, bucket: Bucket) -> int:
        return bucket.shard_numel * self._size - bucket.numel if bucket.owner is None else 0

    def reduce_scatter(self, wave: Sequence[Summand]) -> list[Transfer]:
        return [self._reduce(bucket, flat, land) for bucket, flat, land, _ in wave]

    def _reduce(self, bucket: Bucket, flat: Tensor, land: Land) -> Transfer:
        flat, factor = self._headroom(flat)
        if bucket.owner is None:
            total = flat.new_empty(bucket.shard_numel)
            work = self._reduce_scatter(as_real(total), as_real(self._padded(bucket, flat)))
        else:
            total = flat.clone()  # a reduce works in place, and this may be the user's gradient
            options = dist.ReduceOptions()
            options.rootRank = bucket.owner
            work = self._backend.reduce([as_real(total)], options)
        start, stop = bucket.bounds(self._rank)
        return self._arrival(work, flat, total[: stop - start], land, factor)

    def _arrival(
        self, work: Any, flat: Tensor, shard: Tensor, land: Land, factor: float
    ) -> Transfer:
        """What follows the reduction of ``flat`` into ``shard``."""
        return self._track(work, "gradients", flat, lambda: land(shard, factor))

    def all_reduce(self, flat: Tensor, land: Land) -> Transfer:
        """Sums ``flat``, which it may overwrite."""
        flat, factor = self._headroom(flat)
        work = self._backend.allreduce([as_real(flat)])
        return self._track(work, "gradients", flat, lambda: land(flat, factor))

    def all_gather(
        self, wave: Sequence[tuple[Bucket, Tensor]], then: Callable[[], None] = nothing
    ) -> Transfer:
        ((bucket, flat),) = wave
        if bucket.owner is not None:
            options = dist.BroadcastOptions()
            options.rootRank = bucket.owner
            work = self._start(self._backend.broadcast, [flat.view(torch.uint8)], options)
            return self._track(work, "parameters", flat, then)
        padded = self._padded(bucket, flat)
        raw = padded.view(torch.uint8)  # every backend can move bytes

        def unpad() -> None:
            if padded is not flat:
                flat.copy_(padded[: len(flat)])
            then()

        work = self._start(self._all_gather, raw, raw.chunk(self._size)[self._rank])
        return self._track(work, "parameters", flat, unpad)

    def total(self, tensor: Tensor) -> Tensor:
        return self.start_total(tensor)()

    def start_total(self, tensor: Tensor) -> Callable[[], Tensor]:
        transfer = self._track(self._backend.allreduce([tensor]), "gradient norms", tensor, nothing)

        def result() -> Tensor:
            transfer.finish()
            return tensor

        return result

    def _headroom(self, flat: Tensor) -> tuple[Tensor, float]:
        if flat.dtype is torch.float16:  # the sum could overflow
            return flat / self._context.link.size, float(self._context.link.size)
        return flat, 1.0

    def _padded(self, bucket: Bucket, flat: Tensor) -> Tensor:
        padding = bucket.shard_numel * self._size - len(flat)
        return torch.cat([flat, flat.new_zeros(padding)]) if padding else flat

    def _start(self, collective: Callable[..., Any], *args: Any) -> Any:
        """For work that may go on after the step, and so after a profile has ended."""
        return (
            collective(*args)
            if self._waiter is None
            else _torch.autograd.unprofiled(collective, *args)
        )

    def _track(self, work: Any, what: str, tensor: Tensor, then: Callable[[], None]) -> Transfer:
        awaited = f"the exchange of {what}"
        return _Collective(self._context.monitor, awaited, work, self._waiter, tensor.device, then)


def as_real(flat: Tensor) -> Tensor:
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat
