"""The two kinds of round: a reduce-scatter into the shard, and an all-reduce into ``p.grad``.

The first is the default, and frees each whole gradient once it has been sent. The second serves a
loop that needs plain tensors, as under ``create_graph``, and sends twice the bytes.
"""

from typing import Any

import torch
from torch import Tensor

from ..comm.transport.interface import Summand, Transfer
from ..layout.plan import Bucket
from .hooks import watched
from .kept import Alias
from .prefetch import all_gather
from .report import Report
from .round import Round
from .stand_in import ShardedGradient, fetch, plain, recycle, stand_in, unfetched
from .store import Gradient


class ReduceScatter(Round):
    """Takes each gradient out of ``p.grad`` as it leaves, and puts a stand-in there.

    A rank whose ``p.grad`` was a stand-in already sends only what backward added. The owner keeps
    the old shard in the proportion that the ranks, taken together, still held it.
    """

    def __init__(self, *args: Any) -> None:
        self._stand_ins: dict[int, Any] = {}
        self._aliases: dict[int, Alias] = {}
        self._taken: dict[int, tuple[Tensor | None, int]] = {}  # with the buckets still to send
        super().__init__(*args)

    def carry(self) -> list[float]:
        factors = [0.0] * len(self.params)
        carried = set()
        recycle(self.store)
        tensors, holders = self.params.tensors, self.params.locals
        self._followed = self.store.kept.unreplaced(holders)
        grads = {p: g for p in self.ours if (g := holders[p].grad) is not None}
        whole = watched([tensors[p] for p in grads])  # such a hook expects the sum of all passes
        for param, grad in grads.items():
            old = unfetched(grad)
            free = param not in self._held and id(tensors[param]) not in whole
            if old and old.store is self.store and old.param == param and free:
                factors[param] = 0.0 if old.zero else float(old.factor)
                self._stand_ins[param] = grad
                carried.add(old)
            elif grad.layout is torch.strided:
                self._aliases[param] = Alias(plain(grad))
        # Someone kept these, and the shard is about to change under them.
        self.store.fetch(g for g in self.store.alive() if g not in carried and not g.unfinished)
        for old in carried:
            old.unfinished, old.ahead = True, None
        self.present.update(self._stand_ins)
        self._stand_ins = self.store.spares | self._stand_ins
        return factors

    def gradient(self, param: int) -> Tensor | None:
        grad = self.params.locals[param].grad
        if type(grad) is not ShardedGradient:
            return grad
        return None if grad.gradient.unfinished else plain(grad)

    def send(self, wave: list[Bucket], again: bool) -> list[Transfer]:
        transport = self.channel.on(self.layout.device(wave[0]))
        return transport.reduce_scatter([self._summand(bucket, again) for bucket in wave])

    def _summand(self, bucket: Bucket, again: bool) -> Summand:
        transport = self.channel.on(self.layout.device(bucket))
        flat, factor = self.pack(bucket, self._take(bucket), transport.padding(bucket))
        shard = self.store.reserve(bucket)
        # Once every rank has begun and none needs the old shard, the sum can be made in it.
        free = not again and flat.is_cpu and self.opened() and not self._keeps_old(bucket)
        spare = shard if free and shard is not None and shard.dtype is flat.dtype else None

        def land(total: Tensor, scale: float) -> None:
            share, kept = self.shares()
            kept = [1.0] * len(kept) if again else kept
            self.store.land(bucket, total, share * scale * factor, kept)

        return Summand(bucket, flat, land, spare)

    def _keeps_old(self, bucket: Bucket) -> bool:
        return any(map(self.shares()[1].__getitem__, self.reducer.numbers[bucket.number]))

    def use_on_this_stream(self, device: torch.device) -> None:
        self.store.record_stream(torch.accelerator.current_stream(device))

    def publish(self, report: Report, unsent: list[Bucket]) -> None:
        (_, kept), present = self.shares(), report.present
        for bucket in unsent:
            if any(span.param in present for span in bucket.spans):
                self.store.reserve(bucket)
                self.store.land(bucket, None, 0.0, kept)
        self.store.measure(list(dict.fromkeys(self.params.devices)))
        wanted = present if self.is_last else self.reducer.prefetcher.expect(report.read) & present
        wholes = all_gather(self.layout, self.channel, self.store.parts, wanted) if wanted else {}
        for param in present & self.ours:
            tensor = self.params.locals[param]
            grad = self._stand_ins[param] if param in self._stand_ins else self._stand_in(param)
            gradient = grad.gradient
            gradient.factor, gradient.zero, gradient.unfinished = 1.0, False, False
            if param in wholes:
                gradient.ahead = wholes.pop(param)
                self.store.spares.pop(param, None)  # it would keep the whole gradient alive
            if tensor.grad is not grad:
                tensor.grad = grad
            # Autograd accumulates in place, so whoever holds the old tensor expects the average.
            kept_by_user = self._aliases[param].revive(tensor) if param in self._aliases else None
            if kept_by_user is not None:
                tensor.grad = kept_by_user.copy_(plain(grad))
        self.store.kept.follow(self._followed, self.params.locals)

    def _take(self, bucket: Bucket) -> list[Tensor | None]:
        """The gradients for a bucket. Stand-ins take their places."""
        params = self.reducer.numbers[bucket.number]
        if params[0] in self._taken:
            grad, remaining = self._taken.pop(params[0])
            grads = [grad]
        else:
            tensors, stand_ins, grads = self.params.locals, self._stand_ins, []
            for param in params:
                grad = tensors[param].grad if param in self.ours else None
                if type(grad) is ShardedGradient:
                    grad = self.gradient(param)
                if grad is not None and grad.layout is torch.strided:
                    self.present.add(param)
                    known = param in stand_ins
                    tensors[param].grad = stand_ins[param] if known else self._stand_in(param)
                grads.append(grad)
            remaining = len(self.reducer.buckets_of[params[0]])
        if remaining > 1:  # a large gradient, which has its buckets to itself
            if grad is not None and grad.layout is torch.strided:
                grads = [grad.contiguous()]
            self._taken[params[0]] = grads[0], remaining - 1
        return grads

    def _stand_in(self, param: int) -> Any:
        tensor = self.params.locals[param]
        grad = self._stand_ins[param] = stand_in(Gradient(self.store, param), tensor)
        grad.gradient.unfinished = True
        if tensor.is_contiguous():
            self.store.spares[param] = grad
        return grad


class AllReduce(Round):
    """Averages copies of the gradients, as DDP does, and writes them back when backward ends."""

    def __init__(self, *args: Any) -> None:
        self._averages: dict[int, tuple[Tensor, float]] = {}
        super().__init__(*args)
        for device in dict.fromkeys(self.params.devices):
            self.channel.native(device)

    def carry(self) -> list[float]:
        fetch(self.params.locals[param].grad for param in self.ours)  # another optimizer's
        return []

    def gradient(self, param: int) -> Tensor | None:
        grad = self.params.locals[param].grad if param in self.ours else None
        return None if grad is None else plain(grad)

    def send(self, wave: list[Bucket], again: bool) -> list[Transfer]:
        return list(map(self._all_reduce, wave))

    def _all_reduce(self, bucket: Bucket) -> Transfer:
        sources = [self.gradient(span.param) for span in bucket.spans]
        self.present.update(s.param for s, grad in zip(bucket.spans, sources) if grad is not None)
        flat, factor = self.pack(bucket, sources)

        def land(total: Tensor, scale: float) -> None:
            self._averages[bucket.number] = total, scale * factor

        flat = flat.clone() if len(sources) == 1 else flat
        return self.channel.native(flat.device).all_reduce(flat, land)

    def use_on_this_stream(self, device: torch.device) -> None:
        totals = [total for total, _ in self._averages.values()]
        for tensor in (*totals, *map(self.gradient, self.ours)):
            if tensor is not None and tensor.device == device:
                tensor.record_stream(torch.accelerator.current_stream(device))

    def publish(self, report: Report, unsent: list[Bucket]) -> None:
        share, _ = self.shares()
        for param in report.present & self.ours:
            tensor, own = self.params.locals[param], self.gradient(param)
            grad = torch.empty_like(tensor) if own is None else own.detach()
            flat = grad.view(-1) if grad.is_contiguous() else grad.new_empty(grad.numel())
            for bucket, span in self.plan.spans[param]:
                total, scale = self._averages[bucket.number]
                block = total.narrow(0, span.offset, span.stop - span.start)
                wide = block.to(torch.promote_types(block.dtype, flat.dtype))
                torch.mul(wide, share * scale, out=flat[span.start : span.stop])
            if not grad.is_contiguous():
                grad.copy_(flat.view(grad.shape))
            if own is None:
                tensor.grad = grad
        self._averages.clear()
