"""A channel over the user's DeviceMesh, for the tensor-parallel ranks that save one checkpoint.

They have no connections of ours, so it uses the mesh's own collectives, which must not pair up with
those of a forward pass. A rank that a signal has caught may be in the middle of one, so a save
first holds a `MeshChannel.roll_call` in the store.
"""

import weakref
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .. import _torch
from .attempts import group_store
from .channel import Channel
from .rendezvous import ALL_CAME, matches_first, open_turn, rendezvous


class MeshChannel(Channel):
    def __init__(self, mesh: DeviceMesh) -> None:
        self._groups, self.ranks = mesh.get_all_groups(), mesh.mesh.flatten().tolist()
        self.rank, self.size = self.ranks.index(dist.get_rank()), len(self.ranks)
        self.timeout_seconds = _torch.groups.group_timeout(self._groups[0]).total_seconds()

    def all_gather(self, value: Any, awaited: str) -> list[Any]:
        known = {self.rank: value}
        for group in self._groups:
            gathered: list[Any] = [None] * group.size()
            dist.all_gather_object(gathered, known, group)
            known = {rank: item for each in gathered for rank, item in each.items()}
        return [known[rank] for rank in range(self.size)]

    def roll_call(self, progress: int, seconds: float | None) -> bool:
        """Whether all come, with the same ``progress`` and no collective of theirs under way."""
        assert dist.group.WORLD is not None
        turn = open_turn(dist.PrefixStore(f"mesh/{self.ranks}", group_store(dist.group.WORLD)))
        # gloo's collectives stop the host, and its count includes sends and receives.
        started = (_torch.groups.operations_started(weakref.ref(group)) for group in self._groups)
        counts = [[n for backend, n in each.items() if backend != "gloo"] for each in started]
        objection = None if matches_first(turn, str([progress, counts])) else "they differ"
        return rendezvous(turn, self.size, seconds or self.timeout_seconds, objection) == ALL_CAME
