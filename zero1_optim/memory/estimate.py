"""How many bytes a rank will hold, worked out with no process group and no training.

It makes the plan that the ranks would make, `prices` each rank's parts, and returns the fullest.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from ..layout.options import Options
from ..layout.parameters import Groups, Parameters, hyperparameters, listed
from ..layout.plan import make_plan
from ..layout.topology import Topology
from ..update.inner.inner_class import InnerClass, check_constructor
from ..update.inner.partition import Partitioner
from . import backward
from .count import parse_count
from .prices import Prices, Shapes
from .result import MemoryEstimate  # released pickles name it here

_PRICED_RANKS = 32  # in a larger world no bucket has one owner, and the first shards are full
_COMMUNICATOR_BYTES = 10**9  # not measured: published figures for NCCL are 0.5 to 1.6 GB a GPU


def estimate_memory(
    params_or_count: ParamsT | int | float | str,
    *,
    world_size: int,
    dtype: torch.dtype | None = None,
    base_cls: type[Optimizer] = torch.optim.AdamW,
    grad_sync: str = "auto",
    partition: str = "auto",
    bucket_cap_mb: float | None = None,
    master_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    offload_state: bool = False,
    shard_size: int | None = None,
    weight_averages: int = 0,
    tied_embedding: bool | None = None,
    **kw: Any,
) -> MemoryEstimate:
    """The memory that ``ShardedOptimizer(base_cls, params, ...)`` will take on the fullest rank.

    Left out are activations, the optimizer's temporaries, the buffers of the caller's own process
    group, and the buckets of a DistributedDataParallel that keeps averaging.
    Several ranks on accelerators get an allowance of 1 GB for each private NCCL communicator.

    Args:
        params_or_count: whatever an optimizer takes, on the meta device too, or a count such as
            ``7.5e9`` or ``"125m"``. A count says nothing of shapes: it serves elementwise
            optimizers only, and its staging lacks twice the size of the largest tensor.
            A count and meta parameters are taken to be bound for an accelerator.
        world_size: the number of ranks.
        shard_size: for ``"node"``, pass the number of ranks on a node.
        weight_averages: how many `WeightAverage` objects there will be.
        tied_embedding: whether the largest matrix is both the embedding and the output layer. By
            default it is, if it comes first in its group and no other has its size.
        dtype: that of the floating-point parameters. Default: their own, or fp32 for a count.

    The other arguments are those of ShardedOptimizer.
    """
    if isinstance(world_size, bool) or not isinstance(world_size, int) or world_size < 1:
        raise ValueError(f"world_size must be a whole number from 1 up, not {world_size!r}")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
    if type(weight_averages) is not int or weight_averages < 0:
        raise ValueError(
            f"weight_averages must be a whole number from 0 up, not {weight_averages!r}"
        )
    if not isinstance(tied_embedding, bool | None):
        raise ValueError(f"tied_embedding must be True, False or None, not {tied_embedding!r}")
    if isinstance(shard_size, str):
        raise ValueError(
            f"an estimate cannot know shard_size={shard_size!r}; pass the number of ranks on a node"
        )
    options = Options(None, grad_sync, partition, bucket_cap_mb, master_dtype, reduce_dtype)
    options = replace(options, offload_state=offload_state, shard_size=shard_size)
    shards = len(Topology.of_size(0, world_size, shard_size or world_size).sharing)
    inner_class = InnerClass(base_cls, kw)
    if isinstance(params_or_count, int | float | str):
        if tied_embedding:
            raise ValueError(
                "a count does not give the size of a tied embedding; pass the parameters of a "
                'model built under torch.device("meta")'
            )
        estimate = _from_count(
            parse_count(params_or_count), dtype, shards, inner_class, options, weight_averages
        )
        accelerated = True
    else:
        groups = _copy_groups(params_or_count, dtype)
        estimate = _from_parameters(
            groups, shards, inner_class, options, weight_averages, tied_embedding
        )
        accelerated = any(not p.is_cpu for p in listed(groups))
    if accelerated and world_size > 1:
        communicators = 1 if shards == world_size else 2 + (grad_sync == "all_reduce")
        return replace(estimate, communicator_bytes=communicators * _COMMUNICATOR_BYTES)
    return estimate


def _from_count(
    count: int,
    dtype: torch.dtype | None,
    size: int,
    inner_class: InnerClass,
    options: Options,
    averages: int,
) -> MemoryEstimate:
    if not inner_class.elementwise or options.partition == "tensors":
        raise ValueError(
            f"with whole tensors the memory of {inner_class.name} depends on their shapes, which a "
            "count does not give; pass the parameters of a model built under "
            'torch.device("meta")'
        )
    tensor = torch.zeros((), dtype=dtype or torch.float32).expand(count).requires_grad_()
    groups: Groups = [{"params": [tensor]}]
    _resolve_options(inner_class, groups)
    prices = Prices(Parameters(groups), inner_class, options, size, averages, None)
    return replace(prices.on_rank({0: -(-count // size)}), unsharded=prices.unsharded())


def _from_parameters(
    groups: Groups,
    size: int,
    inner_class: InnerClass,
    options: Options,
    averages: int,
    tied: bool | None,
) -> MemoryEstimate:
    params = Parameters(groups)
    _resolve_options(inner_class, groups)
    if obstacle := inner_class.obstacle(groups):
        raise ValueError(f"{inner_class.name} cannot be sharded: {obstacle}")
    partition = Partitioner(inner_class, options.partition).choose(groups)
    cap = options.bucket_bytes(size, params.trainable_bytes())
    plan = make_plan(params.specs(partition), size, cap)
    shapes = Shapes(plan, backward.find_tied(params, tied))
    prices = Prices(params, inner_class, options, size, averages, shapes)

    ranks = range(min(size, _PRICED_RANKS) if all(partition.by_elements) else size)
    owned: dict[int, Counter[int]] = {rank: Counter() for rank in ranks}
    for param in prices.trainable:
        for rank in [None] if len(ranks) == size else ranks:
            for piece in plan.pieces(param, rank):
                owned[piece.rank][param] += piece.stop - piece.start
    estimates = map(prices.on_rank, owned.values())
    fullest = max(estimates, key=lambda estimate: estimate.total_bytes + estimate.host_bytes)
    return replace(fullest, unsharded=prices.unsharded())


def _resolve_options(inner_class: InnerClass, groups: Groups) -> None:
    for group in groups:
        inner_class.note_group(hyperparameters(group), group)
    built = check_constructor(inner_class, groups)
    inner_class.defaults = built.defaults
    for group, resolved in zip(groups, built.param_groups):
        group.update(hyperparameters(resolved))


def _copy_groups(params: ParamsT, dtype: torch.dtype | None) -> Groups:
    """Groups that may be written to, over parameters as they would be after a cast."""
    given = params if isinstance(params, Tensor) else list(params)  # torch refuses a tensor well
    if isinstance(given, list):
        given = [dict(item) if isinstance(item, dict) else item for item in given]
    groups = Optimizer(given, {}).param_groups  # type: ignore[arg-type]
    cast: dict[Tensor, Tensor] = {}
    for p in listed(groups):
        if dtype is not None and p.is_floating_point():
            cast[p] = p.new_zeros((), dtype=dtype).expand(p.shape).requires_grad_(p.requires_grad)
    return [{**group, "params": [cast.get(p, p) for p in group["params"]]} for group in groups]
