"""One optimizer's channel to the other ranks: its transports, and its share of their context.

Small values go between the hosts, over the context's control plane, so that no check waits for the
device. Buckets go through the transport for their device, which `connect` chooses. Each channel has
a thread that waits for CPU transfers, and message tags of its own.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch
from ..layout.checksum import digest
from ..layout.topology import Topology
from .address import node_name
from .all_gather import Gather
from .channel import Channel
from .context import CommContext
from .control import Operation
from .link import FIRST_MEMBER_TAG, Worker
from .malloc import retain_freed_buckets
from .rpc import Service
from .transport.hybrid import HybridNative, HybridPairwise
from .transport.interface import Transport, nothing
from .transport.native import Native
from .transport.pairwise import Pairwise

T = TypeVar("T")

PAIRWISE_DEVICES: tuple[str, ...] = ("cpu",)


class PeerChannel(Channel):
    """It shares no queue with the user's collectives, nor over gloo with another optimizer's."""

    def __init__(
        self, group: dist.ProcessGroup, context: CommContext, number: int, timeout: timedelta
    ) -> None:
        self._group: Any = weakref.ref(group)  # so that the user can destroy it
        self.context, self.number = context, number
        self.control, self.monitor = context.control, context.monitor
        self.rank, self.size = context.link.rank, context.link.size
        self.ranks, self.topology = self.monitor.ranks, Topology.flat(self.rank, self.size)
        self.copier, self._services = context.rpc.copier, context.rpc.services
        self._worker, self._timeout = Worker("buckets"), timeout
        self._tag = FIRST_MEMBER_TAG + 4 * number
        self._pairwise: Pairwise | None = None
        self._transports: dict[str, Transport] = {}  # by the kind of device
        self._whole: dict[str, Native] = {}  # over all ranks

    @property
    def following(self) -> bool:
        """Whether this rank has run out of inputs, under Join."""
        return self.monitor.following

    @property
    def timeout_seconds(self) -> float:  # type: ignore[override]
        return self.monitor.timeout_seconds

    # Collectives on the host.

    def all_gather(self, value: Any, awaited: str) -> list[Any]:
        return self.control.all_gather(value, awaited)

    def bitwise_or(self, data: bytes, awaited: str) -> bytes:
        return self.control.bitwise_or(data, awaited)

    def sum(self, tensor: Tensor, awaited: str) -> Tensor:
        if tensor.is_cpu:
            return self.control.sum(tensor, awaited)
        return self.on(tensor.device).total(tensor)

    def handshake(self, operation: Operation) -> None:
        self.control.handshake(operation, self.number)

    def propagating_errors(self, doing: str) -> contextlib.AbstractContextManager[None]:
        return self.monitor.propagating_errors(doing)

    # Transports.

    def share_weights(self, gather: Gather, written: list[bool]) -> None:
        gather.share_all(written, self.on)

    def divide(self, shard_size: int | str | None) -> None:
        """Forms the shard groups. All ranks call this together, before `connect`."""
        if shard_size == "node":
            nodes = self.all_gather(digest(node_name()), "the comparison of the ranks' nodes")
            self.topology = Topology.of_nodes(self.rank, nodes)
        elif shard_size is not None:
            self.topology = Topology.of_size(self.rank, self.size, int(shard_size))

    def connect(self, device: torch.device, bucket_bytes: int, all_reduces: bool) -> None:
        """Makes what a device's tensors need. All ranks call this together."""
        self.copier.connect(device)
        if device.type not in self._transports:
            self._add_transport(device)
        if all_reduces:
            self.native(device)
        self.context.communicators.warm_up(device, bucket_bytes)

    def _add_transport(self, device: torch.device) -> None:
        kind, context, topology = device.type, self.context, self.topology
        name, waiter = self._kind_of_backend(device)
        backend, hybrid = functools.partial(self._backend, device, name), len(topology.groups) > 1
        if kind == "cpu":
            retain_freed_buckets()
            self._mesh = context.mesh(self._timeout)
        if kind in PAIRWISE_DEVICES:
            rest = self._worker, self._tag + 1
            self._transports[kind] = self._pairwise = (
                HybridPairwise(context, self._mesh, topology, *rest)
                if hybrid
                else Pairwise(context, self._mesh, topology.sharing, *rest)
            )
        elif hybrid:
            within, across = backend(topology.groups), backend(list(zip(*topology.groups)))
            self._transports[kind] = HybridNative(context, within, across, name, waiter)
        else:
            self._transports[kind] = self.native(device)

    def _kind_of_backend(self, device: torch.device) -> tuple[str, Worker | None]:
        name = "gloo" if device.type == "cpu" else _torch.groups.backend_name(self._group(), device)
        if name is None:
            raise RuntimeError(
                f"the process group has no backend for parameters on {device.type}; create it with "
                "one, or move the model"
            )
        return name, self._worker if name == "gloo" else None

    def _backend(self, device: torch.device, name: str, parts: Sequence[Sequence[int]]) -> Any:
        if name != "gloo":
            return self.context.communicators.backend(self._group(), device, self._timeout, parts)
        members = next(part for part in parts if self.rank in part)
        store = dist.PrefixStore(f"{self.number}/{device.type}/{members}", self.context.store)
        return self.context.link.another_gloo(store, self._timeout, members)

    def on(self, device: torch.device) -> Transport:
        return self._transports[device.type]

    def native(self, device: torch.device) -> Native:
        """Collectives over all ranks, which make the first call together."""
        if device.type not in self._whole:
            name, waiter = self._kind_of_backend(device)
            backend = self._backend(device, name, [range(self.size)])
            self.context.communicators.warm_up(device, 0)
            self._whole[device.type] = Native(self.context, backend, name, waiter)
        return self._whole[device.type]

    def broadcasters(self, device: torch.device) -> list[Transport]:
        """A broadcast from the first owner in each of these, in turn, spreads rank 0's tensor."""
        if device.type == "cpu":  # gloo's forwards along a tree, and the pairwise exchange does not
            return [Native(self.context, self._mesh.gloo, "gloo", self._worker)]
        transport = self.on(device)
        if isinstance(transport, HybridNative) and self.topology.owner == 0:
            return [transport.across, transport]
        return [transport]

    def ahead_of_buckets(self, job: Callable[[], T]) -> "Future[T]":
        """Runs a job before any bucket that is started later can land."""
        return self._worker.submit(job)

    def host_total(self, values: list[float]) -> list[float]:
        """Sums over the ranks. Only for a job that runs `ahead_of_buckets`."""
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        return self.context.link.all_reduce(self._tag, tensor, torch.add).tolist()

    # Remote reads.

    def serve(self, name: str, service: Service) -> None:
        self._services[f"{name}/{self.number}"] = service

    def withdraw(self, name: str) -> None:
        self._services.pop(f"{name}/{self.number}", None)

    def ask(self, rank: int, name: str, awaited: str, **fields: Any) -> Any:
        return self.monitor.ask(rank, f"{name}/{self.number}", awaited, **fields)

    def mark(self, devices: Iterable[torch.device]) -> None:
        self.copier.mark(devices)

    def idle(self) -> "Future[None]":
        if self._pairwise is not None:
            self._pairwise.hand_over()
        return self._worker.submit(nothing)

    def close(self) -> None:
        self.idle()  # gloo may still be using the last wave's buffers
        self._worker.stop()
        self._transports.clear()
        self._whole.clear()
