"""Takes up the loop's edits of weights into their wider masters, in a few kernels."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .. import _torch
from ..layout.batches import Pairs, alike

MASTER = "master_param"  # the key of the master weights in a parameter's state

_BATCH_NUMEL = 1 << 21  # bounds the temporary copies


def take_up_edits(pairs: Pairs) -> None:
    """Where weights are no longer their master rounded, someone has written them, and they win.

    Each pair is a master and its weights.
    """
    for all_masters, all_weights in alike(pairs):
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


def _batches(tensors: list[Tensor]) -> Iterator[slice]:
    start = numel = 0
    for index, tensor in enumerate(tensors):
        if index > start and numel + tensor.numel() > _BATCH_NUMEL:
            yield slice(start, index)
            start, numel = index, 0
        numel += tensor.numel()
    yield slice(start, None)
