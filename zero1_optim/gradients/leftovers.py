"""What a step's class has left in the gradients of this rank's pieces. See `scratch`."""

from collections import defaultdict

import torch
from torch import Tensor

from .. import _torch
from ..layout.batches import Pairs, copy_all
from ..layout.parameters import Layout
from ..layout.plan import Piece, part_numel
from .kept import Alias
from .stand_in import plain
from .step_gradients import Loan, StepGradients
from .store import GradientStore


class Leftovers:
    """Writes go to the store's shard, and to the rank's share of each gradient that is plain.

    A tensor that the class has assigned to ``p.grad`` stays apart, as the loop may hold the old.
    """

    def __init__(self, layout: Layout, source: StepGradients, store: GradientStore | None) -> None:
        self._layout, self._source, self._store = layout, source, store
        self.had = list(source.stepping)
        self.dropped: set[int] = set()
        self.assigned: dict[int, list[tuple[Piece, Tensor]]] = defaultdict(list)
        self.aliases: dict[Piece, Alias] = {}
        self._written: set[int] = set()  # for all that this rank can tell
        self._differences: dict[torch.device, list[tuple[int, Tensor]]] = defaultdict(list)
        self._sparse = {
            p: _torch.memory.version(g) for p, g in source.wholes.items() if g.is_sparse
        }
        source.take_back = self._take

    def _take(self, loans: list[Loan]) -> None:
        pairs: Pairs = []
        for piece, whole, lent, left in loans:
            if lent is not None and _fits(lent, piece):
                pairs += self._copies(piece, whole, lent)
            if left is None or not _fits(left, piece):
                self.dropped.add(piece.param)
                continue
            if left is not lent:
                self.assigned[piece.param].append((piece, left))
            if not left.is_sparse:
                self.aliases[piece] = Alias(left)
        copy_all(pairs)

    def _copies(self, piece: Piece, whole: bool, lent: Tensor) -> Pairs:
        param, source, pairs = piece.param, self._source, []
        if self._store and param in self._store.parts:
            pairs.append((piece.within(self._store.parts[param]), lent.to_dense().reshape(-1)))
        if param not in source.wholes and param not in source.parts:
            self._written.add(param)
        elif not (own := source.piece(piece, whole)[0]).is_sparse:
            lent = lent.reshape(own.shape)
            if lent.itemsize < own.itemsize:  # it was rounded for the class
                lent = own.where(own.to(lent.dtype) == lent, lent)
            pairs.append((own.data, lent))
            if self._store:
                self._differences[own.device].append((param, own.ne(lent).any()))
        elif _torch.memory.version(own) != self._sparse.get(param):  # it was lent as it is
            self._written.add(param)
        return pairs

    def written(self) -> set[int]:
        """This waits for the device."""
        found = set(self._written)
        for pairs in self._differences.values():
            params, flags = zip(*pairs)
            found.update(param for param, on in zip(params, torch.stack(flags).tolist()) if on)
        return found

    # This rank's part of a gradient.

    def old_part(self, param: int) -> Tensor:
        if self._store and param in self._store.parts:
            return self._store.parts[param]
        return self._source.part(self._layout.parts[param])

    def new_part(self, param: int) -> Tensor:
        part = self._layout.params.locals[param].new_zeros(part_numel(self._layout.parts[param]))
        if self.had[param]:  # the class may have assigned to only some slices
            part.copy_(self.old_part(param))
        for piece, left in self.assigned.pop(param, ()):
            piece.within(part).copy_(left.to_dense().reshape(-1))
        return part

    # The whole of it.

    def write(self, param: int, whole: Tensor) -> None:
        """Into a plain ``p.grad``."""
        grad = self._layout.params.locals[param].grad
        assert grad is not None
        if (grad := plain(grad)).is_sparse:
            grad.copy_(whole.to_sparse(grad.sparse_dim()))
        else:
            grad.data.copy_(whole)

    def assign(self, param: int, whole: Tensor) -> None:
        tensor = self._layout.params.locals[param]
        if tensor.grad is not None and tensor.grad.is_sparse:
            tensor.grad = whole.to_sparse(tensor.grad.sparse_dim())
        else:
            dtype = getattr(tensor, "grad_dtype", None)
            tensor.grad = torch.empty_like(tensor, dtype=dtype).copy_(whole)

    def finish_alone(self) -> None:
        """For a rank that owns everything."""
        params = self._layout.params
        for param, whole in self._source.wholes.items():
            if whole is not params.locals[param].grad:  # but a dense, contiguous copy
                self.write(param, whole)
        for param in list(self.assigned):
            self.assign(param, self.new_part(param).view(params.shapes[param]))
        for param in self.dropped:
            params.locals[param].grad = None


def _fits(grad: Tensor, piece: Piece) -> bool:
    """A class may have freed a gradient's memory, or given it another size."""
    size = piece.stop - piece.start
    return grad.numel() == size and (
        grad.is_sparse or not size or grad.untyped_storage().size() > 0
    )
