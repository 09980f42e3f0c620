"""The tensors and entries that ``state_dict()`` has handed out since the last joint operation.

Until the next they are aliases of the view's, as in torch. Those that are still alive then get
values of their own, in host memory. So a rank that drops the dict fetches nothing.
"""

import operator
import weakref
from collections import defaultdict
from typing import Any

from torch import Tensor

from .. import _torch
from ..layout.dtensors import local_value
from ..update.values import State, map_value
from .expression import Constant, Window
from .metadata import Unavailable, is_scalar, take_apart
from .stand_in import HOST, Cell, ShardedState, alias, become, read_all, stand_in


class StateDictAliases:
    def __init__(self) -> None:
        self._tensors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._scalars: dict[int, Tensor] = {}  # the view's own, which are plain
        self._entries: list[tuple[State, State, State]] = []  # the view's, the copy, and it before

    def __bool__(self) -> bool:
        return bool(self._entries or self._scalars or self._tensors)

    def lend(self, state_dict: Any, state: State) -> Any:
        """A state dict that was made from the view's ``state``, with aliases in it."""
        self._entries.clear()
        entries = set(map(id, state.values()))

        def lent(value: Any) -> Any:
            if type(value) is not dict:
                return self._lend(value, live=False)
            if id(value) not in entries:
                return {key: lent(item) for key, item in value.items()}
            copy = {key: self._lend(item, live=True) for key, item in value.items()}
            self._entries.append((value, copy, dict(copy)))
            return copy

        if type(state_dict) is not dict:
            return state_dict
        return {k: v if k == "param_groups" else lent(v) for k, v in state_dict.items()}

    def take_up(self) -> None:
        """Passes on to the view what was assigned or deleted in the latest state dict's entries."""
        for entry, copy, before in self._entries:
            if len(copy) == len(before) and all(
                map(operator.is_, map(copy.get, before), before.values())
            ):
                continue
            for key in before.keys() - copy.keys():
                entry.pop(key, None)
            for key, value in list(copy.items()):
                if key not in before or before[key] is not value:
                    entry[key], copy[key] = value, self._lend(value, live=True)
            before.clear()
            before.update(copy)

    def forget_entries(self) -> None:
        self.take_up()
        self._entries.clear()

    def end(self) -> None:
        """Before the state changes."""
        self.forget_entries()
        while self._scalars:
            _, scalar = self._scalars.popitem()
            if _torch.memory.storage_users(scalar) > 1:  # the dict keeps the memory
                become(scalar, scalar.clone())
        by_cell: dict[Cell, list[ShardedState]] = defaultdict(list)
        for tensor in list(self._tensors.values()) if self._tensors else ():
            by_cell[tensor.cell].append(tensor)
        for cell, whole in zip(by_cell, read_all(list(by_cell), HOST)):
            kept = Cell(Constant(whole), cell.layout, cell.dtype, cell.device)
            for tensor in by_cell[cell]:
                become(tensor, stand_in(kept, Window.of(tensor)))
            if cell.device == HOST:
                kept.set(whole)
                kept.dissolve()

    def _lend(self, value: Any, live: bool) -> Any:
        """Plain tensors are copied later only if they are ``live``: the view's own."""
        if type(value) is Unavailable:
            value.refuse()

        def lend(tensor: Tensor) -> Tensor:
            if type(tensor) is ShardedState:
                return alias(tensor, self._tensors)
            if not live or type(tensor) is not Tensor or tensor.is_sparse:
                return tensor
            if is_scalar(tensor):
                self._scalars[id(tensor)] = tensor
                return tensor.detach()
            return alias(tensor, self._tensors)

        if _torch.dtensors.is_dtensor(value):
            return _torch.dtensors.dtensor_like(value, lend(local_value(value)))
        if live or any(type(tensor) is ShardedState for tensor in take_apart(value)[1]):
            return map_value(value, lend)
        return value
