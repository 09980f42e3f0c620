"""Point-to-point messages for CPU tensors.

gloo's own reduce-scatter is an all-reduce in disguise, with twice these bytes.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...layout.plan import Bucket
from ..link import Posted, Worker
from ..team import Team
from .interface import Land, Summand, Transfer, nothing


class Pairwise:
    """Each rank sends every peer that peer's shard, straight from where the data lies."""

    name = "pairwise exchange"
    gathers_waves = True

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
        self, wave: Sequence[tuple[Bucket, Tensor]], then: Callable[[], None] = nothing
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

        return Transfer(self._team.monitor, awaited, self._worker, job)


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
