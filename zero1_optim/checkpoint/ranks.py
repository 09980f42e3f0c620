"""The few things that ranks tell each other during a save or a load, in one process too."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import nn

from ..comm.channel import Channel
from ..comm.control import Operation
from ..comm.peer_channel import PeerChannel
from ..comm.side_channel import SideChannel
from ..engine.engine import Engine
from ..layout.parameters import Parameters
from ..optimizer import ShardedOptimizer

T = TypeVar("T")
Conclude = Callable[[Callable[[], T], Callable[[list[T]], None]], None]


def engine_of(operation: Operation, model: nn.Module, optimizer: ShardedOptimizer) -> Engine:
    if not isinstance(model, nn.Module) or not isinstance(optimizer, ShardedOptimizer):
        raise TypeError(
            f"{operation.value} takes a path, a torch.nn.Module and a ShardedOptimizer, not a "
            f"{type(model).__name__} and a {type(optimizer).__name__}; pass the optimizer "
            "from under any wrapper, and use state_dict() for a plain one"
        )
    return optimizer._engine


class Ranks:
    """For an operation that all ranks have begun. All must call the same methods in turn."""

    def __init__(self, operation: Operation, optimizer: ShardedOptimizer) -> None:
        self.optimizer, self.engine, self._awaited = optimizer, optimizer._engine, operation.value
        self.params = Parameters(self.engine.groups)  # with those that are left out
        channel = self._channel = self.engine.channel
        self.rank, self.size, self.topology = channel.rank, channel.size, channel.topology

    def unsharded(self) -> list[int]:
        """The numbers of the parameters of which each of several ranks has a whole state."""
        sharded = self.engine.params.numbers if self.engine.planner.is_sharded else {}
        keys = self.params.numbers.items() if self.size > 1 else ()
        return [number for key, number in keys if key not in sharded]

    def name(self, rank: int) -> str:
        return self._channel.name([rank])

    def each(self, action: Callable[[], T]) -> T:
        """Runs an action everywhere. If it raises on one rank, all raise."""
        return self._channel.run_on_all(action, self._awaited)

    def first(self, action: Callable[[], object]) -> None:
        """Runs an action on the first rank. If it raises, all raise."""
        self._channel.run_on_first(action, self._awaited)

    def concluding(self, background: bool) -> Conclude[T]:
        """What runs ``work`` everywhere, and then ``commit`` on the first rank with all results.

        They travel as JSON. With ``background``, another thread calls it once, whatever this one
        does meanwhile.
        """
        channel, held = self._channel, contextlib.ExitStack()
        if background and isinstance(channel, PeerChannel):
            channel = held.enter_context(contextlib.closing(SideChannel(channel.context)))
        awaited = "a background save" if background else self._awaited
        return partial(_conclude, channel, held, awaited)

    def share(self, value: Any) -> list[Any]:
        return self._channel.all_gather(value, self._awaited)

    def same(self, value: Any) -> bool:
        return self._channel.all_equal(value, self._awaited)

    def first_difference(self, mine: dict[str, str], missing: str) -> str | None:
        """Names a key whose text differs from the first rank's. ``missing`` stands for none."""
        if self.same(sorted(mine.items())):
            return None
        first, *others = self.share(mine)
        for rank, theirs in enumerate(others, start=1):
            for key in first | theirs:
                if first.get(key) != theirs.get(key):
                    return (
                        f"{key} is {theirs.get(key, missing)} on {self.name(rank)} but "
                        f"{first.get(key, missing)} on {self.name(0)}"
                    )
        return None

    def differing(self, digests: dict[str, bytes]) -> set[str]:
        """The keys whose digests are not the same everywhere. The keys and lengths must be."""
        if not digests:
            return set()
        # A bit that is set in the union of the digests and in that of their complements differs.
        mine = b"".join(digests.values())
        both = self._channel.bitwise_or(mine + bytes(b ^ 0xFF for b in mine), self._awaited)
        clashes = bytes(one & zero for one, zero in zip(both, both[len(mine) :]))
        width = len(mine) // len(digests)
        return {key for i, key in enumerate(digests) if any(clashes[i * width : (i + 1) * width])}


def _conclude(
    channel: Channel,
    held: contextlib.ExitStack,
    awaited: str,
    work: Callable[[], T],
    commit: Callable[[list[T]], None],
) -> None:
    with held:
        results = channel.all_gather(channel.run_on_all(work, awaited), awaited)
        channel.run_on_first(partial(commit, results), awaited)
