"""The options of ShardedOptimizer, checked once."""

import math
import os
import re
from dataclasses import dataclass
from datetime import timedelta
from numbers import Integral, Real
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

DEFAULT_BUCKET_CAP_MB = 25.0
_LARGEST_DEFAULT_MB = 256
_BUCKETS = 24

_CHOICES = {
    "grad_sync": ("auto", "reduce_scatter", "all_reduce", "external"),
    "partition": ("auto", "elements", "tensors"),
    "offload_state": (False, True),
    "master_dtype": (None, torch.float32, torch.float64),
    "reduce_dtype": (None, torch.float16, torch.bfloat16, torch.float32, torch.float64),
}

SPEED_UPS = ("tied_embeddings", "thread_scheduling", "malloc", "overlap")


def enabled(speed_up: str) -> bool:
    """Whether ZERO1_OPTIM_DISABLE leaves on a speed-up. None of them changes a result."""
    names = re.findall(r"[\w-]+", os.environ.get("ZERO1_OPTIM_DISABLE", "").lower())
    disabled = {name.replace("-", "_") for name in names}
    if unknown := disabled - {*SPEED_UPS}:
        raise ValueError(
            f"ZERO1_OPTIM_DISABLE names {', '.join(sorted(unknown))}; it takes any of "
            f"{', '.join(SPEED_UPS)}, with commas between"
        )
    return speed_up not in disabled


@dataclass(frozen=True)
class Options:
    process_group: Any = None  # a ProcessGroup, or None; a DeviceMesh is replaced with its group
    grad_sync: str = "auto"
    partition: str = "auto"
    bucket_cap_mb: float | None = None
    master_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    timeout: timedelta | None = None
    offload_state: bool = False
    shard_size: int | str | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                listed = ", ".join(map(repr, choices))
                raise ValueError(f"{name} must be one of {listed}, not {getattr(self, name)!r}")
        cap = DEFAULT_BUCKET_CAP_MB if self.bucket_cap_mb is None else self.bucket_cap_mb
        if isinstance(cap, bool) or not isinstance(cap, Real) or not 0 < float(cap) < math.inf:
            raise ValueError(f"bucket_cap_mb must be a positive number of MiB, not {cap!r}")
        timeout = self.timeout
        if timeout is not None and not (isinstance(timeout, timedelta) and timeout > timedelta(0)):
            raise ValueError(f"timeout must be a positive datetime.timedelta, not {timeout!r}")
        size = self.shard_size
        whole = isinstance(size, Integral) and not isinstance(size, bool) and int(size) > 0
        if not (whole or size in (None, "node")):
            raise ValueError(f'shard_size must be a number of ranks or "node", not {size!r}')
        if isinstance(mesh := self.process_group, DeviceMesh):
            if mesh.ndim != 1:
                raise ValueError(
                    f"process_group is a DeviceMesh of {mesh.ndim} dimensions; pass the "
                    'data-parallel one alone, as mesh["dp"]'
                )
            object.__setattr__(self, "process_group", mesh.get_group())
        if self.process_group is not None and not isinstance(self.process_group, dist.ProcessGroup):
            raise ValueError(
                f"process_group must be a ProcessGroup that this rank belongs to, not "
                f"{self.process_group!r}; build the optimizer on the group's members only"
            )
        if self.grad_sync == "external" and self.reduce_dtype is not None:
            raise ValueError(
                'reduce_dtype has no effect with grad_sync="external", where no gradient travels '
                "through the optimizer; leave one of the two out"
            )

    def shards_at_once(self, params: list[torch.Tensor], connect: bool) -> bool:
        """Whether a new optimizer's state is in parts from the start."""
        peers = connect and dist.is_initialized() and dist.get_world_size(self.process_group) > 1
        return peers or self.updates_copies(params)

    def updates_copies(self, params: list[torch.Tensor]) -> bool:
        """Whether some parameter has its state in another dtype or place than its own."""
        kinds = {(param.dtype, param.device) for param in params}
        return any((self.update_dtype(t), self.state_device(d)) != (t, d) for t, d in kinds)

    def bucket_bytes(self, shards: int, model_bytes: int = 0) -> int:
        """Small messages are slow, and large ones leave more of the traffic at both ends exposed.

        So by default a rank's shard of a bucket is 1 MiB or more, and a model has some 24 of them.
        """
        wanted = max(DEFAULT_BUCKET_CAP_MB, shards, model_bytes // _BUCKETS >> 20)
        return int((self.bucket_cap_mb or min(wanted, _LARGEST_DEFAULT_MB)) * 2**20)

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype in which a parameter of ``dtype`` is updated, and its state kept."""
        master = self.master_dtype
        if master is not None and dtype.is_floating_point and dtype.itemsize < master.itemsize:
            return master
        return dtype

    def state_device(self, device: torch.device) -> torch.device:
        """Where the state of a parameter on ``device`` is kept."""
        return torch.device("cpu") if self.offload_state and device.type != "meta" else device

    def travel_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return self.reduce_dtype if self.reduce_dtype and dtype.is_floating_point else dtype

    def gradient_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype of the gradient shard, which keeps what a wide ``reduce_dtype`` gained."""
        travel = self.travel_dtype(dtype)
        return travel if travel.itemsize > dtype.itemsize else dtype
