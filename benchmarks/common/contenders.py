"""Each way to train the model, with its best settings."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW

import zero1_optim
from benchmarks.common.floor import Floor
from benchmarks.common.model import Transformer, parameter_bytes
from benchmarks.common.training import Loop, Setup, Trainer
from zero1_optim.layout.options import SPEED_UPS


def _wrap(model: Transformer) -> DistributedDataParallel:
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def _plain(model: Transformer, setup: Setup) -> Trainer:
    return Loop(model, AdamW(model.parameters(), **setup.adamw_options))


def _ddp(model: Transformer, setup: Setup) -> Trainer:
    ddp = _wrap(model)
    return Loop(ddp, AdamW(ddp.parameters(), **setup.adamw_options), accumulating=ddp.no_sync)


def _torch_zero(model: Transformer, setup: Setup) -> Trainer:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    # overlap_with_ddp is left off: it updates during backward, which rules out clipping.
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), AdamW, parameters_as_bucket_view=True, **setup.adamw_options
    )
    ddp = _wrap(model)
    return Loop(ddp, optimizer, accumulating=ddp.no_sync)


def _fsdp2(model: Transformer, setup: Setup) -> Trainer:
    mesh = init_device_mesh(setup.device.type, (dist.get_world_size(),))
    # Resharding after forward would send more, and not lower this model's peak.
    for layer in model.layers:
        if parameter_bytes(layer) > 2**20:  # smaller layers are faster all in one unit
            fully_shard(layer, mesh=mesh, reshard_after_forward=False)
    root = fully_shard(model, mesh=mesh, reshard_after_forward=False)

    @contextmanager
    def no_sync() -> Iterator[None]:
        root.set_requires_gradient_sync(False)
        yield
        root.set_requires_gradient_sync(True)

    optimizer = AdamW(model.parameters(), **setup.adamw_options)
    return Loop(model, optimizer, accumulating=no_sync if setup.no_sync else nullcontext)


def _fairscale(model: Transformer, setup: Setup) -> Trainer:
    from fairscale.nn.data_parallel import ShardedDataParallel
    from fairscale.optim import OSS

    optimizer = OSS(model.parameters(), AdamW, **setup.adamw_options)
    # Its buckets are a large gain for small tensors, and only add traffic for the others.
    small = sum(p.numel() for p in model.parameters() if p.numel() < 2**16)
    wrapped = ShardedDataParallel(
        model,
        optimizer,
        reduce_buffer_size=small,
        broadcast_buffers=False,
        auto_refresh_trainable=False,
    )
    return Loop(
        wrapped,
        optimizer,
        accumulating=wrapped.no_sync,
        clip=optimizer.clip_grad_norm,
        # The optimizer's zero_grad would cut the gradients loose from their buckets.
        zero_grad=partial(wrapped.zero_grad, set_to_none=True),
    )


def _deepspeed(model: Transformer, setup: Setup) -> Trainer:
    from benchmarks.common.deepspeed_engine import DeepSpeedEngine

    return DeepSpeedEngine(model, setup)


def _sharded(model: Transformer, setup: Setup, **options: Any) -> Any:
    options |= {"master_dtype": setup.master_dtype, "offload_state": setup.offload_state}
    if setup.bucket_cap_mb is not None:
        options["bucket_cap_mb"] = setup.bucket_cap_mb
    return zero1_optim.ShardedOptimizer(AdamW, model.parameters(), **options, **setup.adamw_options)


def _ours(model: Transformer, setup: Setup, *, overlap: bool) -> Trainer:
    optimizer = _sharded(model, setup)
    if overlap:
        optimizer.overlap_gather(model)
    no_sync = optimizer.no_sync if setup.no_sync else nullcontext
    return Loop(model, optimizer, accumulating=no_sync)


def _ours_under_ddp(model: Transformer, setup: Setup, *, grad_sync: str) -> Trainer:
    ddp = _wrap(model)
    return Loop(ddp, _sharded(model, setup, grad_sync=grad_sync), accumulating=ddp.no_sync)


def _without(speed_up: str, model: Transformer, setup: Setup) -> Trainer:
    os.environ["ZERO1_OPTIM_DISABLE"] = speed_up  # each contender has processes of its own
    return _ours_under_ddp(model, setup, grad_sync="auto")


@dataclass(frozen=True)
class Contender:
    label: str
    kind: Literal["peer", "ours", "floor"]
    build: Callable[[Transformer, Setup], Trainer]
    package: str | None = None  # an optional dependency, from the extra "peers"
    imports: tuple[str, ...] = ()  # loaded before anything is measured


CONTENDERS = {
    "plain": Contender("plain AdamW", "peer", _plain),
    "ddp": Contender("DDP + AdamW", "peer", _ddp),
    "torch-zero": Contender(
        "torch ZeRO", "peer", _torch_zero, imports=("torch.distributed.optim",)
    ),
    "fairscale": Contender(
        "fairscale OSS", "peer", _fairscale, "fairscale", ("fairscale.nn", "fairscale.optim")
    ),
    "deepspeed": Contender(
        "DeepSpeed stage 1",
        "peer",
        _deepspeed,
        "deepspeed",
        ("benchmarks.common.deepspeed_engine",),
    ),
    "fsdp2": Contender("FSDP2", "peer", _fsdp2),
    "ours": Contender("zero1_optim", "ours", partial(_ours, overlap=False)),
    "ours-overlap": Contender("zero1_optim, overlap", "ours", partial(_ours, overlap=True)),
    "ours-ddp": Contender(
        "zero1_optim, DDP averages", "ours", partial(_ours_under_ddp, grad_sync="external")
    ),
    "ours-takeover": Contender(
        "zero1_optim, DDP taken over", "ours", partial(_ours_under_ddp, grad_sync="auto")
    ),
    **{
        f"no-{name}": Contender(f"DDP taken over, no {name}", "ours", partial(_without, name))
        for name in SPEED_UPS
    },
    "floor": Contender("floor", "floor", Floor),
}
