"""What a rank's view has that its parts lack, and the parts that follow from it.

Making `Edits` fetches whatever this rank cannot compute from its own parts, and changes nothing.
The new parts are made after the handshake, a parameter at a time, so that the state is never in
memory twice. See Note [Parts and views].
"""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..layout.checksum import checksum, digest
from ..update.values import State, map_value
from . import metadata
from .expression import Call, Expression, Leaf, evaluate
from .metadata import Metadata, Unavailable
from .reshard import wrapped
from .shard import Ranges, Shard
from .stand_in import HOST, ShardedState

Place = Callable[[int, Tensor], tuple[torch.device, torch.dtype]]  # for a parameter's state tensor


class Edits:
    """``entries`` are whole, by parameter. What matches the ``known`` metadata is no edit."""

    def __init__(
        self,
        shard: Shard,
        entries: Mapping[int, State],
        known: Mapping[int, metadata.EntryMetadata],
        place: Place,
    ) -> None:
        self._shard, self._place = shard, place
        self._fetched: dict[tuple[int, int], Tensor] = {}
        self.entries: dict[int, State] = {}
        self._changed: dict[int, list[Any]] = {}  # the keys that are new, edited or gone
        for number, entry in entries.items():
            old = known.get(number, {})
            changed = [k for k, v in entry.items() if not self._is_kept(number, k, v, old.get(k))]
            if changed or len(entry) != len(old):
                self.entries[number] = entry
                self._changed[number] = changed + [key for key in old if key not in entry]
                for key in changed if number in shard.layout.parts else ():
                    self._fetch(number, entry[key])

    def signatures(self) -> dict[str, int]:
        """For each edited parameter, a number that is equal on ranks that made the same edits."""
        return {
            str(number): digest(
                sorted(
                    repr((key, _signature(self.entries[number].get(key, Ellipsis))))
                    for key in changed
                )
            )
            for number, changed in self._changed.items()
        }

    def part(self, number: int, copy: bool = True) -> State:
        """This rank's part of an entry. Without ``copy``, it may share memory with anything."""
        held = self._shard.parts.get(self._shard.layout.params.tensors[number], {})
        if number not in self.entries:
            return held
        divided, part = len(self._shard.layout.owners[number]) > 1, {}
        for key, value in self.entries[number].items():
            if key not in self._changed[number]:
                part[key] = held[key]
            else:
                cut = self._is_cut(number, value)
                value = map_value(value, partial(self._tensor, number, cut, copy))
                part[key] = wrapped(value) if divided and not cut else value
        return part

    def _is_cut(self, number: int, value: Any) -> bool:
        """If not, each owner keeps all of it."""
        return isinstance(value, Tensor) and value.shape == self._shard.layout.params.shapes[number]

    def _is_kept(self, number: int, key: Any, value: Any, text: Metadata | None) -> bool:
        if text is None:
            return False
        param = id(self._shard.layout.params.tensors[number])
        if type(value) is ShardedState:
            return self._is_leaf(value, (param, key, 0)) and text.startswith('[["tensor"')
        if type(value) is Unavailable:
            return True
        data, tensors = metadata.take_apart(value)
        old, details = json.loads(text)
        if metadata.is_unavailable(old) and metadata.is_unavailable(data):
            entry = self._shard.parts.get(self._shard.layout.params.tensors[number], {})
            return entry.get(key, value) is value
        return json.dumps(data) == json.dumps(old) and all(
            repr([tensor.item()]) == repr(detail)
            if metadata.is_scalar(tensor)
            else self._is_leaf(tensor, (param, key, index))
            for index, (tensor, detail) in enumerate(zip(tensors, details))
        )

    def _is_leaf(self, tensor: Tensor, address: Any) -> bool:
        if type(tensor) is not ShardedState or not isinstance(leaf := tensor.cell.value, Leaf):
            return False
        return leaf.source is self._shard and leaf.address == address and tensor.is_entire

    def _fetch(self, number: int, value: Any) -> None:
        """Makes now what depends on parts that may have changed by the time of `part`."""
        param = id(self._shard.layout.params.tensors[number])
        cut = self._is_cut(number, value)

        def fetch(tensor: Tensor) -> Tensor:
            if type(tensor) is ShardedState and (leaves := tensor.cell.leaves):
                mine = all(f.source is self._shard and f.address[0] == param for f in leaves)
                if not (mine and _is_local(tensor, self._ranges(number, cut, tensor))):
                    self._fetched[number, id(tensor)] = self._tensor(number, cut, True, tensor)
            return tensor

        map_value(value, fetch)

    def _ranges(self, number: int, cut: bool, tensor: Tensor) -> Ranges:
        return self._shard.ranges(number, tensor.shape) if cut else [(0, tensor.numel())]

    def _tensor(self, number: int, cut: bool, copy: bool, tensor: Tensor) -> Tensor:
        if (fetched := self._fetched.get((number, id(tensor)))) is not None:
            return fetched
        device, dtype = self._place(number, tensor)
        ranges = self._ranges(number, cut, tensor)
        if type(tensor) is not ShardedState:
            part = _cut(tensor.detach().to_dense(), ranges)
        elif _is_local(tensor, ranges):
            assert isinstance(expression := tensor.cell.value, Expression)
            part = _evaluate_part(expression, tensor.shape, ranges, device)
            copy &= isinstance(expression, Leaf)
        else:
            part = _cut(
                tensor.read(None if isinstance(tensor.cell.value, Tensor) else HOST), ranges
            )
        return part.to(device, dtype, copy=copy, memory_format=torch.contiguous_format).contiguous()


def _is_lazy(tensor: ShardedState) -> bool:
    return isinstance(tensor.cell.value, Leaf | Call) and tensor.is_entire


def _is_local(tensor: ShardedState, ranges: Ranges) -> bool:
    parts = (leaf.source.own(leaf, ranges) for leaf in tensor.cell.leaves)
    return _is_lazy(tensor) and all(part is not None for part in parts)


def _cut(whole: Tensor, ranges: Ranges) -> Tensor:
    if ranges == [(0, whole.numel())]:
        return whole
    flat = whole.reshape(-1)
    return torch.cat([flat[start:stop] for start, stop in ranges])


def _evaluate_part(
    expression: Expression, shape: torch.Size, ranges: Ranges, device: torch.device
) -> Tensor:
    def own(leaf: Leaf) -> Tensor:
        part = leaf.source.own(leaf, ranges)
        assert part is not None
        return part

    def spread(leaf: Leaf) -> Tensor:
        """The part at its place in a whole tensor, for an edit that goes by position."""
        flat = torch.zeros(shape.numel(), dtype=leaf.dtype, device=device)
        for (start, stop), block in zip(ranges, own(leaf).split(sizes)):
            flat[start:stop].copy_(block)
        return flat.view(shape)

    sizes = [stop - start for start, stop in ranges]
    if ranges == [(0, shape.numel())]:
        return evaluate(expression, own, device)
    if expression.uniform:
        return evaluate(expression, own, device, torch.Size([sum(sizes)]))
    return _cut(evaluate(expression, spread, device), ranges)


def _signature(value: Any) -> Any:
    if value is Ellipsis:
        return "gone"
    data, tensors = metadata.take_apart(value)
    shown = [
        tensor.cell.value.signature()  # type: ignore[union-attr]
        if type(tensor) is ShardedState and _is_lazy(tensor)
        else _checksum(tensor)
        for tensor in tensors
    ]
    return None if metadata.is_unavailable(data) else (data, shown)


def fingerprint(entry: State) -> int:
    """Of a whole entry's values, however they came about. It fetches them."""
    values = {repr(key): metadata.take_apart(value) for key, value in entry.items()}
    return digest(
        sorted(
            (key, "" if metadata.is_unavailable(data) else repr((data, [*map(_checksum, tensors)])))
            for key, (data, tensors) in values.items()
        )
    )


def _checksum(tensor: Tensor) -> int:
    return int(checksum(tensor.read() if type(tensor) is ShardedState else tensor))
