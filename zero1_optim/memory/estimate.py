"""How many bytes a rank will hold, worked out with no process group and no training."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from ..layout.options import Options
from ..layout.parameters import Groups, Parameters, Partition, hyperparameters, listed
from ..layout.plan import make_plan
from ..layout.topology import Topology
from ..layout.traits import traits_of
from ..state.averages import dtype_of_average
from ..update.copy_pipeline import CHUNKS_ON_DEVICE, chunk_numel
from ..update.inner.inner_class import InnerClass, check_constructor
from ..update.inner.partition import Partitioner
from .count import parse_count
from .trial import trial_state_bytes

_PRICED_RANKS = 32  # in a larger world no bucket is dealt out, and the first shards are full
_COMMUNICATOR_BYTES = 10**9  # not measured: published figures for NCCL are 0.5 to 1.6 GB a GPU


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes on the rank that holds most. Activations are not included."""

    parameter_bytes: int
    gradient_bytes: int
    state_bytes: int  # with the master weights and the weight averages
    staging_bytes: int  # held only while gradients or weights travel
    unsharded: "MemoryEstimate | None" = None  # the same training with nothing divided
    communicator_bytes: int = 0  # an allowance for the private NCCL communicators
    host_bytes: int = 0  # offloaded state, which no other figure includes

    @property
    def total_bytes(self) -> int:
        tensors = self.parameter_bytes + self.gradient_bytes + self.state_bytes + self.staging_bytes
        return tensors + self.communicator_bytes

    def __str__(self) -> str:
        rows = {
            "parameters": "parameter_bytes",
            "gradients": "gradient_bytes",
            "optimizer state": "state_bytes",
            "staging": "staging_bytes",
            "communicator": "communicator_bytes",
            "total": "total_bytes",
        }
        notes = ["Activations are not included. 1 GB is 10^9 bytes."]
        if self.communicator_bytes:
            notes.append("The communicator is an allowance for NCCL on a GPU, not a measurement.")
        else:
            del rows["communicator"]
        if self.host_bytes:
            del rows["total"]
            rows |= {"device total": "total_bytes", "host": "host_bytes"}
        columns = {"per rank": self} | ({"unsharded": self.unsharded} if self.unsharded else {})
        lines = [f"{'':<16}" + "".join(f"{title:>13}" for title in columns)]
        for label, name in rows.items():
            cells = (show_bytes(getattr(column, name)) for column in columns.values())
            lines.append(f"{label:<16}" + "".join(f"{cell:>13}" for cell in cells))
        return "\n".join(lines + notes)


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
    if isinstance(shard_size, str):
        raise ValueError(
            f"an estimate cannot know shard_size={shard_size!r}; pass the number of ranks on a node"
        )
    options = Options(None, grad_sync, partition, bucket_cap_mb, master_dtype, reduce_dtype)
    options = replace(options, offload_state=offload_state, shard_size=shard_size)
    shards = len(Topology.of_size(0, world_size, shard_size or world_size).sharing)
    inner_class = InnerClass(base_cls, kw)
    if isinstance(params_or_count, int | float | str):
        estimate = _from_count(
            parse_count(params_or_count), dtype, shards, inner_class, options, weight_averages
        )
        accelerated = True
    else:
        groups = _copy_groups(params_or_count, dtype)
        estimate = _from_parameters(groups, shards, inner_class, options, weight_averages)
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
    model = _Model(Parameters(groups), inner_class, options, Partition((True,)), 0, averages)
    return replace(model.on_rank({0: -(-count // size)}, size), unsharded=model.unsharded())


def _from_parameters(
    groups: Groups, size: int, inner_class: InnerClass, options: Options, averages: int
) -> MemoryEstimate:
    params = Parameters(groups)
    _resolve_options(inner_class, groups)
    if obstacle := inner_class.obstacle(groups):
        raise ValueError(f"{inner_class.name} cannot be sharded: {obstacle}")
    partition = Partitioner(inner_class, options.partition).choose(groups)
    largest_bytes = max((p.nbytes for p in params.tensors if p.requires_grad), default=0)
    model = _Model(params, inner_class, options, partition, largest_bytes, averages)
    cap = options.bucket_bytes(size, params.trainable_bytes())
    plan = make_plan(params.specs(partition), size, cap)

    ranks = range(min(size, _PRICED_RANKS) if all(partition.by_elements) else size)
    owned: dict[int, Counter[int]] = {rank: Counter() for rank in ranks}
    for param in model.trainable:
        for rank in [None] if len(ranks) == size else ranks:
            for piece in plan.pieces(param, rank):
                owned[piece.rank][param] += piece.stop - piece.start
    estimates = (model.on_rank(parts, size) for parts in owned.values())
    fullest = max(estimates, key=lambda estimate: estimate.total_bytes + estimate.host_bytes)
    return replace(fullest, unsharded=model.unsharded())


def _resolve_options(inner_class: InnerClass, groups: Groups) -> None:
    for group in groups:
        inner_class.note_group(hyperparameters(group), group)
    miniature = check_constructor(inner_class, groups)
    inner_class.defaults = miniature.defaults
    for group, resolved in zip(groups, miniature.param_groups):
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


class _Model:
    """Prices a rank's parts, given as the number of elements that it owns of each parameter."""

    def __init__(
        self,
        params: Parameters,
        inner_class: InnerClass,
        options: Options,
        partition: Partition,
        largest_bytes: int,
        averages: int,
    ) -> None:
        self._params, self._inner_class, self._options = params, inner_class, options
        self._partition, self._largest_bytes, self._averages = partition, largest_bytes, averages
        self.trainable = {i: p.numel() for i, p in enumerate(params.tensors) if p.requires_grad}
        self._parameter_bytes = sum(p.nbytes for p in params.tensors)
        self._gradient_bytes = self._bytes(self.trainable, lambda dtype: dtype)
        self._travel_bytes = self._bytes(self.trainable, options.travel_dtype)
        # A count, which has no largest tensor, is taken to be bound for an accelerator.
        self._on_cpu = largest_bytes > 0 and any(d.type == "cpu" for d in params.devices)
        self._traits = traits_of(self._on_cpu)
        self._measured: dict[tuple[object, ...], int] = {}

    def unsharded(self) -> MemoryEstimate:
        state_bytes = self._state_bytes(self.trainable)
        return MemoryEstimate(self._parameter_bytes, self._gradient_bytes, state_bytes, 0)

    def on_rank(self, parts: dict[int, int], size: int) -> MemoryEstimate:
        estimate = self._without_offload(parts, size)
        if not self._options.offload_state or self._on_cpu:
            return estimate
        visiting = self._visiting_bytes(parts, size)
        return replace(
            estimate,
            state_bytes=0,
            staging_bytes=max(estimate.staging_bytes, visiting),
            host_bytes=self._pinned_bytes(parts),
        )

    def _visiting_bytes(self, parts: dict[int, int], size: int) -> int:
        """Offloaded state that is on the device in a step, with a copy of one chunk's gradients."""
        numel, state_bytes = sum(parts.values()), self._state_bytes(parts)
        chunk = chunk_numel(numel, self._bucket_bytes(size))
        chunk = max([chunk, *(n for param, n in parts.items() if not self._is_divided(param))])
        gradient_bytes = self._bytes(parts, self._options.update_dtype)
        if not self._inner_class.steps_in_chunks(self._params.groups):
            return state_bytes + gradient_bytes
        visiting = (CHUNKS_ON_DEVICE * state_bytes + gradient_bytes) * chunk // max(numel, 1)
        return min(visiting, state_bytes + gradient_bytes)

    def _pinned_bytes(self, parts: dict[int, int]) -> int:
        """torch rounds each pinned tensor up to a power of two. A count has no tensors."""
        if not self._largest_bytes:
            return self._state_bytes(parts)
        rounded = ((self._state_bytes({param: n}), n) for param, n in parts.items() if n)
        return sum(nbytes * (1 << (n - 1).bit_length()) // n for nbytes, n in rounded)

    def _is_divided(self, param: int) -> bool:
        return self._partition.by_elements[self._params.group_of[param]]

    def _without_offload(self, parts: dict[int, int], size: int) -> MemoryEstimate:
        if size == 1:
            return self.unsharded()
        options = self._options
        if options.grad_sync == "external":
            gradient_bytes, backward_bytes = self._gradient_bytes, 0
        elif options.grad_sync == "all_reduce":  # it averages copies
            gradient_bytes, backward_bytes = self._gradient_bytes, self._travel_bytes
        else:
            gradient_bytes = self._bytes(parts, options.gradient_dtype)
            backward_bytes = self._reduce_scatter_bytes(parts, size)

        step_bytes = self._step_bytes(parts, size)
        staging_bytes = max(backward_bytes, step_bytes)
        return MemoryEstimate(
            self._parameter_bytes, gradient_bytes, self._state_bytes(parts), staging_bytes
        )

    def _step_bytes(self, parts: dict[int, int], size: int) -> int:
        """Packed weights, and a widened or clipped copy of the gradients of one update call."""
        gradients = self._per_call(parts, size, self._options.update_dtype)
        return min(3 * self._bucket_bytes(size), self._gradient_bytes) + gradients

    def _per_call(
        self, parts: dict[int, int], size: int, dtype_of: Callable[[torch.dtype], torch.dtype]
    ) -> int:
        """The bytes of a rank's parts that one update call gets."""
        nbytes = self._bytes(parts, dtype_of)
        if not self._inner_class.elementwise:
            return nbytes
        wave = self._traits.update_wave_bytes(self._bucket_bytes(size), size)
        return min(nbytes, nbytes * wave // max(self._gradient_bytes, 1))

    def _reduce_scatter_bytes(self, parts: dict[int, int], size: int) -> int:
        """One wave filling, two buckets under way, and two whole gradients.

        A large gradient lives until its last bucket has left, while autograd makes the next.
        """
        full_bytes, bucket_bytes = self._gradient_bytes, self._bucket_bytes(size)
        if not self._on_cpu:  # a bucket lands as a shard, and is then added to the lasting one
            window = min(2 * bucket_bytes, full_bytes) * self._travel_bytes // max(full_bytes, 1)
            return 2 * self._largest_bytes + window + (window + self._largest_bytes) // size
        wave = max(self._traits.gradient_wave_bytes(bucket_bytes), bucket_bytes)
        waiting = 2 * self._largest_bytes + min(wave, full_bytes)
        under_way = self._traits.packed_in_flight if self._largest_bytes < bucket_bytes else 2
        sent = min(under_way * bucket_bytes, full_bytes) * self._travel_bytes // max(full_bytes, 1)
        # A bucket's one owner hears from every peer.
        received = (size - 1) * min(sent, self._bytes(parts, self._options.travel_dtype))
        if all(self._partition.by_elements):
            received = min(received, max(sent, self._traits.round_robin_bytes))
        if any(self._options.travel_dtype(d).itemsize < 4 for d in self._params.dtypes):
            received += 2 * min(sent, bucket_bytes)  # the sum is made in fp32
        return waiting + sent + received

    def _bucket_bytes(self, size: int) -> int:
        return self._traits.bucket_bytes(
            self._options.bucket_bytes(size, self._gradient_bytes), size
        )

    def _bytes(self, parts: dict[int, int], dtype_of: Callable[[torch.dtype], torch.dtype]) -> int:
        return sum(n * dtype_of(self._params.dtypes[param]).itemsize for param, n in parts.items())

    def _state_bytes(self, parts: dict[int, int]) -> int:
        total = self._averages * self._bytes(parts, dtype_of_average)
        for param, numel in parts.items():
            if self._is_divided(param):
                one, two = self._measure(param, (1,)), self._measure(param, (2,))
                total += one + (numel - 1) * (two - one)
            else:
                total += self._measure(param, self._params.shapes[param])
        return total

    def _measure(self, param: int, shape: tuple[int, ...]) -> int:
        """The state and the master of a tensor of ``shape`` in a parameter's place."""
        tensor, group = self._params.tensors[param], self._params.group_of[param]
        key = shape, tensor.dtype, group
        if key not in self._measured:
            dtype = self._options.update_dtype(tensor.dtype)
            sample = torch.empty(shape, dtype=dtype, device="meta")
            state_bytes = trial_state_bytes(
                self._inner_class, self._inner_class.given[group], sample, tensor.device
            )
            self._measured[key] = state_bytes + (sample.nbytes if dtype != tensor.dtype else 0)
        return self._measured[key]


def show_bytes(count: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= scale:
            return f"{count / scale:,.2f} {unit}"
    return f"{count} B"
