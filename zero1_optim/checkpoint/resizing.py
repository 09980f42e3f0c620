"""Finds out whether a model takes buffers of other shapes, as quantization observers do.

Only its own load code knows. So it is given them, and the buffers are then put back.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .. import _torch
from .fit import shape_mismatch
from .values import is_dense
from .weights import Weights


def check_resizes(weights: Weights, saved: dict[str, Tensor]) -> None:
    """Raises unless the model loads these buffers. Either way it is left as it was."""
    # By shape, as a state dict may hold an alias in place of the buffer itself.
    shapes = {weights.values[name].shape for name in saved}
    buffers = [b for b in weights.model.buffers() if is_dense(b) and b.shape in shapes]
    with _restoring(weights.model, buffers):
        try:
            weights.apply({name: value.clone() for name, value in saved.items()})
        except Exception as error:
            name = next((n for n in saved if f"{n}:" in str(error)), next(iter(saved)))
            raise shape_mismatch(name, list(saved[name].shape), weights.shape(name)) from error


@contextlib.contextmanager
def _restoring(model: nn.Module, buffers: list[Tensor]) -> Iterator[None]:
    """A module may resize a buffer, replace it, or note its size in an attribute."""
    tables = [table for m in model.modules() for table in (vars(m), _torch.modules.own_buffers(m))]
    copies = [dict(table.items()) for table in tables]
    memories = [buffer.data for buffer in buffers]
    with torch.no_grad():
        for buffer in buffers:
            buffer.data = buffer.clone()
    try:
        yield
    finally:
        for buffer, memory in zip(buffers, memories):
            buffer.data = memory
        for table, before in zip(tables, copies):
            for key in set(table.keys()) - before.keys():
                del table[key]
            for key, value in before.items():
                table[key] = value
