"""Transports for state that is sharded within groups of ranks, and copied between the groups.

A bucket is reduce-scattered inside the group, and each shard is then all-reduced among its copies,
so only shards cross between groups. An all-reduce gives every copy the same bits. Weights are
gathered inside the group.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...layout.topology import Topology
from ..context import CommContext
from ..host_copier import stream_apart
from ..link import Link, Worker
from .interface import Land, Summand, Transfer
from .native import Native, as_real
from .pairwise import Pairwise, add_up


class HybridPairwise(Pairwise):
    def __init__(
        self, context: CommContext, link: Link, topology: Topology, worker: Worker, tag: int
    ) -> None:
        super().__init__(context, link, topology.sharing, worker, tag)
        self._copies = topology.copies

    def reduce_scatter(self, wave: Sequence[Summand]) -> list[Transfer]:
        """Each bucket goes alone and at once: a copy's worker waits for it, whatever its waves."""
        transfers = []
        for summand in wave:
            land = partial(self._cross, summand.flat.dtype, summand.land)
            transfers += super().reduce_scatter([summand._replace(land=land)])
            self.hand_over()
        return transfers

    def _cross(self, dtype: torch.dtype, land: Land, total: Tensor, scale: float) -> None:
        """An all-reduce in the dtype in which the bucket travels. It runs on the worker."""
        link, tag = self._link, self._tag + 2
        if dtype is torch.float16:  # the sum could overflow
            total, scale = total / link.size, scale * link.size
        total = total.to(dtype)
        slices = dict(zip(self._copies, total.tensor_split(len(self._copies))))
        mine = slices.pop(link.rank)
        theirs = [torch.empty_like(mine) for _ in slices]
        link.exchange(tag, slices.items(), zip(slices, theirs))
        mine.copy_(add_up(mine, theirs))
        link.exchange(tag, [(rank, mine) for rank in slices], slices.items())
        land(total, scale)


class HybridNative(Native):
    def __init__(
        self, context: CommContext, within: Any, across: Any, name: str, waiter: Worker | None
    ) -> None:
        super().__init__(context, within, name, waiter)
        self.across = Native(context, across, name, waiter)
        self._across = across
        self._streams: dict[torch.device, Any] = {}

    def start_total(self, tensor: Tensor) -> Callable[[], Tensor]:
        return self.across.start_total(super().start_total(tensor)())

    def _arrival(
        self, work: Any, flat: Tensor, shard: Tensor, land: Land, factor: float
    ) -> Transfer:
        if not shard.numel():  # nor has any copy
            return super()._arrival(work, flat, shard, land, factor)
        if self._waiter is not None:  # gloo orders no streams
            super()._arrival(work, flat, shard, lambda *_: None, factor).finish()
            crossing = self._across.allreduce([as_real(shard)])
        else:
            # Only a stream of its own waits for the first collective, so backward goes on.
            if shard.device not in self._streams:
                self._streams[shard.device] = stream_apart(shard.device)
            with torch.get_device_module(shard.device).stream(self._streams[shard.device]):
                work.wait()
                crossing = self._across.allreduce([as_real(shard)])

        def then(_: Any = (work, flat)) -> None:  # the inputs must outlive both collectives
            land(shard, factor)

        return self._track(crossing, "gradients", flat, then)
