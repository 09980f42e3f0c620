"""Compares all of a model's weights or gradients in every step, for one read of each.

`checksum` takes several passes over a tensor. Here a large one is laid out in rows of a prime
length, and one kernel sums the columns. Small tensors, and those sums, are then handled in batches.
Only changes that cancel within a column go unnoticed, such as a swap across exactly that length.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _torch
from .batches import copy_all

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FOR_WORDS, _FOR_VALUES = range(5000, 10000), range(400, 600)  # the lengths of a row
_HUGE = 1e30  # stands for a sum that is not finite, which could not be compared
_BATCH = 16  # tensors, of at most 160 KB each


def word_grid(tensor: Tensor) -> Tensor:
    """Its bits in row-major order, as the widest integers that fit. A view, if it is contiguous."""
    flat = tensor.detach().reshape(-1)
    dtype = _INTEGERS[math.gcd(flat.nbytes, 8)]
    if flat.storage_offset() * flat.itemsize % dtype.itemsize or flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    return _grid(flat.resolve_conj().view(dtype), _FOR_WORDS)


class Fingerprints:
    """An int64 for each `word_grid` on a device. Integer sums wrap around, and so are exact.

    A fingerprint also takes in some earlier grids, so only the first that differs is to blame.
    """

    def __init__(self) -> None:
        self._blocks: list[Tensor] = []
        self._sizes: list[int] = []
        self._finished: list[Tensor] = []

    def add(self, grids: Sequence[Tensor]) -> None:
        """None may be empty. They can be written as soon as this returns."""
        for start in range(0, len(grids), _BATCH):
            batch = grids[start : start + _BATCH]
            rows = [grid.sum(0, dtype=grid.dtype) if grid.dim() > 1 else grid for grid in batch]
            self._blocks.append(torch.cat(rows))
            self._sizes += map(Tensor.numel, rows)
            if len(self._sizes) >= _BATCH:
                self._finish_batch()

    def result(self) -> Tensor:
        if self._blocks:
            self._finish_batch()
        return torch.cat(self._finished)

    def _finish_batch(self) -> None:
        """Fletcher's sum of running sums, which weighs each word by its place."""
        words, self._blocks = _torch.kernels.flatten(self._blocks).long(), []
        words.bitwise_xor_(words >> 29)  # else changes of two top bits, the signs, would cancel
        cuts = [size for whole in self._sizes for size in (whole - 1, 1)]
        self._finished.append(torch.cat(words.cumsum_(0).cumsum_(0).split_with_sizes(cuts)[1::2]))
        self._sizes = []


def folded(tensors: list[Tensor]) -> Tensor:
    """A row of fp32 sums for each. Unlike fingerprints, they can be compared within rounding."""
    widest = max(1, *(tensor.numel() * (1 + tensor.is_complex()) for tensor in tensors))
    shape = len(tensors), min(widest, 2 * _FOR_VALUES.stop)
    table = torch.zeros(shape, dtype=torch.float32, device=tensors[0].device)
    small = []
    for row, tensor in zip(table.unbind(), tensors):
        flat = tensor.detach().to_dense().resolve_conj().contiguous().view(-1)
        grid = _grid(flat.view(flat.dtype.to_real()), _FOR_VALUES)
        if grid.dim() > 1:
            torch.sum(grid, 0, dtype=table.dtype, out=row[: grid.size(1)])
        else:
            small.append((row[: grid.numel()], grid))
    copy_all(small)
    return table.nan_to_num_(_HUGE, _HUGE, _HUGE)


def _grid(flat: Tensor, lengths: range) -> Tensor:
    """A short vector stays as it is. Rows overlap a little, so that the last ends with the data."""
    if (count := flat.numel()) <= 2 * lengths.stop:
        return flat
    step = _step(count, lengths)
    return flat.as_strided((count // step, step + count % step), (step, 1))


@functools.cache
def _step(count: int, lengths: range) -> int:
    """The prime that overlaps least, though one that divides could sum a matrix's own columns.

    In an even number of rows, a change of every word's top bit would cancel.
    """
    return min(_primes(lengths), key=lambda prime: (1 - count // prime % 2, (count - 1) % prime))


@functools.cache
def _primes(numbers: range) -> list[int]:
    return [n for n in numbers if all(n % divisor for divisor in range(2, math.isqrt(n) + 1))]
