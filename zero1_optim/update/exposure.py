"""What changes once the user has reached into ``optimizer.state``.

Until then nobody can hold or edit a state tensor, and a step pays nothing for the possibility.
From then on its tensors are marked between steps, and edits are counted, so that one rank's
``state_dict()`` can tell whether its peers have made the same edits as it has.
"""

import contextlib
import functools
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._registry import registry
from ..comm.channel import Channel
from ..layout.parameters import Layout
from .edits import Edits
from .partial import Partial, Watched
from .runs import State

_SETTLE_SECONDS = 2.0  # for a peer to get past its own edits
_CATCH_UP_SECONDS = 60.0  # for one that is behind, or may be


class _Count(NamedTuple):
    most: dict[str, int]  # these three as in `Edits`
    total: int
    edited: list[str]
    replaced: bool  # whether a value is another tensor now, whose edits `note_edit` does not see
    untimed: bool  # whether even `note_use` may have missed an edit


class _Value(NamedTuple):
    identity: int = 0
    version: int = 0
    device: torch.device | None = None
    moved: bool = False  # to another storage since it was marked, through ``.data``


class Exposure:
    def __init__(self, state: State) -> None:
        self.begun = False
        self.channel: Channel | None = None
        self._state, self._reading = state, False
        self._changes_begun = self._changes = 0
        self._last_read: tuple[int, int, int] | None = None  # changes, edits and progress by then
        self._read_at: dict[tuple[int, int], set[int]] = {}  # for the latest changes and edits
        self._before: dict[tuple[int, Any], _Value] | None = None  # until it is marked
        self._numbers: dict[int, int] = {}  # the parameters', by id()
        self._lives: dict[int, weakref.ref[Any]] = {}  # each marked tensor's storage, by its id()
        self._used_at = -1  # negative if nobody has asked since the last joint change
        self._edited_at = -1
        self._last_edit: list[int] = []
        self._homes: set[int] = set()  # the id() of each storage in `_lives`
        self._reads = (0, 0)  # the progress at the latest state_dict(), and how many it has seen

    def note_writes(self, written: list[Tensor]) -> None:
        """After an operation on marked tensors, which may be copies or another optimizer's."""
        if any(id(tensor.untyped_storage()) in self._homes for tensor in written):
            self.note_edit()
        else:
            self.note_use()

    def note_edit(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._last_edit = _place()
        self.note_use()
        self._edited_at = self._used_at

    def note_use(self) -> None:
        """No edit comes after the latest call of this, except as `_count` finds."""
        if self.channel is not None:
            self._used_at = self.channel.monitor.progress()
            self.channel.copier.note_queued()

    def unmark(self) -> None:
        """Before the optimizer itself works on the state."""
        self._changes_begun += 1
        self._lives, self._homes = {}, set()
        for entry in self._entries().values() if self.begun else ():
            for value in entry.values():
                if isinstance(value, Watched):
                    value.__class__ = Tensor  # type: ignore[assignment]

    def mark(self, layout: Layout) -> None:
        """After a joint change of the state."""
        if self.begun and layout.plan.world_size > 1:
            self._numbers, self._last_edit = layout.params.numbers, []
            self._used_at = self._edited_at = -1
            registry.exposures.add(self)
            dropped = functools.partial(_note_drop, weakref.ref(self))
            for key, entry in self._entries().items():
                part = layout.split_shapes.get(key)
                for value in (value for value in entry.values() if type(value) is Tensor):
                    # Not the tensor itself, as swap_tensors refuses one with a weakref.
                    if value.layout is torch.strided:
                        self._lives[id(value)] = weakref.ref(value.untyped_storage(), dropped)
                        self._homes.add(id(value.untyped_storage()))
                    value.__class__ = Partial if value.shape == part else Watched
            self._before = self._snapshot()
        self._changes = self._changes_begun

    @contextlib.contextmanager
    def serve(self, sender: int) -> Iterator[list[Any]]:
        assert self.channel is not None
        status = self.channel.monitor.status(sender)  # first: edits come before what it waits in
        edits = self._edits()
        if edits.total:  # whose kernels may still be queued
            self.channel.copier.catch_up()
        yield [status, *edits[:-1]]

    @contextlib.contextmanager
    def same_edits(self) -> Iterator[None]:
        """Raises unless the peers' state, as it is read inside, has had this rank's edits."""
        assert self.channel is not None
        place = _place()
        for each in {self, *registry.exposures}:
            each._note_read(hash(tuple(place)))
        topology, self._reading = self.channel.topology, True
        try:
            mine = self._edits()
            self._last_read = mine.changes, mine.total, mine.progress
            start, peers = time.monotonic(), (r for r in topology.sharing if r != topology.rank)
            before = {rank: self._settled(rank, mine, start) for rank in peers}
            yield
        finally:
            self._reading = False
        for rank, theirs in before.items():
            ahead = theirs.exceeds(mine) and not mine.has_passed(theirs)
            behind = mine.exceeds(theirs) and not (theirs.blocked or theirs.has_passed(mine))
            differs = ahead or behind or theirs.is_elsewhere(mine, place)
            if differs or self._ask(rank).total != theirs.total:
                raise RuntimeError(
                    f"{self.channel.monitor.name([rank])} has made other edits to optimizer.state "
                    "than this rank so far, so state_dict() would mix state from before and after "
                    "them. Edit state inside `with optimizer.full_state():`, or call "
                    "dist.barrier() between the edits and state_dict(), whichever comes first"
                )
        if unsure := [rank for rank, theirs in before.items() if theirs.may_trail(mine)]:
            warnings.warn(
                f"state_dict() waited {_CATCH_UP_SECONDS:.0f} s for "
                f"{self.channel.monitor.name(unsure)} to finish with optimizer.state, and lacks "
                "any edit that is still to be made there. Call dist.barrier() between the last "
                "use of optimizer.state and state_dict()",
                stacklevel=2,
            )
        elif unsure := [rank for rank, theirs in before.items() if theirs.may_lead(mine)]:
            warnings.warn(
                f"state_dict() includes edits that {self.channel.monitor.name(unsure)} made to "
                "optimizer.state, and cannot tell whether the loop makes them before this call or "
                "after it. Edit state inside `with optimizer.full_state():`, or call "
                "dist.barrier() between the edits and state_dict(), on both sides if need be",
                stacklevel=2,
            )

    def _note_read(self, place: int) -> None:
        if self.channel is not None:
            progress = self.channel.monitor.progress()
            self._reads = progress, self._reads_at(progress) + 1
        so_far = self._changes, self._count().total
        self._read_at = {so_far: {*self._read_at.get(so_far, ()), place}}

    def _reads_at(self, progress: int) -> int:
        latest, reads = self._reads
        return reads if latest == progress else 0

    def _settled(self, rank: int, mine: Edits, start: float) -> Edits:
        while True:
            theirs = self._ask(rank)
            late = theirs.changes < mine.changes  # so it takes a step's own writes for edits
            behind = mine.exceeds(theirs) and not theirs.has_passed(mine)
            patient = late or behind or theirs.may_trail(mine)
            limit = _CATCH_UP_SECONDS if patient else _SETTLE_SECONDS
            untouched = mine.used_at < 0 and not mine.total
            beside = (theirs.reading and not patient) or theirs.has_passed(mine)
            settled = not late and (untouched or beside or theirs.blocked)
            if settled or time.monotonic() > start + limit:
                return theirs
            time.sleep(0.01)

    def _ask(self, rank: int) -> Edits:
        assert self.channel is not None
        status, *edits = self.channel.ask(rank, "edits", "its optimizer state")
        return Edits(*edits)._replace(blocked=self.channel.monitor.is_ahead(status))

    def _edits(self) -> Edits:
        changes = self._changes
        most, total, edited, replaced, untimed = self._count()
        assert self.channel is not None
        progress = self.channel.monitor.progress()
        used_at = progress if untimed else self._used_at
        edited_at = used_at if replaced or self._edited_at < 0 else self._edited_at
        reading = any(each._reading for each in (self, *registry.exposures))
        has_read = self._last_read == (changes, total, progress)
        read_at = list(self._read_at.get((changes, total), ()))
        counts = changes, most, total, used_at, edited_at, progress, self._reads_at(progress)
        return Edits(*counts, reading, has_read, edited, read_at, self._last_edit)

    def _count(self) -> _Count:
        before, lives = self._before, self._lives
        if before is None:  # so it may hold any value
            return _Count({"": 0, "unseen": 0}, 0, [], False, False)
        now, most, total, edited = self._snapshot(), {"": 0}, 0, []
        replaced = untimed = False
        for param, name in before | now:
            old, new = before.get((param, name), _Value()), now.get((param, name), _Value())
            if new.identity == old.identity:
                assigned = new.moved > old.moved and new.device == old.device  # not offloaded
                count = new.version - old.version + assigned
                replaced |= assigned
            else:  # A write to an entry's dict is noted only if it frees the old tensor.
                count, replaced = 1 + new.version, True
                untimed |= old.identity not in lives or lives[old.identity]() is not None
            total += count
            value = f"{name} {self._numbers.get(param)}"
            for scope in ("", value):
                most[scope] = max(most.get(scope, 0), count)
            if count and len({old.device, new.device} - {None}) < 2:
                edited.append(value)
        return _Count(most, total, edited, replaced, untimed)

    def _entries(self) -> dict[int, State]:
        return {id(key): entry for key, entry in list(self._state.items()) if type(entry) is dict}

    def _snapshot(self) -> dict[tuple[int, Any], _Value]:
        with _torch.without_torch_function():
            return {
                (key, name): self._see(value)
                for key, entry in self._entries().items()
                for name, value in list(entry.items())
            }

    def _see(self, value: Any) -> _Value:
        if not isinstance(value, Tensor):
            return _Value(id(value))
        home = self._lives.get(id(value)) if value.layout is torch.strided else None
        moved = home is not None and home() is not value.untyped_storage()
        return _Value(id(value), _torch.version(value), value.device, moved)


def _place() -> list[int]:
    """The line of each call under way, outermost first, so that places sort in source order."""
    return [line or 0 for _, line in traceback.walk_stack(sys._getframe())][::-1]


def _note_drop(exposure: "weakref.ref[Exposure]", storage: Any) -> None:
    if (alive := exposure()) is not None:
        alive.note_edit()
