"""A team's private communicators: one for each kind of accelerator, shared by its optimizers.

Destroying one is a collective that may stall the device, so it must not happen at a moment that
the garbage collector picks. It is parked instead, for the next team on the same ranks to use.
"""

import multiprocessing.util
import warnings
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ... import _torch
from ..._registry import registry
from ..gate import Gate

_MARGIN = timedelta(seconds=30)  # our own time-out, which says more, should come first
_AWAITED = "the creation of a communicator"


class _Communicator(NamedTuple):
    name: str  # begins with what a team must have in common to use it
    backend: Any
    abort_at_exit: multiprocessing.util.Finalize


class Communicators:
    def __init__(self, store: dist.Store, gate: Gate, prefix: str) -> None:
        self._store, self._gate, self._prefix = store, gate, prefix
        self._held: dict[str, _Communicator] = {}
        self._made = 0

    def backend(self, group: dist.ProcessGroup, device: torch.device, timeout: timedelta) -> Any:
        """What runs our collectives on a kind of device. All ranks call this together."""
        if device.type not in self._held:
            make = _torch.backend_maker(group, device)
            if make is None:
                warnings.warn(
                    "ShardedOptimizer cannot make a communicator of its own for the backend "
                    f"{_torch.backend_name(group, device)}, and uses the process group's. If you "
                    "run collectives during backward, or on another thread, pass "
                    "process_group=torch.distributed.new_group()",
                    stacklevel=2,
                )
                return group
            ranks = dist.get_process_group_ranks(group)
            kind = f"{ranks}/{device.type}/{_torch.backend_settings(group, device)}/"
            self._held[device.type] = self._unpark(kind, device) or self._make(
                kind, make, device, max(timeout, _torch.group_timeout(group)) + _MARGIN
            )
        return self._held[device.type].backend

    def destroy(self, wanted_here: bool) -> None:
        """Frees them, unless some rank has a use for them. All ranks call this together."""
        if self._held and not any(self._gate.union(bytes([wanted_here]), "close()")):
            while self._held:
                _, communicator = self._held.popitem()
                communicator.abort_at_exit.cancel()
                _torch.shut_down(communicator.backend)

    def park(self) -> None:
        while self._held:
            _, communicator = self._held.popitem()
            registry.parked_communicators[communicator.name] = communicator

    def _unpark(self, kind: str, device: torch.device) -> _Communicator | None:
        mine = [name for name in list(registry.parked_communicators) if name.startswith(kind)]
        if not any(self._gate.union(bytes([bool(mine)]), _AWAITED)):
            return None
        # Settings may name things that differ between ranks, so only the rest is compared.
        endings = self._gate.share([name.removeprefix(kind) for name in mine], _AWAITED)
        everywhere = set(endings[0]).intersection(*endings)
        return registry.parked_communicators.pop(kind + min(everywhere)) if everywhere else None

    def _make(
        self, kind: str, make: _torch.BackendMaker, device: torch.device, timeout: timedelta
    ) -> _Communicator:
        self._made += 1
        name = f"{self._prefix}/communicator/{self._made}"
        backend = make(dist.PrefixStore(name, self._store), timeout, name)
        _warm_up(backend, device)
        # At exit the peers may be anywhere, so nothing may wait for them. This follows the team's.
        abort = getattr(backend, "abort", lambda: None)
        return _Communicator(
            kind + name, backend, multiprocessing.util.Finalize(None, abort, exitpriority=5)
        )


def _warm_up(backend: Any, device: torch.device) -> None:
    """NCCL connects when a kind of collective is first used, which would block in a hook."""
    reduce_scatter, all_gather = _torch.single_tensor_collectives(backend)
    whole, shard = torch.zeros(8 * backend.size(), device=device), torch.zeros(8, device=device)
    reduce_scatter(shard, whole).wait()
    all_gather(whole, shard).wait()
    backend.allreduce([shard]).wait()
    backend.reduce([shard], dist.ReduceOptions()).wait()
    backend.broadcast([shard], dist.BroadcastOptions()).wait()
