"""Sorts tensors into the kinds that one kernel can take together."""

from collections import defaultdict

from torch import Tensor

from .. import _torch

Pairs = list[tuple[Tensor, Tensor]]


def copy_all(pairs: Pairs) -> None:
    """Copies the second tensor of each pair into the first."""
    for targets, sources in alike(pairs):
        _torch.kernels.foreach_copy_(targets, sources)


def alike(pairs: Pairs) -> list[tuple[list[Tensor], list[Tensor]]]:
    kinds: dict[object, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for first, second in pairs:
        firsts, seconds = kinds[first.device, first.dtype, second.dtype]
        firsts.append(first)
        seconds.append(second)
    return list(kinds.values())
