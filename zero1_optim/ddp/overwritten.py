"""A rank's own values of the weights that an optimizer without a wrapper has overwritten.

Such an optimizer starts all ranks from the first one's weights. If a wrapper then appears and
leaves some of them out, those were meant to differ, and come back. Until then, or until the first
step, the tensors that differed take host memory.
"""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from ..layout.checksum import sample
from .discovery import replicas


class OverwrittenWeights:
    def __init__(self, ranks: Sequence[int]) -> None:
        self._ranks = ranks
        self._params: set[int] = set()  # all of the optimizer's, by id()
        self._kept: list[tuple[Tensor, Tensor, Tensor]] = []
        _all.add(self)

    def keep(self, params: list[Tensor], own: list[Tensor], among: Sequence[int]) -> None:
        """``params`` have just been given the first rank's values in place of their ``own``."""
        self._params.update(among)
        self._kept += [
            (p, old, sample(p.detach()).to("cpu", copy=True)) for p, old in zip(params, own)
        ]

    def forget(self) -> None:
        self._kept.clear()

    def restore_if_left_out(self) -> None:
        if self._kept and (shared := replicas(self._params, self._ranks)) is not None:
            for param, own, given in self._kept:
                if id(param) not in shared and param.shape == own.shape:
                    now = sample(param.detach()).cpu()
                    if torch.equal(now, given.to(now.dtype)):  # else the loop has loaded others
                        param.data.copy_(own)
            self.forget()


_all = weakref.WeakSet[OverwrittenWeights]()


def note_wrapper() -> None:
    for weights in list(_all):
        weights.restore_if_left_out()
