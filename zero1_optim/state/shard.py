"""This rank's parts of the state, and reading any rank's. See Note [Parts and views].

One rank alone may read the state, so a read is a remote call to the owners, which answer from a
thread. It needs to know what there is first: that *metadata* is fetched on demand, or exchanged
after each change while some rank's loop uses the state. The data travels through host memory.
"""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..comm import codec
from ..comm.channel import ALONE, Channel
from ..comm.versioned import VersionedService
from ..layout.options import Options
from ..layout.parameters import Layout
from ..layout.plan import Piece
from ..update.values import State
from . import metadata
from .expression import Address, Leaf
from .metadata import EntryMetadata
from .reshard import unwrapped

_AWAITED = "its optimizer state"
_DOING = "a change of the optimizer's state"
_KEPT = 2  # fetched tensors, so that a few reads in a row cost one fetch

Ranges = list[tuple[int, int]]


class Shard:
    def __init__(self, layout: Layout, options: Options, name: str = "state") -> None:
        self.layout, self.options = layout, options
        self.parts: State = defaultdict(dict)  # by parameter, beside the class's other items
        self.channel = ALONE
        self.service = VersionedService(name, _AWAITED, self._answer)
        self.dependents: weakref.WeakSet[Any] = weakref.WeakSet()
        self._metadata: dict[int, EntryMetadata] | None = None  # of all parameters, if known
        self._shared: dict[int, EntryMetadata] = {}  # as all ranks last told each other
        self._kept: dict[Address, Tensor] = {}
        self._parked: dict[tuple[Tensor, Any], torch.device] = {}
        self._replaced: dict[tuple[int, Any], Any] = {}  # old values, until all ranks have theirs
        self._reads_replaced = False

    def serve(self, channel: Channel) -> None:
        self.channel = channel
        channel.serve(self.service.name, self.service.serve)

    def when_unused(self, action: Callable[[], None]) -> None:
        """Its optimizer has gone, but the loop may have kept the state, to hand it to the next."""
        self._kept.clear()
        self.service.when_unused(action)

    # Changing. All ranks call these together.

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Peers can read the parts only before and after it."""
        with self.service.changing():
            self._kept.clear()
            self._metadata = None
            yield

    def bring_home(self) -> None:
        while self._parked:
            (param, key), device = self._parked.popitem()
            if isinstance(value := self.parts.get(param, {}).get(key), Tensor):
                self.parts[param][key] = value.to(device)

    def move_to(self, layout: Layout) -> None:
        self.layout, self._shared = layout, {}

    def hold_values(self) -> None:
        """Before a class that may replace a tensor, of which the loop may have kept the old."""
        tensors = self.layout.params.tensors
        self._replaced = {
            (number, key): value
            for number in self.layout.parts
            for key, value in self.parts.get(tensors[number], {}).items()
            if type(value) is Tensor
        }

    def exchange_metadata(self, keep: Callable[[set[tuple[int, Any]]], None] | None = None) -> None:
        """Tells all ranks what has changed, and ``keep`` which held values are replaced."""
        tensors, mine = self.layout.params.tensors, self._describe()
        self._replaced = {
            (number, key): old
            for (number, key), old in self._replaced.items()
            if self.parts.get(tensors[number], {}).get(key) is not old
        }
        news: list[Any] = [
            [[n, _pairs(entry)] for n, entry in mine.items() if entry != self._shared.get(n, {})],
            [[n, codec.encode(key, [])] for n, key in self._replaced if n in mine],
        ]
        original = self.channel.topology.is_original
        everyone = self.channel.all_gather(news if original else [[], []], _DOING)
        self._shared.update((n, _entry(pairs)) for changed, _ in everyone for n, pairs in changed)
        self._metadata = self._shared
        replaced = {
            (id(tensors[n]), codec.rebuild(key, [])) for _, old in everyone for n, key in old
        }
        if replaced and keep is not None:
            self._reads_replaced = True
            try:
                keep(replaced)
            finally:
                self._reads_replaced = False
            self.wait_for_readers()
        self._replaced = {}

    def wait_for_readers(self) -> None:
        """Returns once no rank is still reading the parts as they are."""
        self.channel.barrier(_DOING)

    # Reading. Any rank may call these alone.

    def metadata(self) -> dict[int, EntryMetadata]:
        if self._metadata is None:
            found = (
                self._ask(owner, metadata=True) for owner in range(self.layout.plan.world_size)
            )
            self._metadata = {number: _entry(pairs) for each in found for number, pairs in each}
        return self._metadata

    def leaf(
        self, address: Address, shape: torch.Size, dtype: torch.dtype, beside: "Shard | None" = None
    ) -> Leaf:
        """Of these parts, or of those ``beside`` them, which are served for as long."""
        return Leaf(beside or self, address, shape, dtype, self.service.lease)

    def name(self, leaf: Leaf) -> Any:
        param, key, index = leaf.address
        return self.channel.number, self.layout.params.numbers[param], key, index

    def ranges(self, number: int, shape: torch.Size) -> Ranges:
        """This rank's share of a tensor of some shape, in one parameter's state."""
        pieces = self.layout.parts.get(number, [])
        if pieces and not self._is_divided(number, shape):
            return [(0, shape.numel())]
        return [(piece.start, piece.stop) for piece in pieces]

    def own(self, leaf: Leaf, ranges: Ranges) -> Tensor | None:
        """This rank's part of a tensor, if it has just those ranges."""
        number = self.layout.params.numbers[leaf.address[0]]
        if self.ranges(number, leaf.shape) != ranges:
            return None
        return self._tensor(number, *leaf.address[1:]).to_dense()

    def fetch(self, leaves: list[Leaf], keep: bool) -> list[Tensor]:
        """Whole tensors on the host. They are the caller's own, unless we ``keep`` them."""
        if keep and len(leaves) == 1 and self.service.lease is not None:
            address = leaves[0].address
            if address not in self._kept:
                while len(self._kept) >= _KEPT:
                    del self._kept[next(iter(self._kept))]
                (self._kept[address],) = self._fetch(leaves)
            return [self._kept[address]]
        return self._fetch(leaves)

    def entries(self, owner: int, numbers: list[int]) -> Mapping[int, State]:
        """An owner's parts of some parameters' state."""
        return self._ask(owner, params=numbers)

    def park(self, leaf: Leaf) -> None:
        """Moves this rank's part of a tensor to the host, until the next step."""
        params = self.layout.params
        param, key = params.tensors[params.numbers[leaf.address[0]]], leaf.address[1]
        value = self.parts.get(param, {}).get(key)
        if type(value) is Tensor and not value.is_cpu:
            self._parked[param, key], self.parts[param][key] = value.device, value.cpu()

    def _fetch(self, leaves: list[Leaf]) -> list[Tensor]:
        layout = self.layout
        wanted: dict[int, list[Any]] = defaultdict(list)
        divisions: list[dict[int, list[Piece]]] = []
        for leaf in leaves:
            param, key, index = leaf.address
            number = layout.params.numbers[param]
            by_owner: dict[int, list[Piece]] = defaultdict(list)
            for piece in layout.plan.pieces(number):
                by_owner[piece.rank].append(piece)
            if not self._is_divided(number, leaf.shape):  # each owner has all of it
                mine = layout.rank in by_owner
                by_owner = {layout.rank if mine else next(iter(by_owner)): []}
            divisions.append(by_owner)
            for owner in by_owner:
                wanted[owner].append([number, codec.encode(key, []), index])
        old = self._reads_replaced
        found = {o: iter(self._ask(o, tensors=each, old=old)) for o, each in wanted.items()}
        wholes = []
        for leaf, by_owner in zip(leaves, divisions):
            whole = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu")
            for owner, pieces in by_owner.items():
                part = next(found[owner]).to_dense()
                for piece in pieces:
                    block = piece.within(part)
                    whole.view(-1)[piece.start : piece.stop].copy_(block)
                if not pieces:
                    whole.copy_(part)
            wholes.append(whole)
        return wholes

    def _is_divided(self, number: int, shape: torch.Size) -> bool:
        by_element = bool(shape) and shape == self.layout.params.shapes[number]
        return by_element and len(self.layout.owners[number]) > 1

    def _ask(self, owner: int, **question: Any) -> Any:
        if owner == self.layout.rank:
            return self.service.own(**question)
        return self.service.ask(self.channel, owner, **question)

    def _answer(
        self,
        params: Iterable[int] = (),
        tensors: Iterable[Any] = (),
        old: bool = False,
        metadata: bool = False,
    ) -> Any:
        if metadata:
            return [[number, _pairs(entry)] for number, entry in self._describe().items()]
        if tensors:
            return [self._tensor(n, codec.rebuild(key, []), at, old) for n, key, at in tensors]
        return {n: dict(self.parts.get(self.layout.params.tensors[n], {})) for n in params}

    def _tensor(self, number: int, key: Any, index: int, old: bool = False) -> Tensor:
        param = self.layout.params.tensors[number]
        value = unwrapped(self._replaced[number, key] if old else self.parts[param][key])
        return value if type(value) is Tensor else metadata.take_apart(value)[1][index]

    def _describe(self) -> dict[int, EntryMetadata]:
        """The metadata of the parameters whose first owner is this rank."""
        layout, params, found = self.layout, self.layout.params, {}
        for number in (n for n in layout.parts if layout.owners[n][0] == layout.rank):
            param = params.tensors[number]
            whole = params.shapes[number] if len(layout.owners[number]) > 1 else None
            device = params.devices[number]
            away = self.options.state_device(device) != device
            found[number] = {
                key: metadata.of_part(
                    value,
                    whole,
                    away or (param, key) in self._parked,
                    f"{key!r} in the state of {params.label(number)}",
                )
                for key, value in dict(self.parts.get(param, {})).items()
            }
        return found


def _pairs(entry: EntryMetadata) -> list[Any]:
    return [[codec.encode(key, []), text] for key, text in entry.items()]


def _entry(pairs: list[Any]) -> EntryMetadata:
    return {codec.rebuild(key, []): text for key, text in pairs}
