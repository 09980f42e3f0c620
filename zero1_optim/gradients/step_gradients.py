"""The gradients as a step reads them, piece by piece."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..layout.parameters import Layout
from ..layout.plan import Piece
from .kept import Alias
from .stand_in import all_unfetched, fetch, plain
from .store import GradientStore

# The arguments of `StepGradients.piece`, what the class got, and what it has left in ``p.grad``.
Loan = tuple[Piece, bool, Tensor | None, Tensor | None]


class StepGradients:
    """For each parameter: nothing, a plain tensor, or the shard and a factor still to apply."""

    def __init__(self, layout: Layout, store: GradientStore | None) -> None:
        self._layout, self._store = layout, store
        self.stepping = [False] * len(layout.params)
        self.factors: dict[int, Any] = {}  # None for a gradient that has been zeroed
        self.wholes: dict[int, Tensor] = {}
        self.parts: dict[int, Tensor] = {}  # under Join, sent by a rank that has the whole
        self.take_back: Callable[[list[Loan]], None] | None = None  # if the class may write them
        self.homes: dict[Piece, Alias] = {}  # the memory to lend them in

    def take(self, grads: list[Tensor | None]) -> "StepGradients":
        self.stepping = [grad is not None for grad in grads]
        found = all_unfetched(grads)
        pairs = enumerate(found)
        if others := [p for p, g in pairs if g and (g.store is not self._store or g.param != p)]:
            fetch(grads[param] for param in others)
            found = all_unfetched(grads)  # a stand-in that two parameters share is plain for both
        for param, (grad, gradient) in enumerate(zip(grads, found)):
            if gradient:
                self.factors[param] = None if gradient.zero else gradient.factor
            elif grad is not None:
                self.wholes[param] = grad if type(grad) is Tensor else plain(grad)
        return self

    def share_memory(self) -> bool:
        """Whether the loop has given one tensor to several parameters."""
        dense = [grad for grad in self.wholes.values() if not grad.is_sparse and grad.numel()]
        return len(set(map(Tensor.data_ptr, dense))) < len(dense)

    def for_follower(self, rank: int) -> dict[str, Any]:
        """Under Join, what a rank without inputs needs beside its shard."""
        theirs = self._layout.plan.parts(rank)
        needed = [param for param in theirs if param in self.wholes]
        sparse = {param: self.wholes[param] for param in needed if self.wholes[param].is_sparse}
        return {
            "stepping": self.stepping,
            "factors": {p: factor for p, factor in self.factors.items() if p in theirs},
            "parts": {param: self.part(theirs[param]) for param in needed if param not in sparse},
            "sparse": sparse,
        }

    def from_leader(self, told: dict[str, Any]) -> "StepGradients":
        """Takes what `for_follower` gave, whose tensors arrive dense and on the CPU."""
        devices = self._layout.params.devices

        def moved(values: dict[int, Any]) -> dict[int, Any]:
            return {p: v.to(devices[p]) if isinstance(v, Tensor) else v for p, v in values.items()}

        self.stepping, self.factors = told["stepping"], moved(told["factors"])
        self.parts, self.wholes = moved(told["parts"]), moved(told["sparse"])
        for param in self.wholes.keys() - self._layout.plan.divisible:
            self.wholes[param] = self.wholes[param].to_sparse(1)
        return self

    def piece(self, piece: Piece, whole: bool) -> tuple[Tensor, Any]:
        param = piece.param
        if param in self.wholes:
            grad = self.wholes[param]
            if not (grad.is_sparse and whole and param not in self._layout.plan.divisible):
                grad = self.wholes[param] = grad.to_dense().contiguous()
            return (grad if whole else grad.view(-1)[piece.start : piece.stop]), 1
        assert self._store is not None
        part = self.parts[param] if param in self.parts else self._store.parts[param]
        if whole:
            grad = part.view(self._layout.params.shapes[param])
        else:
            grad = piece.within(part)
        factor = self.factors.get(param, 1)
        return (torch.zeros_like(grad), 1) if factor is None else (grad, factor)

    def part(self, pieces: Sequence[Piece]) -> Tensor:
        """Some pieces of a plain gradient, end to end."""
        return torch.cat([self.piece(piece, False)[0] for piece in pieces])

    def joined(self, pieces: list[Piece]) -> tuple[Tensor, Any]:
        """The gradients of neighbouring pieces on the CPU, end to end."""
        factors = {self.factors.get(piece.param) for piece in pieces}
        if len(factors) == 1 and None not in factors and self._store is not None:
            return self._store.between(pieces[0], pieces[-1]), factors.pop()
        numels = self._layout.plan.numels
        found = [self.piece(p, p.stop - p.start == numels[p.param]) for p in pieces]
        return _torch.kernels.flatten(
            [grad if factor == 1 else grad * factor for grad, factor in found]
        ), 1
