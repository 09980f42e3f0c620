"""How many bytes a rank will hold, worked out with no process group and no training.

It makes the plan that the ranks would make, and lets the optimizer's class step a meta tensor of
each kind to learn the size of its state. What rests between steps is then exact. *Staging* is the
larger of what backward and the step hold for a moment, which is modelled and not measured.
"""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from ..layout.options import Options
from ..layout.parameters import Groups, Parameters, hyperparameters, listed
from ..layout.plan import Plan, make_plan
from ..layout.topology import Topology
from ..layout.traits import traits_of
from ..state.averages import dtype_of_average
from ..update.copy_pipeline import CHUNKS_ON_DEVICE, chunk_numel, in_chunks
from ..update.inner.inner_class import InnerClass, check_constructor
from ..update.inner.partition import Partitioner
from . import backward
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
    prices = _Prices(Parameters(groups), inner_class, options, size, averages, None)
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
    shapes = _Shapes(plan, backward.find_tied(params, tied))
    prices = _Prices(params, inner_class, options, size, averages, shapes)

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
    sketch = check_constructor(inner_class, groups)
    inner_class.defaults = sketch.defaults
    for group, resolved in zip(groups, sketch.param_groups):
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


class _Shapes(NamedTuple):
    """What real parameters tell, and a count does not."""

    plan: Plan
    tied: int | None  # the number of the tied embedding


class _Prices:
    """Prices a rank's parts, given as the number of elements that it owns of each parameter."""

    def __init__(
        self,
        params: Parameters,
        inner_class: InnerClass,
        options: Options,
        size: int,
        averages: int,
        shapes: _Shapes | None,
    ) -> None:
        self._params, self._inner_class, self._options = params, inner_class, options
        self._size, self._averages, self._shapes = size, averages, shapes
        self.trainable = {i: p.numel() for i, p in enumerate(params.tensors) if p.requires_grad}
        self._parameter_bytes = sum(p.nbytes for p in params.tensors)
        self._gradient_bytes = self._bytes(self.trainable, lambda dtype: dtype)
        self._travel_bytes = self._bytes(self.trainable, options.travel_dtype)
        self._autograd_bytes = backward.peak_beside_whole(params, shapes.tied) if shapes else 0
        # A count is taken to be bound for an accelerator.
        self._on_cpu = shapes is not None and any(d.type == "cpu" for d in params.devices)
        self._offloaded = options.offload_state and not self._on_cpu
        self._traits = traits_of(self._on_cpu)
        cap = options.bucket_bytes(size, self._gradient_bytes if size > 1 else 0)
        self._bucket_bytes = self._traits.bucket_bytes(cap, size)
        self._measured: dict[tuple[object, ...], int] = {}

    def unsharded(self) -> MemoryEstimate:
        state_bytes = self._state_bytes(self.trainable)
        return MemoryEstimate(
            self._parameter_bytes, self._gradient_bytes, state_bytes, self._autograd_bytes
        )

    def on_rank(self, parts: dict[int, int]) -> MemoryEstimate:
        options = self._options
        if self._size == 1 or options.grad_sync == "external":
            gradient_bytes, backward_bytes = self._gradient_bytes, self._autograd_bytes
        elif options.grad_sync == "all_reduce":  # it averages copies
            gradient_bytes = self._gradient_bytes
            backward_bytes = max(self._travel_bytes, self._autograd_bytes)
        else:
            gradient_bytes = self._bytes(parts, options.gradient_dtype)
            backward_bytes = self._on_cpu_bytes(parts) if self._on_cpu else self._in_flight_bytes
        return MemoryEstimate(
            self._parameter_bytes,
            gradient_bytes,
            0 if self._offloaded else self._state_bytes(parts),
            max(backward_bytes, self._step_bytes(parts)),
            host_bytes=self._pinned_bytes(parts) if self._offloaded else 0,
        )

    # Backward.

    @functools.cached_property
    def _in_flight_bytes(self) -> int:
        """On an accelerator, where it is the same for all ranks."""
        if self._shapes is not None:
            plan, tied = self._shapes
            return backward.peak_in_flight(
                self._params, plan, self._options, self._bucket_bytes, tied
            )
        window = self._travelling(2)  # each bucket lands as a shard, beside the lasting one
        return window + window // self._size

    def _on_cpu_bytes(self, parts: dict[int, int]) -> int:
        """One wave filling, two buckets under way, and two whole gradients.

        A large gradient lives until its last bucket has left, while autograd makes the next.
        """
        bucket_bytes, travel_dtype = self._bucket_bytes, self._options.travel_dtype
        largest_bytes = backward.peak_beside_whole(self._params, None)
        wave = max(self._traits.gradient_wave_bytes(bucket_bytes), bucket_bytes)
        waiting = 2 * largest_bytes + min(wave, self._gradient_bytes)
        sent = self._travelling(
            self._traits.packed_in_flight if largest_bytes < bucket_bytes else 2
        )
        # A bucket's one owner hears from every peer.
        received = (self._size - 1) * min(sent, self._bytes(parts, travel_dtype))
        if all(map(self._is_divided, self.trainable)):
            received = min(received, max(sent, self._traits.round_robin_bytes))
        if any(travel_dtype(dtype).itemsize < 4 for dtype in self._params.dtypes):
            received += 2 * min(sent, bucket_bytes)  # the sum is made in fp32
        return waiting + sent + received

    def _travelling(self, buckets: int) -> int:
        """The bytes of so many buckets, in the dtype in which they travel."""
        nbytes = min(buckets * self._bucket_bytes, self._gradient_bytes)
        return nbytes * self._travel_bytes // max(self._gradient_bytes, 1)

    # The step.

    def _step_bytes(self, parts: dict[int, int]) -> int:
        """Packed weights, and what one call of the class's step needs."""
        packed = min(3 * self._bucket_bytes, self._gradient_bytes) * (self._size > 1)
        if self._offloaded:
            return packed + self._visiting_bytes(parts)
        if self._size == 1 and not self._options.updates_copies(self._params.tensors):
            return 0  # the plain optimizer runs as it is
        nbytes = self._bytes(parts, self._options.update_dtype)
        if self._inner_class.elementwise:  # a call gets one wave
            wave = self._traits.update_wave_bytes(self._bucket_bytes, self._size)
            nbytes = min(nbytes, nbytes * wave // max(self._gradient_bytes, 1))
        uncut = self._shapes is not None and self._size == 1 and not self._on_cpu
        wholes = [item for item in parts.items() if uncut or not self._is_divided(item[0])]
        return packed + max([nbytes, *(self._updating_bytes(*item) for item in wholes)])

    def _updating_bytes(self, param: int, numel: int) -> int:
        """A widened or clipped gradient. A master also needs a mask, and its weights widened."""
        dtype = self._params.dtypes[param]
        wide = self._options.update_dtype(dtype)
        return numel * (wide.itemsize if wide == dtype else 2 * wide.itemsize + 1)

    def _visiting_bytes(self, parts: dict[int, int]) -> int:
        """The chunks of offloaded state that are on the device, and the gradients of one."""
        if not self._inner_class.steps_in_chunks(self._params.groups):
            return self._state_bytes(parts) + self._bytes(parts, self._options.update_dtype)
        limit = chunk_numel(sum(parts.values()), self._bucket_bytes)
        slots: list[tuple[int, int]] = []
        for param, numel in parts.items():
            # One process has no plan, and so slices only for torch's own classes.
            sliced = self._is_divided(param) if self._size > 1 else self._inner_class.elementwise
            count = min(-(-numel // limit), CHUNKS_ON_DEVICE) if sliced else 1
            slots += [(param, min(numel, limit) if sliced else numel)] * count
        chunks = [dict(chunk) for chunk in in_chunks(slots, lambda slot: slot[1], limit)]
        states = list(map(self._state_bytes, chunks))
        windows = (
            sum(states[max(at + 2 - CHUNKS_ON_DEVICE, 0) : at + 2])  # the next is arriving
            + sum(self._updating_bytes(*item) for item in chunk.items())
            for at, chunk in enumerate(chunks)
        )
        return max(windows, default=0)

    # What rests.

    def _pinned_bytes(self, parts: dict[int, int]) -> int:
        """A count has no tensors. Real ones take a power of two each.

        See CachingHostAllocatorImpl::allocate, in torch's ATen/core/CachingHostAllocator.h.
        """
        if self._shapes is None:
            return self._state_bytes(parts)
        rounded = ((self._state_bytes({param: n}), n) for param, n in parts.items() if n)
        return sum(nbytes * (1 << (n - 1).bit_length()) // n for nbytes, n in rounded)

    def _is_divided(self, param: int) -> bool:
        return self._shapes is None or param in self._shapes.plan.divisible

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
