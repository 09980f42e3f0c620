"""``optimizer.state`` itself: ordinary dicts, kept up to date with the parts.

The view is *dormant*, and empty, while the loop neither uses nor holds any of it. A step then pays
nothing for it. Otherwise the ranks exchange after each change the metadata that is new, and
every tensor that the loop may hold follows the state, as it does in torch.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..layout.dtensors import local_value
from ..update.values import State, extras
from . import metadata
from .aliases import StateDictAliases
from .expression import Address, Gone, Window
from .shard import Shard
from .stand_in import HOST, LOCK, Cell, ShardedState, become, read_all, stand_in


class View:
    """It deals with the keys that are ``sharded``. The others are plain, and each rank's own."""

    def __init__(self, shard: Shard, sharded: Callable[[Any], bool]) -> None:
        self.state: State = defaultdict(dict)
        self.aliases = StateDictAliases()
        self.active = True
        self.used = False  # since the last step
        self._shard, self._is_sharded = shard, sharded
        self._claimed: dict[Address, Tensor] = {}  # the tensors that will follow the next change
        self._pinned: set[int] = set()  # by id(): those of them whose memory has other holders

    def get(self) -> State:
        with LOCK:
            self.used = True
            if not self.active:
                self.publish()
            self.aliases.take_up()
        return self.state

    def set(self, state: State) -> None:
        self.aliases.take_up()
        self.state, self.active, self.used = state, True, True

    def entries(self, numbers: Iterable[int]) -> dict[int, State]:
        """The sharded values of some parameters' entries."""
        tensors, sharded = self._shard.layout.params.tensors, self._is_sharded
        found = dict(zip(map(id, self.state), self.state.values()))
        entries = ((number, found.get(id(tensors[number]), {})) for number in numbers)
        return {n: {k: local_value(v) for k, v in e.items() if sharded(k)} for n, e in entries}

    # Before a change.

    def claim(self, entries: dict[int, State], detach: bool = True) -> None:
        """The tensors of these entries will follow the change. All others keep their values."""
        tensors, claimed, cells = self._shard.layout.params.tensors, {}, set()
        for number, entry in entries.items():
            for key, value in entry.items():
                for index, tensor in enumerate(_tensors_of(value)):
                    home = tensor.cell if type(tensor) is ShardedState else id(tensor)
                    if home not in cells and _can_follow(tensor):
                        cells.add(home)
                        claimed[id(tensors[number]), key, index] = tensor
        self._claimed, self._pinned = claimed, _with_other_holders(claimed.values())
        for cell in list(self._shard.dependents) if detach else ():
            if cell not in cells and any(leaf.source is self._shard for leaf in cell.leaves):
                cell.detach()

    def deactivate(self) -> None:
        """Empties the view, if the loop has no way to notice."""
        if self._is_held():
            return
        numbers = self._shard.layout.params.numbers
        for key in [k for k in self.state if id(k) in numbers or not isinstance(k, Tensor)]:
            del self.state[key]
        self.active = False

    def _is_held(self) -> bool:
        numbers = self._shard.layout.params.numbers
        ours = [key for key in self.state if id(key) in numbers]
        if _has_other_holders(vars(self), ["state"]) or _has_other_holders(self.state, ours):
            return True
        for entry in map(self.state.__getitem__, ours):
            keys = [k for k, v in entry.items() if not isinstance(v, int | float | str | None)]
            if not all(map(self._is_sharded, entry)) or _has_other_holders(entry, keys):
                return True
            if not all(_is_alone(entry[key]) for key in keys):
                return True
        return False

    # After a change.

    def keep_replaced(self, replaced: Container[tuple[int, Any]]) -> None:
        """The class has put other tensors in the place of these, which keep their old values."""
        entries, cells = dict(zip(map(id, self.state), self.state.values())), []
        for address in [address for address in self._claimed if address[:2] in replaced]:
            tensor = self._claimed.pop(address)
            entries[address[0]][address[1]] = None
            if type(tensor) is ShardedState:
                tensor.cell.set(self._shard.leaf(address, tensor.shape, tensor.dtype))
                cells.append(tensor.cell)
            del tensor
        for cell in cells:
            if cell.stand_ins:
                cell.detach()

    @torch.inference_mode(False)
    @torch.no_grad()
    def publish(self, skip: Container[int] = ()) -> bool:
        """Brings the entries up to date. Returns whether a tensor had to be fetched for that."""
        known, params = self._shard.metadata(), self._shard.layout.params
        entries = dict(zip(map(id, self.state), self.state.values()))
        for number, param in enumerate(params.tensors):
            new = known.get(number, {})
            if number in skip or not (new or id(param) in entries):
                continue
            entry = entries[id(param)] if id(param) in entries else self.state.setdefault(param, {})
            for key in [key for key in entry if key not in new and self._is_sharded(key)]:
                del entry[key]
            for key, text in new.items():
                entry[key] = self._value(number, key, text, entry.get(key))
        for key in extras(self.state).keys() - self._shard.parts.keys():
            del self.state[key]
        self.state.update(extras(self._shard.parts))
        for tensor in self._claimed.values():
            if type(tensor) is ShardedState and tensor.cell.leaves:
                tensor.cell.set(Gone())
        pinned, self._claimed, self._pinned, self.active = bool(self._pinned), {}, set(), True
        return pinned

    def make_whole(self, params: Iterable[Tensor], only_unsharded: bool = False) -> None:
        """Turns the stand-ins of some entries into plain tensors, on this rank."""
        state = self.get()
        cells = {
            tensor.cell: None
            for param in params
            for key, value in state.get(param, {}).items()
            if not (only_unsharded and self._is_sharded(key))
            for tensor in _tensors_of(local_value(value))
            if type(tensor) is ShardedState
        }
        with LOCK, torch.inference_mode(False), torch.no_grad():
            lazy = [cell for cell in cells if not isinstance(cell.value, Tensor)]
            for cell, whole in zip(lazy, read_all(lazy)):
                cell.set(whole)
            for cell in cells:
                cell.dissolve()

    def _value(self, number: int, key: Any, text: metadata.Metadata, old: Any) -> Any:
        param = self._shard.layout.params.tensors[number]
        data, details = json.loads(text)
        if metadata.is_unavailable(data):
            held = self._shard.parts.get(param, {})
            if key in held and len(self._shard.layout.owners[number]) == 1:
                return held[key]
            return metadata.build(data, NotImplemented) if old is None else old
        before, tensors = metadata.take_apart(local_value(old))
        places: Iterator[tuple[int, Any]] = enumerate(details)
        made: list[Tensor] = []

        def supply(dtype: torch.dtype, shape: list[int]) -> Tensor:
            index, detail = next(places)
            address = id(param), key, index
            made.append(self._tensor(number, address, dtype, torch.Size(shape), detail))
            return made[-1]

        new = metadata.build(data, supply)
        if before == data and list(map(id, made)) == list(map(id, tensors)):
            return old
        shape = self._shard.layout.params.shapes[number]
        if _torch.dtensors.is_dtensor(param) and isinstance(new, Tensor) and new.shape == shape:
            return new if key == "step" else _torch.dtensors.dtensor_like(param, new)
        return new

    def _tensor(
        self, number: int, address: Address, dtype: torch.dtype, shape: torch.Size, detail: Any
    ) -> Tensor:
        old = self._claimed.get(address)
        if old is not None and old.shape == shape:
            del self._claimed[address]
        else:
            old = None
        if isinstance(detail, list):
            if old is not None and metadata.is_scalar(old) and old.dtype == dtype:
                if not old.is_inference():
                    return old.fill_(detail[0])
            new = torch.tensor(detail[0], dtype=dtype, device=HOST)
            return new if old is None else _turn(old, new)
        params, leaf = self._shard.layout.params, self._shard.leaf(address, shape, dtype)
        device = HOST if detail else params.devices[number]
        if old is not None and (old.dtype, old.device) == (dtype, device):
            if id(old) in self._pinned:
                _memory_of(old).copy_(self._shard.fetch([leaf], keep=False)[0])
                return old
            if type(old) is ShardedState:
                old.cell.set(leaf)
                return old
        like = params.locals[number]
        blank = torch.empty(shape, device="meta")
        layout = Window.of(torch.empty_like(like, device="meta") if like.shape == shape else blank)
        if type(old) is not ShardedState:
            new = stand_in(Cell(leaf, layout, dtype, device))
            return new if old is None else _turn(old, new)
        cell = Cell(leaf, old.cell.layout, dtype, device)
        for tensor in list(old.cell.stand_ins.values()):
            become(tensor, stand_in(cell, Window.of(tensor)))
        return old


def _turn(old: Tensor, new: Tensor) -> Tensor:
    if type(old) is ShardedState:
        old.cell.set(Gone())
    become(old, new)
    return old


def _tensors_of(value: Any) -> list[Tensor]:
    return [value] if type(value) in (ShardedState, Tensor) else metadata.take_apart(value)[1]


def _can_follow(tensor: Tensor) -> bool:
    if type(tensor) is ShardedState:
        return tensor.is_entire
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.requires_grad


def _memory_of(tensor: Any) -> Any:
    return tensor.cell.value if type(tensor) is ShardedState else tensor


def _with_other_holders(tensors: Iterable[Tensor]) -> set[int]:
    """By id(), those whose memory the loop can also reach by another tensor, or an array."""
    by_storage: dict[int, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if isinstance(memory := _memory_of(tensor), Tensor) and not metadata.is_scalar(memory):
            by_storage[_torch.memory.storage_identity(memory)].append(tensor)
    shared = (
        each for each in by_storage.values() if _torch.memory.is_shared([*map(_memory_of, each)])
    )
    return {id(tensor) for each in shared for tensor in each}


def _is_alone(value: Any) -> bool:
    if type(value) is ShardedState:
        return len(value.cell.stand_ins) == 1
    return type(value) is Tensor and _torch.memory.storage_users(value) == 1


def _has_other_holders(mapping: dict[Any, Any], keys: list[Any]) -> bool:
    def most(mapping: dict[Any, Any], keys: list[Any]) -> int:
        return max(map(sys.getrefcount, map(mapping.__getitem__, keys)), default=0)

    return most(mapping, keys) > most({0: []}, [0])  # which depends on the interpreter
