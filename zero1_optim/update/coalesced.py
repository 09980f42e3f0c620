"""Small CPU tensors that lie side by side in a bucket, updated as one.

torch's CPU optimizers loop in Python, which costs a small tensor more than its arithmetic does.
An elementwise update gives the same for neighbours joined together, if they share their group and
their scalars. Their entries in the parts are then views of the run's tensors.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..layout.plan import Piece
from .values import State

# An update makes several passes over its tensors, which a CPU does faster within its cache.
CPU_SLICE_NUMEL = 1 << 18


class Coalesced:
    def __init__(
        self, pieces: list[Piece], params: list[Tensor], shapes: list[torch.Size], offset: int
    ) -> None:
        self.pieces, self.offset = pieces, offset  # in the bucket
        self.numel = sum(shape.numel() for shape in shapes)
        self._params, self._shapes = params, shapes
        self._elements: dict[Any, Tensor] = {}
        self._scalars: dict[Any, Tensor] = {}  # one value for each parameter
        self._views: list[State] = [{} for _ in params]

    def adopt(self, state: State) -> bool:
        """Joins the parameters' state. Returns False if it is too unlike to be updated as one."""
        entries = [state.get(param, {}) for param in self._params]
        if all(map(_same_objects, entries, self._views)):
            return all(bool((values == values[0]).all()) for values in self._scalars.values())
        self.forget()
        joined = self._join(entries)
        if joined:
            self._publish(state)
        return joined

    def forget(self) -> None:
        self._elements, self._scalars, self._views = {}, {}, [{} for _ in self._params]

    def lend(self) -> list[tuple[slice, State]]:
        """Ranges that fit the cache, each with its state."""
        cuts = [slice(i, i + CPU_SLICE_NUMEL) for i in range(0, self.numel, CPU_SLICE_NUMEL)]
        return [
            (
                cut,
                {key: values[0].clone() for key, values in self._scalars.items()}
                | {key: flat[cut] for key, flat in self._elements.items()},
            )
            for cut in cuts
        ]

    def collect(self, results: list[State], state: State) -> None:
        """Takes the scalars back, and any state that the update has made."""
        new = results[0].keys() - self._scalars.keys() - self._elements.keys()
        for key, value in results[0].items():
            if value is None:
                new.discard(key)
            elif value.dim() == 0:
                self._scalars.setdefault(key, value.new_empty(len(self._params))).fill_(value)
            elif key in new:
                self._elements[key] = torch.cat([result[key] for result in results])
        if new:
            self._publish(state)

    def _join(self, entries: list[State]) -> bool:
        if any(entry.keys() != entries[0].keys() for entry in entries):
            return False
        elements, scalars = {}, {}
        for key in entries[0]:
            values = [entry[key] for entry in entries]
            if any(type(v) is not Tensor or v.dtype != values[0].dtype for v in values):
                return False
            if all(value.dim() == 0 for value in values):
                scalars[key] = torch.stack(values)
                if not (scalars[key] == values[0]).all():
                    return False
            elif [value.shape for value in values] == self._shapes:
                elements[key] = values
            else:
                return False
        self._elements = {key: _torch.kernels.flatten(values) for key, values in elements.items()}
        self._scalars = scalars
        return True

    def _publish(self, state: State) -> None:
        for key, values in self._scalars.items():
            for views, value in zip(self._views, values.unbind()):
                views[key] = value
        for key, flat in self._elements.items():
            blocks = flat.split([shape.numel() for shape in self._shapes])
            for views, block, shape in zip(self._views, blocks, self._shapes):
                views[key] = block.view(shape)
        for param, views in zip(self._params, self._views):
            state[param].update(views)


def _same_objects(entry: State, views: State) -> bool:
    return len(entry) == len(views) and all(
        map(operator.is_, map(entry.get, views), views.values())
    )
