"""Private NCCL communicators, which outlive the optimizers that the garbage collector takes.

Destroying one is a collective that may stall the device, so it must not happen at a moment that
the collector picks. It is parked instead, for the next optimizer on the same ranks to use.
"""

import multiprocessing.util
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _torch
from .team import Team

_MARGIN = timedelta(seconds=30)  # our own time-out, which says more, should come first

_parked: dict[str, "Communicator"] = {}


class Communicator:
    def __init__(self, team: Team, name: str, device: torch.device, timeout: timedelta) -> None:
        self.name, self._team = f"{team.watch.ranks}/{team.number}/{name}", team
        store = dist.PrefixStore(name, team.store)
        self.backend: Any = _torch.private_nccl(
            store, team.link.rank, team.watch.ranks, device, timeout + _MARGIN, self.name
        )
        # At exit the peers may be anywhere, so nothing may wait for them. This follows the team's.
        self._abort = multiprocessing.util.Finalize(None, self.backend.abort, exitpriority=5)

    @classmethod
    def acquire(
        cls, team: Team, name: str, device: torch.device, timeout: timedelta
    ) -> "Communicator":
        """All ranks call this together."""
        mine = [key for key in list(_parked) if key.startswith(f"{team.watch.ranks}/")]
        awaited = "the creation of a communicator"
        if any(team.gate.union(bytes([bool(mine)]), awaited)):
            everywhere = set(mine).intersection(*team.gate.share(mine, awaited))
            if everywhere:
                communicator = _parked.pop(min(everywhere))
                communicator._team = team
                return communicator
        return cls(team, name, device, timeout)

    def park(self) -> None:
        if self._team.watch.failure is None:  # else it may hold a collective that never ends
            _parked[self.name] = self

    def destroy(self) -> None:
        """All ranks call this together."""
        self._abort.cancel()
        _torch.shut_down_nccl(self.backend)
