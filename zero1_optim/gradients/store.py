"""This rank's shard of the averaged gradient, and access to the other ranks' shards.

The shard changes only when a bucket lands, and no bucket lands before every rank has begun that
backward pass. Between two passes any rank may therefore read any shard without asking the others
to take part. Scaling and zeroing are noted in a `Gradient`, and leave the shard alone. The one
exception, which all ranks make together, is in `scratch`.
"""

import contextlib
import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..comm.peer_channel import PeerChannel
from ..comm.rpc import MAX_ITEMS
from ..comm.versioned import VersionedService
from ..layout.options import Options
from ..layout.parameters import Layout
from ..layout.plan import Bucket, Piece, part_numel
from .kept import KeptByClass

Factor = float | Tensor  # a tensor on accelerators, where reading its value would stall

_FETCH_BYTES = 1 << 25

UNFINISHED = (
    "belongs to a backward pass that is still running or that raised. After an error, call "
    'zero_grad() before going on. To read gradients during backward, pass grad_sync="external" '
    'under DistributedDataParallel, or else "all_reduce"'
)


class Gradient:
    """One parameter's averaged gradient as this rank sees it: the shards, times a factor."""

    __slots__ = "store param factor zero full alias ahead unfinished lease __weakref__".split()

    def __init__(self, store: "GradientStore", param: int, factor: Factor = 1.0) -> None:
        self.store, self.param, self.factor = store, param, factor
        self.zero = False  # not a factor of 0, which would keep infinities
        self.full: Tensor | None = None  # once fetched, this is the gradient
        self.ahead: Tensor | None = None  # the shards, gathered for reading
        self.unfinished = False
        self.lease = store.service.lease
        store.issued.append(weakref.ref(self))

    def fill(self, full: Tensor) -> None:
        """``full`` may become ``p.grad``. Assigning to its ``.data`` must not reach its views."""
        self.alias, self.full = full.detach(), full
        self.ahead = self.lease = None

    def times(self, factor: Factor) -> "Gradient":
        product = Gradient(self.store, self.param, self.factor * factor)
        product.ahead, product.lease = (
            None if self.ahead is None else self.ahead.clone(),
            self.lease,
        )
        return product


class GradientStore:
    def __init__(self, layout: Layout, options: Options, channel: PeerChannel) -> None:
        self.layout = layout
        self.issued: list[weakref.ref[Gradient]] = []
        self.kept = KeptByClass()
        self.spares: dict[int, Any] = {}  # stand-ins that the next round may use again
        self.read: set[int] = set()  # the parameters whose data was needed since the last round
        self.read_after_step: set[int] = set()  # in its place, once a step has rewritten the shard
        self._reads = self.read
        self.in_ddps_place = False  # else the loop may believe that its gradients are local
        self.normed = False  # whether the loop has asked for a norm since the last round
        self.clipped_at: int | None = None  # the count of its collectives when it then scaled
        self._holders: list[weakref.ref[Tensor]] | None = None
        self._options = options
        self.service = VersionedService("gradient", "a gradient", self._read)
        self._channel: PeerChannel | None = channel
        self._shards: dict[int, Tensor] = {}
        self.parts: dict[int, Tensor] = {}
        self._views: dict[int, list[Tensor]] = {}  # of each bucket's pieces
        self._pieces: list[list[Piece]] = [[] for _ in layout.plan.buckets]
        for bucket in layout.plan.buckets:
            for span in bucket.spans:
                mine = layout.parts.get(span.param, ())
                self._pieces[bucket.number] += [p for p in mine if p.bucket == bucket.number]
        self._piece_norms: dict[int, Tensor] = {}
        self._owners: dict[tuple[int, ...], Tensor] = {}
        self._norms: dict[torch.device, Callable[[], Tensor]] = {}  # each awaits its all-reduce
        channel.serve(self.service.name, self.service.serve)

    def outlive_optimizer(self, when_unused: Callable[[], None]) -> None:
        """The stand-ins stay in ``p.grad``, so the store must not keep the parameters alive."""
        self.spares.clear()
        params = self.layout.params
        self._holders = list(map(weakref.ref, params.locals)) if self.alive() else []
        self.layout = Layout(params.without_tensors(), self.layout.plan, self.layout.rank)
        self.service.when_unused(when_unused)

    def holder(self, param: int) -> Tensor | None:
        if self._holders is None:
            return self.layout.params.locals[param]
        return self._holders[param]() if self._holders else None

    def close(self, withdraw: bool = False) -> None:
        if withdraw and self._channel is not None:
            self._channel.withdraw(self.service.name)
        self._channel = None
        self.free()

    def free(self) -> None:
        for held in (self._shards, self.parts, self._views, self.spares):
            held.clear()

    def nbytes(self) -> int:
        return sum(shard.nbytes for shard in self._shards.values())

    def between(self, first: Piece, last: Piece) -> Tensor:
        """The stretch of a packed bucket's shard from one piece to another, both included."""
        start = self.parts[first.param].storage_offset()
        stop = self.parts[last.param].storage_offset() + last.stop - last.start
        return self._shards[first.bucket][start:stop]

    # Filling the shard.

    def reserve(self, bucket: Bucket) -> Tensor | None:
        """Allocates a bucket's shard when it first travels, so that frozen ones cost nothing."""
        pieces = self._pieces[bucket.number]
        if bucket.number in self._shards or not pieces:
            return self._shards.get(bucket.number)
        first = pieces[0]
        if len(bucket.spans) > 1:
            shard = self._allocate(first.param, part_numel(pieces))
            views = shard.split([piece.stop - piece.start for piece in pieces])
            self.parts.update((piece.param, view) for piece, view in zip(pieces, views))
        else:  # a part is one block, although its pieces may lie in many buckets
            if first.param not in self.parts:
                numel = part_numel(self.layout.parts[first.param])
                self.parts[first.param] = self._allocate(first.param, numel)
            shard = first.within(self.parts[first.param])
            views = (shard,)
        self._views[bucket.number] = list(views)
        self._shards[bucket.number] = shard
        return shard

    def land(
        self, bucket: Bucket, total: Tensor | None, scale: float, kept: Sequence[float]
    ) -> None:
        """Sets each piece to ``kept[param]`` times itself, plus ``scale`` times ``total``."""
        shard = self._shards.get(bucket.number)
        if shard is None:
            return
        pieces = self._pieces[bucket.number]
        views = self._views[bucket.number]
        factors = [kept[piece.param] for piece in pieces]
        if total is not None and not any(factors):
            torch.mul(total.to(torch.promote_types(total.dtype, shard.dtype)), scale, out=shard)
        else:
            uniform = len(set(factors)) == 1
            for view, factor in [(shard, factors[0])] if uniform else zip(views, factors):
                if factor == 0:
                    view.zero_()
                elif factor != 1:
                    view.mul_(factor)
            if total is not None:
                shard.add_(total, alpha=scale)
        self._piece_norms[bucket.number] = _norms(views)

    def record_stream(self, stream: torch.Stream) -> None:
        """What landed on other streams will be read on this one."""
        for tensor in (*self._shards.values(), *self._piece_norms.values()):
            if tensor.device == stream.device:
                tensor.record_stream(stream)

    def measure(self, devices: Iterable[torch.device]) -> None:
        """Opens the landed shard to the peers, and shares the norms of all gradients."""
        assert self._channel is not None
        self._reads = self.read = set()
        self.normed, self.clipped_at = False, None
        with self.service.changing():
            self._channel.mark(devices)
        for device in devices:
            self._share_norms(device)
            self.norms(device)

    @contextlib.contextmanager
    def rewriting(self) -> Iterator[None]:
        """Peers can read the shard only before and after it. All ranks enter this together."""
        assert self._channel is not None
        self._reads = self.read_after_step = set()
        with self.service.changing():
            for gradient in self.alive():
                gradient.ahead = None
            yield
            self._channel.mark(self._norms)
        self._piece_norms = {number: _norms(self._views[number]) for number in self._piece_norms}
        for device in self._norms:
            self._share_norms(device)

    def _share_norms(self, device: torch.device) -> None:
        assert self._channel is not None
        if device in self._norms:
            self.norms(device)  # no transfer is left unfinished
        landed = tuple(n for n, v in sorted(self._piece_norms.items()) if v.device == device)
        squares = torch.zeros(len(self.layout.params), dtype=torch.float64, device=device)
        if landed and self._channel.topology.is_original:
            if landed not in self._owners:
                owners = [piece.param for n in landed for piece in self._pieces[n]]
                self._owners[landed] = torch.tensor(owners, device=device)
            norms = torch.cat([self._piece_norms[number] for number in landed])
            # Unlike index_add_, this adds in the same order on every run.
            squares.index_put_((self._owners[landed],), norms.square(), accumulate=True)
        total = self._channel.on(device).start_total(squares)
        self._norms[device] = functools.cache(lambda: total().sqrt())

    # Reading.

    def norms(self, device: torch.device) -> Tensor:
        """The L2 norm of each parameter's gradient, in float64 and before any factor."""
        return self._norms[device]()

    def alive(self) -> list[Gradient]:
        """The gradients still in someone's hands that depend on the shard."""
        found = {ref: g for ref in self.issued if (g := ref()) is not None and g.full is None}
        self.issued = list(found)
        return list(found.values())

    def fetch(self, gradients: Iterable[Gradient]) -> None:
        """Turns gradients into plain tensors on this rank alone."""
        self._gather(gradients := list(dict.fromkeys(gradients)))
        with torch.inference_mode(False), torch.no_grad():
            for gradient in gradients:
                gradient.fill(full := self._value(gradient, keep=False))
                self.kept.note_fetched(gradient.param, gradient, full)

    def values(self, gradients: list[Gradient]) -> list[Tensor]:
        """For reading only. Norms and the step go on from the shards, as on all other ranks."""
        self._gather(gradients)
        with torch.inference_mode(False), torch.no_grad():
            return [self._value(gradient, keep=True) for gradient in gradients]

    def _gather(self, gradients: list[Gradient]) -> None:
        batch: list[Gradient] = []
        nbytes = 0
        with torch.inference_mode(False), torch.no_grad():
            for gradient in dict.fromkeys(gradients):
                if gradient.unfinished:
                    label = self.layout.params.label(gradient.param)
                    raise RuntimeError(f"the gradient of {label} {UNFINISHED}")
                self.spares.pop(gradient.param, None)  # it would keep the whole gradient alive
                if gradient.zero:
                    continue
                self._reads.add(gradient.param)
                if gradient.ahead is not None:
                    continue
                batch.append(gradient)
                nbytes += 4 * self.layout.plan.numels[gradient.param]
                if nbytes > _FETCH_BYTES or len(batch) == MAX_ITEMS:
                    self._assemble(batch)
                    batch, nbytes = [], 0
            if batch:
                self._assemble(batch)

    def note_clipping(self) -> None:
        if not self.in_ddps_place and self.clipped_at is None and self._channel is not None:
            self.clipped_at = self._channel.monitor.users_collectives()

    def check_not_averaging(self, collective: bool) -> None:
        """Before a ``collective`` on a gradient, or else a copy into one that may follow one."""
        if self.clipped_at is not None and self._channel is not None:
            if collective or self._channel.monitor.users_collectives() != self.clipped_at:
                raise RuntimeError(
                    "this loop clips its gradients and then averages them, but backward() has "
                    "averaged them already, so it did not clip this rank's own; pass "
                    'grad_sync="external" to ShardedOptimizer'
                )

    def _value(self, gradient: Gradient, keep: bool) -> Tensor:
        if gradient.zero:
            return self._blank(gradient.param).zero_()
        whole, factor = gradient.ahead, gradient.factor
        assert whole is not None
        if isinstance(factor, Tensor) or factor != 1:
            whole = (whole.clone() if keep else whole).mul_(factor)
        contiguous = self.layout.params.locals[gradient.param].stride() == whole.stride()
        return whole if contiguous else self._blank(gradient.param).copy_(whole)

    def _assemble(self, gradients: list[Gradient]) -> None:
        if self._channel is None:
            raise RuntimeError(
                "this gradient was spread over the ranks by a ShardedOptimizer that is gone; "
                "clone() a gradient to keep it"
            )
        plan, rank = self.layout.plan, self.layout.rank
        pieces = {g.param: plan.pieces(g.param) for g in gradients}
        wanted: dict[int, dict[int, None]] = defaultdict(dict)
        for piece in (piece for found in pieces.values() for piece in found):
            wanted[piece.rank][piece.param] = None
        parts = {
            owner: self.service.ask(self._channel, owner, params=list(params))
            for owner, params in wanted.items()
            if owner != rank
        }
        parts[rank] = self.parts
        for gradient in gradients:
            like = self.layout.params
            full = torch.empty(
                like.shapes[gradient.param],
                dtype=like.dtypes[gradient.param],
                device=like.devices[gradient.param],
            )
            blocks = [
                p.within(parts[p.rank][p.param]).to(full.device) for p in pieces[gradient.param]
            ]
            gradient.ahead = full.copy_(torch.cat(blocks).view(full.shape))

    def _read(self, params: list[int]) -> dict[int, Tensor]:
        return {param: self.parts[param] for param in params}

    def _allocate(self, param: int, numel: int) -> Tensor:
        params = self.layout.params
        dtype = self._options.gradient_dtype(params.dtypes[param])
        with torch.inference_mode(False):  # later rounds write to it, in whatever mode
            return torch.zeros(numel, dtype=dtype, device=params.devices[param])

    def _blank(self, param: int) -> Tensor:
        params = self.layout.params
        tensor, shape = params.locals[param], params.shapes[param]
        like = tensor if tensor.shape == shape else torch.empty(shape, device="meta")
        return torch.empty_like(like, dtype=params.dtypes[param], device=params.devices[param])


def _norms(views: list[Tensor]) -> Tensor:
    """L2 norms that are finite whenever the elements are, as a loss scaler expects."""
    if views[0].is_complex():
        views = list(map(torch.view_as_real, views))
    if views[0].is_cpu:  # float64 is slow here, and a look at the result is free
        if len(views) == 1 and views[0].dtype is torch.float32 and views[0].dim() == 1:
            square = views[0].dot(views[0]).item()
            if math.isfinite(square):
                return torch.full((1,), math.sqrt(square), dtype=torch.float64, device="cpu")
        dtype = torch.promote_types(views[0].dtype, torch.float32)
        norms = torch.stack(_torch.kernels.foreach_norm(views, 2, dtype=dtype)).double()
        if norms.isfinite().all():
            return norms
    return torch.stack(_torch.kernels.foreach_norm(views, 2, dtype=torch.float64))
