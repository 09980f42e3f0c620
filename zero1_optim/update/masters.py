"""Copies between weights and their wider masters, in a few kernels for any number of tensors."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import _torch

MASTER = "master_param"  # the key of the master weights in a parameter's state

_BATCH_NUMEL = 1 << 21  # bounds the temporary copies

Pairs = list[tuple[Tensor, Tensor]]


def copy_all(pairs: Pairs) -> None:
    """Copies the second tensor of each pair into the first."""
    for targets, sources in _alike(pairs):
        _torch.kernels.foreach_copy_(targets, sources)


def take_up_edits(pairs: Pairs) -> None:
    """Where weights are no longer their master rounded, someone has written them, and they win.

    Each pair is a master and its weights.
    """
    for all_masters, all_weights in _alike(pairs):
        for cut in _batches(all_masters):
            masters = all_masters[cut]
            master, weights = (
                _torch.kernels.flatten(masters),
                _torch.kernels.flatten(all_weights[cut]),
            )
            untouched = master.to(weights.dtype) == weights
            torch.where(untouched, master, weights.to(master.dtype), out=master)
            if master.data_ptr() != masters[0].data_ptr():  # a single tensor is not copied
                _torch.kernels.foreach_copy_(masters, _torch.kernels.unflatten(master, masters))


def _alike(pairs: Pairs) -> list[tuple[list[Tensor], list[Tensor]]]:
    kinds: dict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for first, second in pairs:
        firsts, seconds = kinds[first.device, first.dtype, second.dtype]
        firsts.append(first)
        seconds.append(second)
    return list(kinds.values())


def _batches(tensors: list[Tensor]) -> Iterator[slice]:
    start = numel = 0
    for index, tensor in enumerate(tensors):
        if index > start and numel + tensor.numel() > _BATCH_NUMEL:
            yield slice(start, index)
            start, numel = index, 0
        numel += tensor.numel()
    yield slice(start, None)
