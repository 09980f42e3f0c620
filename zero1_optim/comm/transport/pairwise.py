"""Point-to-point messages for CPU tensors.

gloo's own reduce-scatter is an all-reduce in disguise, with twice these bytes.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...layout.plan import Bucket
from ..context import CommContext
from ..link import Link, Posted, Worker
from .interface import Land, Summand, Transfer, nothing


class Pairwise:
    """Each rank sends every peer that peer's shard, straight from where the data lies."""

    name = "pairwise exchange"
    gathers_waves = True

    def __init__(
        self, context: CommContext, link: Link, members: Sequence[int], worker: Worker, tag: int
    ) -> None:
        self._context, self._link, self._worker, self._tag = context, link, worker, tag
        owner, count = members.index(link.rank), len(members)
        # Ranks by their number in the plan. Each begins with another peer.
        self._me = {owner: link.rank}
        self._peers = {(n := (owner + shift) % count): members[n] for shift in range(1, count)}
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
        peers = self._peers
        sends: list[tuple[int, Tensor]] = []
        receives: list[tuple[int, Tensor]] = []
        sums: list[Callable[[], None]] = []
        for bucket, flat, land, spare in wave:
            sends += _shards(bucket, flat, peers)
            for _, mine in _shards(bucket, flat, self._me):
                theirs = [] if spare is None or not peers else [spare]
                theirs += [torch.empty_like(mine) for _ in range(len(peers) - len(theirs))]
                receives += zip(peers.values(), theirs)
                sums.append(functools.partial(_add, mine, theirs, land))
        posted = self._link.post(self._tag, sends, receives)
        self._newest = self._when(posted, "the exchange of gradients", sums)
        return [self._newest] * len(wave)

    def all_gather(
        self, wave: Sequence[tuple[Bucket, Tensor]], then: Callable[[], None] = nothing
    ) -> Transfer:
        peers, mine = self._peers, [shard for pair in wave for _, shard in _shards(*pair, self._me)]
        sends = [(peer, shard) for shard in mine for peer in peers.values()]
        receives = [shard for pair in wave for shard in _shards(*pair, peers)]
        posted = self._link.post(self._tag + 1, sends, receives)
        return self._when(posted, "the exchange of parameters", [then])

    def total(self, tensor: Tensor) -> Tensor:
        return self._context.control.sum(tensor, "the exchange of gradient norms")

    def start_total(self, tensor: Tensor) -> Callable[[], Tensor]:
        total = self.total(tensor)
        return lambda: total

    def _when(self, posted: Posted, awaited: str, then: list[Callable[[], None]]) -> Transfer:
        def job() -> None:
            self._link.finish(posted)
            while then:
                then.pop()()  # which frees its buffers

        return Transfer(self._context.monitor, awaited, self._worker, job)


def _shards(bucket: Bucket, flat: Tensor, ranks: dict[int, int]) -> list[tuple[int, Tensor]]:
    """Those of the ranks that own some of a bucket, each with its shard."""
    if bucket.owner is not None:
        return [(ranks[bucket.owner], flat)] if bucket.owner in ranks else []
    return [(rank, flat[slice(*bucket.bounds(owner))]) for owner, rank in ranks.items()]


def add_up(mine: Tensor, theirs: list[Tensor]) -> Tensor:
    """The sum, which may take the memory of the first of ``theirs``."""
    wide = torch.promote_types(mine.dtype, torch.float32)  # half precision would overflow
    if not theirs:
        return mine.to(wide, copy=True)
    total = theirs[0].to(wide).add_(mine)
    for other in theirs[1:]:
        total.add_(other)
    return total


def _add(mine: Tensor, theirs: list[Tensor], land: Land) -> None:
    land(add_up(mine, theirs), 1.0)
