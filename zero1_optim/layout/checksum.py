"""Tells tensors apart where they lie, without a copy on the host or a wait for the device."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_CHUNK_WORDS = 1 << 21  # each takes 8 bytes while its chunk is summed
_ROW_WORDS = 1 << 10
_WORDS = {1: torch.uint8, 2: torch.int16}  # wider elements are int32s, whose top bit still counts
_ODD = 0x2545F4914F6CDD1D
_SAMPLES = 32


def digest(value: Any) -> int:
    """64 bits for a small value, by its ``repr``."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest(), "little")


def checksum(tensor: Tensor) -> Tensor:
    """An int64 scalar on a dense tensor's device, which follows every bit and its position.

    It is the same for any strides and on any device. It finds accidents, not forgeries.
    """
    dtype = _WORDS.get(tensor.element_size(), torch.int32)
    words_each = tensor.element_size() // dtype.itemsize
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    if not tensor.numel():
        return total
    weights = _weights(_ROW_WORDS + _CHUNK_WORDS // _ROW_WORDS, tensor.device)
    for chunk in _chunks(tensor.detach(), _CHUNK_WORDS // words_each):
        flat = chunk.resolve_conj().resolve_neg().reshape(-1).contiguous()
        # A single element counts as contiguous whatever its stride, which view() refuses.
        numbers = flat.as_strided(flat.shape, (1,)).view(dtype)
        rows = -(-len(numbers) // _ROW_WORDS)
        grid = total.new_empty(rows * _ROW_WORDS)
        grid[: len(numbers)].copy_(numbers)
        grid[len(numbers) :].zero_()
        # Integer sums wrap around, and so are the same in any order.
        sums = grid.view(rows, _ROW_WORDS).mul_(weights[:_ROW_WORDS]).sum(1)
        total.mul_(_ODD).add_(sums.mul_(weights[_ROW_WORDS : _ROW_WORDS + rows]).sum())
        del flat, numbers, grid  # before the next are made
    return total


def checksums(tensors: list[Tensor]) -> list[int]:
    """This waits for the device."""
    started = [None if tensor.is_meta else checksum(tensor) for tensor in tensors]
    return [0 if total is None else int(total) for total in started]


def sample(tensor: Tensor) -> Tensor:
    """Some dozens of elements, evenly spread. It is a view if the tensor is contiguous."""
    numel = tensor.numel()
    stride = numel // _SAMPLES | 1  # odd, or all would lie in one column
    if tensor.is_contiguous():
        return tensor.as_strided((-(-numel // stride),), (stride,))
    return tensor.take(torch.arange(0, numel, stride, device=tensor.device))


def joined_bytes(flat: list[Tensor], device: torch.device) -> Tensor:
    """The bytes of some 1-D tensors, dtype after dtype."""
    by_dtype = defaultdict(list)
    for tensor in flat:
        by_dtype[tensor.dtype].append(tensor)
    blocks = [torch.cat(tensors).view(torch.uint8) for tensors in by_dtype.values()]
    return torch.cat(blocks) if blocks else torch.empty(0, dtype=torch.uint8, device=device)


def _weights(count: int, device: torch.device) -> Tensor:
    """Odd and irregular: with evenly spaced ones, changes of +1, -2 and +1 would cancel."""
    weights = torch.arange(1, count + 1, dtype=torch.int64, device=device)
    for _ in range(2):
        weights.mul_(_ODD).bitwise_xor_(weights >> 29)
    return weights.bitwise_or_(1)


def _chunks(tensor: Tensor, most: int) -> Iterator[Tensor]:
    """Views of at most so many elements, which depend on the shape alone."""
    if tensor.numel() <= most:
        yield tensor
    elif (each := tensor.numel() // len(tensor)) <= most:
        yield from tensor.split(most // each)
    else:
        for row in tensor:
            yield from _chunks(row, most)
