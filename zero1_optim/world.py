"""Joins the job that a launcher started, and offers the collectives that a script needs."""

import itertools
import os
import socket
import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import _torch
from .comm.attempts import attempt_store
from .comm.launch import launched_ranks, read_launch, rendezvous_url

_T = TypeVar("_T")
_NATIVE_BACKENDS = {"cuda": "nccl", "xpu": "xccl"}
_SHARING_REMEDY = (
    'start one rank for each device, or let them share with backend="cpu:gloo,{}:gloo"'
)


@dataclass(frozen=True)
class World:
    """This process's place in the default process group; ``init_distributed()`` makes one.

    Every rank must call the methods, in the same order. Tensors may be on any device. They are
    left unchanged, and the result is a new tensor on the same device, outside autograd.
    """

    rank: int
    local_rank: int
    size: int
    device: torch.device

    @property
    def is_master(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    @property
    def is_local_master(self) -> bool:
        """Whether this is the first rank of its node."""
        return self.local_rank == 0

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        if self.device.type == "cpu":
            dist.barrier()
        else:  # dist.barrier() would have to guess the device. item() makes the host wait.
            self.all_reduce(torch.zeros(1)).item()

    def all_reduce(self, tensor: Tensor, op: Literal["sum", "mean"] = "sum") -> Tensor:
        """The sum or the mean over all ranks."""
        if op not in ("sum", "mean"):
            raise ValueError(f'op must be "sum" or "mean", not {op!r}')
        dtype = tensor.dtype
        if dtype == torch.bool:
            dtype = torch.int64  # backends add booleans as a logical or
        # The mean of fp16 values fits in fp16 even where their sum does not.
        half = dtype in (torch.float16, torch.bfloat16)
        total = self._copy(tensor.to(torch.float32 if half else dtype))
        dist.all_reduce(total)
        result = total / self.size if op == "mean" else total
        return result.to(tensor.device, dtype if half else result.dtype)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, stacked in rank order. Their shapes must be equal."""
        gathered = torch.empty(self.size, *tensor.shape, dtype=tensor.dtype, device=self.device)
        dist.all_gather([_as_bytes(row) for row in gathered], _as_bytes(self._copy(tensor)))
        return gathered.to(tensor.device)

    def broadcast(self, tensor: Tensor, src: int = 0) -> Tensor:
        """Rank ``src``'s tensor. The other ranks pass one of the same shape and dtype."""
        self._check_source(src)
        result = self._copy(tensor)
        dist.broadcast(_as_bytes(result), src)
        return result.to(tensor.device)

    def broadcast_object(self, value: _T, src: int = 0) -> _T:
        """Rank ``src``'s value, which travels as a pickle."""
        self._check_source(src)
        box = [value]
        dist.broadcast_object_list(box, src)
        return box[0]

    def all_gather_object(self, value: _T) -> list[_T]:
        """Every rank's value in rank order. They travel as pickles."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def sync_module(self, module: nn.Module, *, sync_batchnorm: bool = False) -> nn.Module:
        """Gives every rank the parameters and buffers of rank 0, and returns the module.

        ``sync_batchnorm`` also turns BatchNorm layers into SyncBatchNorm, which needs GPUs.
        """
        if self.size == 1:
            return module
        tensors = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
        self._check_same_layout(tensors)
        with torch.no_grad():
            for tensor in tensors.values():
                tensor.copy_(self.broadcast(tensor))
        return nn.SyncBatchNorm.convert_sync_batchnorm(module) if sync_batchnorm else module

    def _check_same_layout(self, tensors: dict[str, Tensor]) -> None:
        """A broadcast between tensors of different sizes aborts the process, or hangs."""
        mine = [f"{name} {tuple(t.shape)} {t.dtype}" for name, t in tensors.items()]
        pairs = itertools.zip_longest(mine, self.broadcast_object(mine), fillvalue="nothing")
        difference = next(((ours, theirs) for ours, theirs in pairs if ours != theirs), None)
        for rank, found in enumerate(self.all_gather_object(difference)):
            if found:
                raise ValueError(
                    f"the module has {found[0]} on rank {rank} where rank 0 has {found[1]}; "
                    "build the same module on every rank"
                )

    def _check_source(self, src: int) -> None:
        if not 0 <= src < self.size:
            raise ValueError(f"src must be a rank from 0 to {self.size - 1}, not {src}")

    def _copy(self, tensor: Tensor) -> Tensor:
        """A dense copy on the one device that the backend is sure to serve."""
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device).copy_(
            tensor.detach()
        )


def init_distributed(backend: str | None = None, timeout: timedelta | None = None) -> World:
    """Creates the default process group from the launcher's variables, and selects the device.

    Understands torchrun, horovodrun, Open MPI, MPICH or Intel MPI, and srun, in that order of
    precedence. ``RANK`` and ``WORLD_SIZE`` alone will do: the local rank then follows from the
    host names. Without a launcher the world has one process. A group that exists is reused, with
    its own backend and timeout.

    Args:
        backend: as for ``torch.distributed.init_process_group``. By default NCCL where there are
            GPUs, and otherwise gloo. ``"gloo"`` selects the CPU even where there are GPUs.
        timeout: how long the rendezvous and each collective may wait; by default torch's.
    """
    if timeout is not None and not isinstance(timeout, timedelta):
        raise TypeError(f"timeout must be a timedelta, as in timedelta(seconds={timeout!r})")
    if dist.is_initialized():
        return _existing_world()

    launch = read_launch(os.environ)
    backend = backend or _default_backend()
    if launch.local_rank is not None:  # so that a missing device is reported before any waiting
        device = _select_device(backend, launch.local_rank)
    options: dict[str, Any] = {"rank": launch.rank, "world_size": launch.size, "timeout": timeout}
    if launch.size == 1:
        # A real group, so that DDP and DistributedSampler work under plain python too.
        dist.init_process_group(backend, store=dist.HashStore(), **options)
    else:
        url = rendezvous_url(launch, os.environ)
        try:
            limit = timeout or dist.default_pg_timeout
            store, *_ = next(dist.rendezvous(url, launch.rank, launch.size, timeout=limit))
            store = attempt_store(store, launch.rank, launch.size, uuid.uuid4().hex)
            dist.init_process_group(backend, store=store, **options)
        except RuntimeError as error:
            raise RuntimeError(
                f"rank {launch.rank} of {launch.size} could not join the job at {url}: {error}\n"
                "Check that every rank has started, that MASTER_ADDR is the host of rank 0 and "
                "MASTER_PORT is free there, and that GLOO_SOCKET_IFNAME names an interface "
                "that reaches the other nodes."
            ) from error
    # Even a rank that knows its local rank says where it is, as others may not know theirs.
    assert dist.group.WORLD is not None
    hosts = dist.PrefixStore("zero1_optim/hosts", _torch.groups.group_store(dist.group.WORLD))
    hosts.set(str(launch.rank), socket.gethostname())
    if (local_rank := launch.local_rank) is None:
        *before, mine = hosts.multi_get(list(map(str, range(launch.rank + 1))))
        local_rank = before.count(mine)
        os.environ["LOCAL_RANK"] = str(local_rank)  # for frameworks, and for a second call
        device = _select_device(backend, local_rank)
    _claim_device(hosts, launch.rank, backend, device)
    return World(launch.rank, local_rank, launch.size, device)


def _existing_world() -> World:
    rank, size = dist.get_rank(), dist.get_world_size()
    backend = str(dist.get_backend())
    if backend == dist.Backend.UNDEFINED:
        backend = _default_backend()
    kind = _device_type(backend)
    devices = torch.get_device_module(kind)

    launched = size > 1 and launched_ranks(os.environ) == size
    if launched and (given := read_launch(os.environ).local_rank) is not None:
        local_rank = given
    elif os.environ.get("LOCAL_RANK", "").isdecimal():
        local_rank = int(os.environ["LOCAL_RANK"])
    else:  # spawned by hand: one node, or one rank for each GPU
        local_rank = rank if kind == "cpu" else rank % devices.device_count()

    if kind != "cpu" and devices.current_device() != 0:  # whoever made the group has chosen
        return World(rank, local_rank, size, torch.device(kind, devices.current_device()))
    return World(rank, local_rank, size, _select_device(backend, local_rank))


def _default_backend() -> str:
    for kind, backend in _NATIVE_BACKENDS.items():
        if torch.get_device_module(kind).is_available() and dist.is_backend_available(backend):
            return backend
    return "gloo"


def _device_type(backend: str) -> str:
    """The device that a backend such as ``nccl`` or ``cpu:gloo,cuda:gloo`` is meant for."""
    words = backend.lower().replace(":", ",").split(",")
    # torch has several of a kind, such as nccl2 and nccl-lazy.
    served = (k for k, n in _NATIVE_BACKENDS.items() for w in words if w == k or w.startswith(n))
    return next(served, "cpu")


def _select_device(backend: str, local_rank: int) -> torch.device:
    kind = _device_type(backend)
    if kind == "cpu":
        return torch.device("cpu")
    devices = torch.get_device_module(kind)
    count = devices.device_count()
    if count == 0:
        raise RuntimeError(
            f'backend "{backend}" needs a {kind} device, and this process sees none; '
            'leave the backend out, or pass "gloo" to run on the CPU'
        )
    # srun, mpirun and containers can show each rank its own GPU only, whatever its local rank.
    if local_rank >= count > 1 and _NATIVE_BACKENDS[kind] in backend.lower():
        raise RuntimeError(
            f"local rank {local_rank} needs a {kind} device of its own, but this process "
            f"sees {count}; {_SHARING_REMEDY.format(kind)}"
        )
    device = torch.device(kind, local_rank % count)
    devices.set_device(device)
    return device


def _claim_device(store: dist.Store, rank: int, backend: str, device: torch.device) -> None:
    """A process that sees one device cannot tell by itself whether that is its own."""
    kind = device.type
    if kind == "cpu" or _NATIVE_BACKENDS[kind] not in backend.lower():
        return
    devices = torch.get_device_module(kind)
    if devices.device_count() > 1:
        return
    if (name := getattr(devices.get_device_properties(device), "uuid", None)) is not None:
        host = os.environ.get("NCCL_HOSTID") or socket.gethostname()  # as NCCL tells hosts apart
        owner = int(store.compare_set(f"device/{host}/{name}", "", str(rank)))
        if owner != rank:
            raise RuntimeError(
                f"rank {rank} needs a {kind} device of its own, but sees only the one that rank "
                f"{owner} has taken; {_SHARING_REMEDY.format(kind)}"
            )


def _as_bytes(dense: Tensor) -> Tensor:
    """Backends refuse some dtypes (int16, fp8), though moving them needs no arithmetic."""
    return dense.view(-1).view(torch.uint8)
