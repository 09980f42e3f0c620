"""A context's private communicators: one for each kind of accelerator, shared by its optimizers.

Hybrid sharding takes two in its place, one within a shard group and one between the groups.

Destroying one is a collective that may stall the device, so it must not happen at a moment that
the garbage collector picks. It is parked instead, for the next context on the same ranks to use.
"""

import multiprocessing.util
import time
import warnings
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ... import _torch
from ...layout.checksum import digest
from ..control import ControlPlane
from ..watchdog import Watchdog

_MARGIN = timedelta(seconds=30)  # our own time-out, which says more, should come first
_DRAIN_SECONDS = 30.0
_SMALL_BYTES = 1 << 14  # below this, NCCL's choice of algorithm goes by latency alone
_AWAITED = "the creation of a communicator"


class _Communicator:
    def __init__(self, name: str, backend: Any, device: torch.device, watchdog: Watchdog) -> None:
        self.name = name  # begins with what a context must have in common to use it
        self.backend, self.watchdog, self._device = backend, watchdog, device
        self.warmed: dict[torch.device, int] = {}  # up to how many bytes
        self.abort_at_exit = multiprocessing.util.Finalize(  # after the context's
            None, self._abort, exitpriority=5
        )

    def _abort(self) -> None:
        """At exit the peers may be anywhere, so nothing may wait for them without a limit.

        The device may lag behind the host, and a peer that goes on needs the last all-gather.
        """
        if self.name not in _parked:  # so its context has failed
            return self.watchdog.abort_at_exit(self.backend)
        stream = torch.get_device_module(self._device).current_stream(self._device)
        deadline = time.monotonic() + _DRAIN_SECONDS
        while not stream.query() and time.monotonic() < deadline:
            time.sleep(0.01)
        _torch.backends.abort(self.backend)


_parked: dict[str, _Communicator] = {}  # by name


class Communicators:
    def __init__(
        self, store: dist.Store, control: ControlPlane, watchdog: Watchdog, prefix: str
    ) -> None:
        self._store, self._control, self._watchdog, self._prefix = store, control, watchdog, prefix
        self._held: dict[str, _Communicator] = {}
        self._made = 0

    def backend(
        self,
        group: dist.ProcessGroup,
        device: torch.device,
        timeout: timedelta,
        parts: Sequence[Sequence[int]],
    ) -> Any:
        """What runs collectives on a kind of device, within this rank's one of some ``parts``.

        All ranks call this together, with the same division of the group.
        """
        key = f"{device.type}/{digest(parts)}"
        if key not in self._held:
            members = next(part for part in parts if group.rank() in part)
            make = _torch.backends.backend_maker(group, device)
            if make is None:
                return _fall_back(group, device, whole=len(parts) == 1)
            ranks = dist.get_process_group_ranks(group)
            kind = f"{ranks}/{key}/{_torch.backends.backend_settings(group, device)}/"
            self._held[key] = self._unpark(kind, device) or self._make(
                kind,
                make,
                members,
                device,
                max(timeout, _torch.groups.group_timeout(group)) + _MARGIN,
            )
            self._held[key].watchdog = self._watchdog
        self._watchdog.watch(self._held[key].backend, device)
        return self._held[key].backend

    def warm_up(self, device: torch.device, nbytes: int) -> None:
        """Runs each kind of collective at sizes up to ``nbytes``. All ranks call this together.

        NCCL picks an algorithm by the size, and connects for it at its first use, which blocks
        until all ranks are there (``ncclCollPreconnect`` in its group.cc). A hook must not do that.
        """
        for key, communicator in self._held.items():
            done = communicator.warmed.get(device, -1)
            if key.startswith(f"{device.type}/") and nbytes > done:
                self._watchdog.watch(communicator.backend, device)
                ladder = (nbytes >> shift for shift in range(0, nbytes.bit_length(), 2))
                for size in [0] * (done < 0) + [n for n in ladder if n > max(done, _SMALL_BYTES)]:
                    _run_each_collective(communicator.backend, device, size)
                communicator.warmed[device] = nbytes

    def destroy(self, wanted_here: bool) -> None:
        """Frees them, unless some rank has a use for them. All ranks call this together."""
        if self._held and not any(self._control.bitwise_or(bytes([wanted_here]), "close()")):
            self._watchdog.stop()
            while self._held:
                _, communicator = self._held.popitem()
                communicator.abort_at_exit.cancel()
                _torch.backends.shut_down(communicator.backend)

    def park(self) -> None:
        self._watchdog.stop()
        while self._held:
            _, communicator = self._held.popitem()
            _parked[communicator.name] = communicator

    def _unpark(self, kind: str, device: torch.device) -> _Communicator | None:
        mine = [name for name in list(_parked) if name.startswith(kind)]
        if not any(self._control.bitwise_or(bytes([bool(mine)]), _AWAITED)):
            return None
        # Settings may name things that differ between ranks, so only the rest is compared.
        endings = self._control.all_gather([name.removeprefix(kind) for name in mine], _AWAITED)
        everywhere = set(endings[0]).intersection(*endings)
        return _parked.pop(kind + min(everywhere)) if everywhere else None

    def _make(
        self,
        kind: str,
        make: _torch.backends.BackendMaker,
        members: Sequence[int],
        device: torch.device,
        timeout: timedelta,
    ) -> _Communicator:
        self._made += 1
        name = f"{self._prefix}/communicator/{self._made}"
        backend = make(
            dist.PrefixStore(f"{name}/{members[0]}", self._store), members, timeout, name
        )
        return _Communicator(kind + name, backend, device, self._watchdog)


def _fall_back(group: dist.ProcessGroup, device: torch.device, whole: bool) -> Any:
    problem = (
        "ShardedOptimizer cannot make a communicator of its own for the backend "
        f"{_torch.groups.backend_name(group, device)}"
    )
    if not whole:
        raise RuntimeError(f"{problem}, which shard_size needs; leave shard_size out")
    warnings.warn(
        f"{problem}, and uses the process group's. If you run collectives during backward, or on "
        "another thread, pass process_group=torch.distributed.new_group()",
        stacklevel=2,
    )
    return group


def _run_each_collective(backend: Any, device: torch.device, nbytes: int) -> None:
    reduce_scatter, all_gather = _torch.backends.single_tensor_collectives(backend)
    shard = torch.zeros(max(nbytes // 4 // backend.size(), 8), dtype=torch.float32, device=device)
    whole = shard.new_zeros(len(shard) * backend.size())
    reduce_scatter(shard, whole).wait()
    all_gather(whole, shard).wait()
    backend.allreduce([whole]).wait()
    backend.reduce([whole], dist.ReduceOptions()).wait()
    backend.broadcast([whole], dist.BroadcastOptions()).wait()
