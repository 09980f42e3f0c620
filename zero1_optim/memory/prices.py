"""What one rank's parts cost in memory.

The optimizer's class steps a meta tensor of each kind, which gives the size of its state. What
rests between steps is then exact. *Staging* is the larger of what backward and the step hold for a
moment, which is modelled and not measured.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..layout.options import Options
from ..layout.parameters import Parameters
from ..layout.plan import Plan
from ..layout.traits import traits_of
from ..state.averages import dtype_of_average
from ..update.copy_pipeline import CHUNKS_ON_DEVICE, chunk_numel, in_chunks
from ..update.inner.inner_class import InnerClass
from . import backward
from .result import MemoryEstimate
from .trial import trial_state_bytes


class Shapes(NamedTuple):
    """What real parameters tell, and a count does not."""

    plan: Plan
    tied: int | None  # the number of the tied embedding


class Prices:
    """Prices a rank's parts, given as the number of elements that it owns of each parameter."""

    def __init__(
        self,
        params: Parameters,
        inner_class: InnerClass,
        options: Options,
        size: int,
        averages: int,
        shapes: Shapes | None,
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
        slices: list[tuple[int, int]] = []
        for param, numel in parts.items():
            # One process has no plan, and so slices only for torch's own classes.
            sliced = self._is_divided(param) if self._size > 1 else self._inner_class.elementwise
            count = min(-(-numel // limit), CHUNKS_ON_DEVICE) if sliced else 1
            slices += [(param, min(numel, limit) if sliced else numel)] * count
        chunks = [dict(chunk) for chunk in in_chunks(slices, lambda each: each[1], limit)]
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
