"""Two ways to move a bucket: native collectives, and a pairwise exchange for CPU tensors.

gloo's own reduce-scatter is an all-reduce in disguise: twice the bytes of the pairwise exchange.
"""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ... import _torch
from ...layout.plan import Bucket
from ..link import FIRST_MEMBER_TAG, Posted, Worker, host_bytes
from ..team import Team

T = TypeVar("T")

PAIRWISE_DEVICES: tuple[str, ...] = ("cpu",)

_LARGEST_RETAINED_BYTES = 31 << 20  # glibc ignores blocks of 32 MiB and more

Land = Callable[[Tensor, float], None]  # takes a tensor, and the factor that makes it the sum


def _nothing() -> None:
    pass


def _in_this_mode(job: Callable[[], Any]) -> Callable[[], Any]:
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
        self, team: Team, awaited: str, worker: Worker | None, job: Callable[[], Any]
    ) -> None:
        self._team, self._awaited, self._worker = team, awaited, worker
        self._job: Callable[[], Any] | None = _in_this_mode(job)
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
            self._team.watch.wait(future, self._awaited)
            self._finished = True


class _Collective(Transfer):
    """gloo's work blocks the host, so a worker waits for it. NCCL's only orders streams."""

    def __init__(
        self,
        team: Team,
        awaited: str,
        work: Any,
        waiter: Worker | None,
        device: torch.device,
        then: Callable[[], None],
    ) -> None:
        super().__init__(team, awaited, waiter, work.wait)
        self._work, self._then = work, _in_this_mode(then)
        self._stream = None if device.type == "cpu" else torch.accelerator.current_stream(device)

    def finish(self) -> None:
        if self._work is not None:
            super().finish()
            with _back_on(self._stream):
                self._work.wait()
                self._then()
                self._work, self._job, self._then = None, None, _nothing


@contextlib.contextmanager
def _back_on(stream: torch.Stream | None) -> Iterator[None]:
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


class Pairwise:
    """Each rank sends every peer that peer's shard, straight from where the data lies."""

    name = "pairwise exchange"

    def __init__(self, team: Team, worker: Worker, tag: int) -> None:
        self._team, self._link, self._worker, self._tag = team, team.link, worker, tag
        self._newest: Transfer | None = None

    def hand_over(self) -> None:
        """Hands the newest gradients to the worker, if nobody has waited for them yet.

        Sooner, it would compete with the backward pass for the interpreter and the cache.
        """
        if self._newest is not None:
            self._newest.hand_over()

    def padding(self, bucket: Bucket) -> int:
        return 0

    def reduce_scatter(self, wave: Sequence[Summand]) -> list[Transfer]:
        """A transfer for each bucket. Here they are all the same one, which costs less."""
        self.hand_over()
        peers = self._link.peers
        sends: list[tuple[int, Tensor]] = []
        receives: list[tuple[int, Tensor]] = []
        sums: list[Callable[[], None]] = []
        for bucket, flat, land, spare in wave:
            sends += _shards(bucket, flat, peers)
            for _, mine in _shards(bucket, flat, [self._link.rank]):
                theirs = [torch.empty_like(mine) if spare is None else spare]
                theirs += [torch.empty_like(mine) for _ in peers[1:]]
                receives += zip(peers, theirs)
                sums.append(functools.partial(_add, mine, theirs, land))
        posted = self._link.post(self._tag, sends, receives)
        self._newest = self._when(posted, "the exchange of gradients", sums)
        return [self._newest] * len(wave)

    def all_gather(
        self, bucket: Bucket, flat: Tensor, then: Callable[[], None] = _nothing
    ) -> Transfer:
        return self.all_gather_wave([(bucket, flat)], then)

    def all_gather_wave(
        self, wave: Sequence[tuple[Bucket, Tensor]], then: Callable[[], None] = _nothing
    ) -> Transfer:
        peers, me = self._link.peers, [self._link.rank]
        sends = [(p, mine) for pair in wave for _, mine in _shards(*pair, me) for p in peers]
        receives = [shard for pair in wave for shard in _shards(*pair, peers)]
        posted = self._link.post(self._tag + 1, sends, receives)
        return self._when(posted, "the exchange of parameters", [then])

    def total(self, tensor: Tensor) -> Tensor:
        return self._team.gate.total(tensor, "the exchange of gradient norms")

    def _when(self, posted: Posted, awaited: str, then: list[Callable[[], None]]) -> Transfer:
        def job() -> None:
            self._link.finish(posted)
            while then:
                then.pop()()  # which frees its buffers

        return Transfer(self._team, awaited, self._worker, job)


class Native:
    """The backend's own collectives."""

    def __init__(self, team: Team, backend: Any, name: str, waiter: Worker | None) -> None:
        self.name = f"{name} collectives"
        self._team, self._backend, self._waiter = team, backend, waiter
        self._reduce_scatter, self._all_gather = _torch.single_tensor_collectives(backend)
        self._rank, self._size = team.link.rank, team.link.size

    def padding(self, bucket: Bucket) -> int:
        """The elements that make the shards equal. A caller who packs them spares a copy."""
        return bucket.shard_numel * self._size - bucket.numel if bucket.owner is None else 0

    def reduce_scatter(self, wave: Sequence[Summand]) -> list[Transfer]:
        return [self._reduce(bucket, flat, land) for bucket, flat, land, _ in wave]

    def _reduce(self, bucket: Bucket, flat: Tensor, land: Land) -> Transfer:
        flat, factor = self._headroom(flat)
        if bucket.owner is None:
            total = flat.new_empty(bucket.shard_numel)
            work = self._reduce_scatter(_real(total), _real(self._padded(bucket, flat)))
        else:
            total = flat.clone()  # a reduce works in place, and this may be the user's gradient
            options = dist.ReduceOptions()
            options.rootRank = bucket.owner
            work = self._backend.reduce([_real(total)], options)
        start, stop = bucket.bounds(self._rank)
        return self._track(work, "gradients", flat, lambda: land(total[: stop - start], factor))

    def all_reduce(self, flat: Tensor, land: Land) -> Transfer:
        """Sums ``flat``, which it may overwrite."""
        flat, factor = self._headroom(flat)
        work = self._backend.allreduce([_real(flat)])
        return self._track(work, "gradients", flat, lambda: land(flat, factor))

    def all_gather(
        self, bucket: Bucket, flat: Tensor, then: Callable[[], None] = _nothing
    ) -> Transfer:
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
        self._track(self._backend.allreduce([tensor]), "gradient norms", tensor, _nothing).finish()
        return tensor

    def _headroom(self, flat: Tensor) -> tuple[Tensor, float]:
        if flat.dtype is torch.float16:  # the sum could overflow
            return flat / self._size, float(self._size)
        return flat, 1.0

    def _padded(self, bucket: Bucket, flat: Tensor) -> Tensor:
        padding = bucket.shard_numel * self._size - len(flat)
        return torch.cat([flat, flat.new_zeros(padding)]) if padding else flat

    def _start(self, collective: Callable[..., Any], *args: Any) -> Any:
        """For work that may go on after the step, and so after a profile has ended."""
        return collective(*args) if self._waiter is None else _torch.unprofiled(collective, *args)

    def _track(self, work: Any, what: str, tensor: Tensor, then: Callable[[], None]) -> Transfer:
        awaited = f"the exchange of {what}"
        return _Collective(self._team, awaited, work, self._waiter, tensor.device, then)


def _shards(bucket: Bucket, flat: Tensor, ranks: list[int]) -> list[tuple[int, Tensor]]:
    """Those of the ranks that own some of a bucket, each with its shard."""
    if bucket.owner is not None:
        return [(bucket.owner, flat)] if bucket.owner in ranks else []
    return [(rank, flat[slice(*bucket.bounds(rank))]) for rank in ranks]


def _add(mine: Tensor, theirs: list[Tensor], land: Land) -> None:
    wide = torch.promote_types(mine.dtype, torch.float32)  # half precision would overflow
    total = theirs[0].to(wide).add_(mine)
    for other in theirs[1:]:
        total.add_(other)
    land(total, 1.0)


def _real(flat: Tensor) -> Tensor:
    return torch.view_as_real(flat).view(-1) if flat.is_complex() else flat


class Transports:
    """One optimizer's transports. They share no queue with the user's.

    On the CPU and over gloo they share none with another optimizer's either.
    """

    def __init__(self, team: Team, member: int, timeout: timedelta) -> None:
        self.team = team
        self._worker = Worker("buckets")
        self._member, self._timeout = member, timeout
        self._tag = FIRST_MEMBER_TAG + 3 * member
        self._pairwise = Pairwise(team, self._worker, self._tag + 1)
        self._native: dict[str, Native] = {}

    def connect(self, group: dist.ProcessGroup, device: torch.device, all_reduce: bool) -> None:
        """Makes what a device's tensors need. All ranks call this together."""
        if device.type == "cpu":
            # glibc hands freed memory back to the kernel beyond twice the largest block that it has
            # seen freed. Buckets come and go at every step, and would fault their pages in anew.
            host_bytes(_LARGEST_RETAINED_BYTES)
        if device.type in self._native or (device.type in PAIRWISE_DEVICES and not all_reduce):
            return
        name = "gloo" if device.type == "cpu" else _torch.backend_name(group, device)
        if name is None:
            raise RuntimeError(
                f"the process group has no backend for parameters on {device.type}; create it "
                "with one, or move the model"
            )
        if name == "gloo":
            store = dist.PrefixStore(f"{self._member}/{device.type}", self.team.store)
            backend = self.team.link.another_gloo(store, self._timeout)
        else:
            backend = self.team.communicators.backend(group, device, self._timeout)
        self.team.side.copier.connect(device)
        waiter = self._worker if name == "gloo" else None
        self._native[device.type] = Native(self.team, backend, name, waiter)

    def on(self, device: torch.device) -> Pairwise | Native:
        return self._pairwise if device.type in PAIRWISE_DEVICES else self._native[device.type]

    def native(self, device: torch.device) -> Native:
        return self._native[device.type]

    def broadcaster(self, device: torch.device) -> Native:
        """gloo's broadcast forwards along a tree, where the pairwise exchange would not."""
        if device.type == "cpu":
            return Native(self.team, self.team.link.gloo, "gloo", self._worker)
        return self._native[device.type]

    def ahead_of_buckets(self, job: Callable[[], T]) -> "Future[T]":
        """Runs a job before any bucket that is started later can land."""
        return self._worker.submit(job)

    def host_total(self, values: list[float]) -> list[float]:
        """Sums over the ranks. Only for a job that runs `ahead_of_buckets`."""
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        return self.team.link.combine(self._tag, tensor, torch.add).tolist()

    def idle(self) -> "Future[None]":
        self._pairwise.hand_over()
        return self._worker.submit(_nothing)

    def close(self) -> None:
        self._pairwise.hand_over()  # gloo may still be using the last wave's buffers
        self._worker.stop()
        self._native.clear()
