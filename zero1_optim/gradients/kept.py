"""Gradients that the loop or the optimizer's class has kept, without a ``clone()``.

Autograd accumulates in place, so under DDP such a tensor follows ``p.grad`` until that is replaced.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..layout.plan import Piece


class Alias:
    """Remembers where a plain gradient lives, without keeping it alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._storage = weakref.ref(tensor), weakref.ref(tensor.untyped_storage())
        self._geometry = tensor.storage_offset(), tensor.shape, tensor.stride()

    def is_kept(self) -> bool:
        return self._storage() is not None

    def revive(self, like: Tensor) -> Tensor | None:
        tensor, storage = self._tensor(), self._storage()
        if tensor is None and storage is not None:
            return like.new_empty(0).set_(storage, *self._geometry)
        return tensor


class KeptByClass:
    """What the class has kept of a step's gradients. The next step's are lent in that memory."""

    def __init__(self) -> None:
        self._aliases: dict[Piece, Alias] = {}
        self._grads: dict[int, weakref.ref[Any]] = {}  # the `_identity` that each follows

    def note(self, aliases: dict[Piece, Alias], params: Sequence[Tensor]) -> set[int]:
        """After a step. Returns the parameters whose gradients were kept."""
        self._aliases = {piece: alias for piece, alias in aliases.items() if alias.is_kept()}
        self.follow(kept := {piece.param for piece in self._aliases}, params)
        return kept

    def unreplaced(self, params: Sequence[Tensor]) -> set[int]:
        grads = ((param, reference()) for param, reference in self._grads.items())
        return {p for p, g in grads if g is not None and g is _identity(params[p].grad)}

    def follow(self, numbers: set[int], params: Sequence[Tensor]) -> None:
        """For a round too, which puts other objects into ``p.grad`` where DDP does not."""
        grads = ((param, _identity(params[param].grad)) for param in numbers)
        self._grads = {param: weakref.ref(grad) for param, grad in grads if grad is not None}

    def note_fetched(self, param: int, gradient: object, full: Tensor) -> None:
        if param in self._grads and self._grads[param]() is gradient:
            self._grads[param] = weakref.ref(full)

    def homes(self, params: Sequence[Tensor]) -> dict[Piece, Alias]:
        unreplaced = self.unreplaced(params)
        return {piece: alias for piece, alias in self._aliases.items() if piece.param in unreplaced}


def _identity(grad: Any) -> Any:
    """The plain tensor, or the `store.Gradient` of a stand-in that has none yet."""
    if (gradient := getattr(grad, "gradient", None)) is None:
        return grad
    return gradient if gradient.full is None else gradient.full
