"""One optimizer's line to the other ranks: its transports, and its share of the team's services."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .. import _torch
from ..layout.topology import Topology
from .link import FIRST_MEMBER_TAG, Worker
from .malloc import retain_freed_buckets
from .rpc import Service
from .team import Team
from .transport.interface import Transport, nothing
from .transport.native import Native
from .transport.pairwise import Pairwise

T = TypeVar("T")

PAIRWISE_DEVICES: tuple[str, ...] = ("cpu",)


class Channel:
    """It shares no queue with the user's collectives, nor over gloo with another optimizer's."""

    def __init__(self, team: Team, number: int, timeout: timedelta) -> None:
        self.team, self.number = team, number
        self.gate, self.monitor = team.gate, team.monitor
        self.rank, self.size = team.link.rank, team.link.size
        self.topology = Topology.flat(self.rank, self.size)
        self._copier, self._services = team.rpc.copier, team.rpc.services
        self._worker, self._timeout = Worker("buckets"), timeout
        self._tag = FIRST_MEMBER_TAG + 3 * number
        self._pairwise = Pairwise(team, self._worker, self._tag + 1)
        self._native: dict[str, Native] = {}

    @property
    def following(self) -> bool:
        """Whether this rank has run out of inputs, under Join."""
        return self.monitor.following

    def connect(self, group: dist.ProcessGroup, device: torch.device, all_reduce: bool) -> None:
        """Makes what a device's tensors need. All ranks call this together."""
        if device.type == "cpu":
            retain_freed_buckets()
        if device.type in self._native or (device.type in PAIRWISE_DEVICES and not all_reduce):
            return
        name = "gloo" if device.type == "cpu" else _torch.backend_name(group, device)
        if name is None:
            raise RuntimeError(
                f"the process group has no backend for parameters on {device.type}; create it "
                "with one, or move the model"
            )
        if name == "gloo":
            store = dist.PrefixStore(f"{self.number}/{device.type}", self.team.store)
            backend = self.team.link.another_gloo(store, self._timeout)
        else:
            backend = self.team.communicators.backend(group, device, self._timeout)
        self._copier.connect(device)
        waiter = self._worker if name == "gloo" else None
        self._native[device.type] = Native(self.team, backend, name, waiter)

    def on(self, device: torch.device) -> Transport:
        return self._pairwise if device.type in PAIRWISE_DEVICES else self._native[device.type]

    def native(self, device: torch.device) -> Native:
        return self._native[device.type]

    def broadcaster(self, device: torch.device) -> Native:
        """gloo's broadcast forwards along a tree, where the pairwise exchange would not."""
        if device.type == "cpu":
            return Native(self.team, self.team.link.gloo, "gloo", self._worker)
        return self._native[device.type]

    def ahead_of_buckets(self, job: Callable[[], T]) -> "Future[T]":
        """Runs a job before any bucket that is started later can land."""
        return self._worker.submit(job)

    def host_total(self, values: list[float]) -> list[float]:
        """Sums over the ranks. Only for a job that runs `ahead_of_buckets`."""
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        return self.team.link.combine(self._tag, tensor, torch.add).tolist()

    def serve(self, name: str, service: Service) -> None:
        """Answers `ask` on a thread of its own, until `withdraw` or `close`."""
        self._services[f"{name}/{self.number}"] = service

    def withdraw(self, name: str) -> None:
        self._services.pop(f"{name}/{self.number}", None)

    def ask(self, rank: int, name: str, awaited: str, **fields: Any) -> Any:
        return self.monitor.ask(rank, f"{name}/{self.number}", awaited, **fields)

    def mark(self, devices: Iterable[torch.device]) -> None:
        """Answers may read what this thread has queued on the devices so far."""
        self._copier.mark(devices)

    def idle(self) -> "Future[None]":
        self._pairwise.hand_over()
        return self._worker.submit(nothing)

    def close(self) -> None:
        self._pairwise.hand_over()  # gloo may still be using the last wave's buffers
        self._worker.stop()
        self._native.clear()
        for name in list(self._services):
            if name.endswith(f"/{self.number}"):
                self._services.pop(name, None)
