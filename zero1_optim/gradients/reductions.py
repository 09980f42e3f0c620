"""The two kinds of round: a reduce-scatter into the shard, and an all-reduce into ``p.grad``."""

import weakref
from typing import Any

import torch
from torch import Tensor

from ..comm.transport import Summand, Transfer
from ..plan import Bucket
from .round import Round
from .store import Gradient
from .tensor import ShardedGradient, fetch, plain, recycle, stand_in, unfetched


class _Alias:
    """Remembers where a plain gradient lives, without keeping it alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._storage = weakref.ref(tensor), weakref.ref(tensor.untyped_storage())
        self._geometry = tensor.storage_offset(), tensor.shape, tensor.stride()

    def revive(self, like: Tensor) -> Tensor | None:
        tensor, storage = self._tensor(), self._storage()
        if tensor is None and storage is not None:
            return like.new_empty(0).set_(storage, *self._geometry)
        return tensor


class ReduceScatter(Round):
    """Takes each gradient out of ``p.grad`` as it leaves, and puts a stand-in there.

    A rank whose ``p.grad`` was a stand-in already sends only what backward added. The owner keeps
    the old shard in the proportion that the ranks, taken together, still held it.
    """

    def __init__(self, *args: Any) -> None:
        self._stand_ins: dict[int, Tensor] = {}
        self._aliases: dict[int, _Alias] = {}
        self._taken: dict[int, tuple[Tensor | None, int]] = {}  # with the buckets still to send
        super().__init__(*args)

    def carry(self) -> list[float]:
        weights = [0.0] * len(self.params)
        carried = set()
        recycle(self.store)
        for param in self.ours:
            grad = self.params.tensors[param].grad
            if grad is None:
                continue
            old = unfetched(grad)
            if old and old.store is self.store and old.param == param and param not in self._held:
                weights[param] = 0.0 if old.zero else float(old.factor)
                self._stand_ins[param] = grad
                carried.add(old)
            elif grad.layout is torch.strided:
                self._aliases[param] = _Alias(plain(grad))
        # Someone kept these, and the shard is about to change under them.
        self.store.fetch(g for g in self.store.alive() if g not in carried and not g.unfinished)
        for old in carried:
            old.unfinished = True
        self.present.update(self._stand_ins)
        return weights

    def gradient(self, param: int) -> Tensor | None:
        grad = self.params.tensors[param].grad
        if type(grad) is not ShardedGradient:
            return grad
        return None if grad.gradient.unfinished else plain(grad)

    def send(self, wave: list[Bucket], again: bool) -> list[Transfer]:
        transport = self.reducer.transports.on(self.store.layout.device(wave[0]))
        return transport.reduce_scatter([self._summand(bucket, again) for bucket in wave])

    def _summand(self, bucket: Bucket, again: bool) -> Summand:
        flat, factor = self.pack(bucket, [self._take(span.param) for span in bucket.spans])
        shard = self.store.reserve(bucket)
        # Once every rank has begun and none needs the old shard, the sum can be made in it.
        free = (
            not again and self.opened() and not any(self.shares()[1][s.param] for s in bucket.spans)
        )
        spare = shard if free and shard is not None and shard.dtype is flat.dtype else None

        def land(total: Tensor, scale: float) -> None:
            share, kept = self.shares()
            kept = [1.0] * len(kept) if again else kept
            self.store.land(bucket, total, share * scale * factor, kept)

        return Summand(bucket, flat, land, spare)

    def publish(self, present: set[int], unsent: list[Bucket]) -> None:
        _, kept = self.shares()
        for bucket in unsent:
            if any(span.param in present for span in bucket.spans):
                self.store.reserve(bucket)
                self.store.land(bucket, None, 0.0, kept)
        self.store.measure(list(dict.fromkeys(self.params.devices)))
        for param in present & self.ours:
            tensor = self.params.tensors[param]
            grad = self._stand_in(param)
            gradient = grad.gradient
            gradient.factor, gradient.zero, gradient.unfinished = 1.0, False, False
            if tensor.grad is not grad:
                tensor.grad = grad
            # Autograd accumulates in place, so whoever holds the old tensor expects the average.
            kept_by_user = self._aliases[param].revive(tensor) if param in self._aliases else None
            if kept_by_user is not None:
                tensor.grad = kept_by_user.copy_(plain(grad))

    def _take(self, param: int) -> Tensor | None:
        if param in self._taken:
            grad, remaining = self._taken.pop(param)
        else:
            grad = self.gradient(param) if param in self.ours else None
            remaining = len(self.plan.spans[param])
            if grad is not None and grad.layout is torch.strided:
                self.present.add(param)
                self.params.tensors[param].grad = self._stand_in(param)
                grad = grad.contiguous() if remaining > 1 else grad
        if remaining > 1:
            self._taken[param] = grad, remaining - 1
        return grad

    def _stand_in(self, param: int) -> Any:
        grad = self._stand_ins.get(param)
        if grad is None:
            grad = self.store.spares.get(param)
            if grad is None:
                tensor = self.params.tensors[param]
                grad = stand_in(Gradient(self.store, param), tensor)
                grad.gradient.unfinished = True
                if tensor.is_contiguous():
                    self.store.spares[param] = grad
            self._stand_ins[param] = grad
        return grad


class AllReduce(Round):
    """Averages copies of the gradients, as DDP does, and writes them back when backward ends."""

    def __init__(self, *args: Any) -> None:
        self._averages: dict[int, tuple[Tensor, float]] = {}
        super().__init__(*args)

    def carry(self) -> list[float]:
        fetch(self.params.tensors[param].grad for param in self.ours)  # another optimizer's
        return []

    def gradient(self, param: int) -> Tensor | None:
        grad = self.params.tensors[param].grad if param in self.ours else None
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
        return self.reducer.transports.native(flat.device).all_reduce(flat, land)

    def publish(self, present: set[int], unsent: list[Bucket]) -> None:
        share, _ = self.shares()
        for param in present & self.ours:
            tensor, grad = self.params.tensors[param], self.gradient(param)
            grad = torch.empty_like(tensor) if grad is None else grad.detach()
            flat = grad.view(-1) if grad.is_contiguous() else grad.new_empty(grad.numel())
            for bucket, span in self.plan.spans[param]:
                total, scale = self._averages[bucket.number]
                block = total.narrow(0, span.offset, span.stop - span.start)
                wide = block.to(torch.promote_types(block.dtype, flat.dtype))
                torch.mul(wide, share * scale, out=flat[span.start : span.stop])
            if not grad.is_contiguous():
                grad.copy_(flat.view(grad.shape))
            if tensor.grad is None:
                tensor.grad = grad
        self._averages.clear()
