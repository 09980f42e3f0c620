"""The few things that ranks tell each other during a save or a load, in one process too."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import nn

from ..comm.control import Operation
from ..comm.monitor import name_ranks
from ..comm.side_channel import SideChannel
from ..layout.parameters import Parameters
from ..layout.topology import Topology
from ..optimizer import ShardedOptimizer

T = TypeVar("T")


class Ranks:
    """Making one is a meeting of all ranks, so all must then call the same methods in turn."""

    def __init__(self, operation: Operation, model: nn.Module, optimizer: ShardedOptimizer) -> None:
        if not isinstance(model, nn.Module) or not isinstance(optimizer, ShardedOptimizer):
            raise TypeError(
                f"{operation.value} takes a path, a torch.nn.Module and a ShardedOptimizer, not a "
                f"{type(model).__name__} and a {type(optimizer).__name__}; pass the optimizer "
                "from under any wrapper, and use state_dict() for a plain one"
            )
        self.optimizer, self.engine, self._operation = optimizer, optimizer._engine, operation
        self.engine.handshake(operation)
        self.params = Parameters(self.engine.groups)  # with those that are left out
        self._channel = self.engine.channel
        channel = self._channel
        self.rank, self.size = (channel.rank, channel.size) if channel else (0, 1)
        self.topology = channel.topology if channel else Topology.flat(0, 1)

    def unsharded(self) -> list[int]:
        """The numbers of the parameters of which each of several ranks has a whole state."""
        sharded = self.engine.params.numbers if self.engine.sharers else {}
        keys = self.params.numbers.items() if self.size > 1 else ()
        return [number for key, number in keys if key not in sharded]

    def name(self, rank: int) -> str:
        return self._channel.name([rank]) if self._channel else name_ranks([rank])

    def each(self, action: Callable[[], T]) -> T:
        """Runs an action everywhere. If it raises on one rank, all raise."""
        return self.engine.run_on_all(self._operation, action)

    def first(self, action: Callable[[], object]) -> None:
        """Runs an action on the first rank. If it raises, all raise."""
        self.each(action if self.rank == 0 else lambda: None)

    def conclude(self, work: Callable[[], T], commit: Callable[[list[T]], None]) -> None:
        """Runs ``work`` everywhere, and then ``commit`` on the first rank with all the results.

        They travel as JSON. If either function raises on one rank, all raise.
        """
        results = self.share(self.each(work))
        self.first(lambda: commit(results))

    def conclude_apart(self) -> Callable[[Callable[[], T], Callable[[list[T]], None]], None]:
        """`conclude` for another thread to call once, whatever this one does meanwhile."""
        if self._channel is None:
            return lambda work, commit: commit([work()])
        star = SideChannel(self._channel.context, "a background save")
        return partial(_conclude_apart, star, self.rank, list(map(self.name, range(self.size))))

    def share(self, value: Any) -> list[Any]:
        return self._channel.all_gather(value, self._operation.value) if self._channel else [value]

    def same(self, value: Any) -> bool:
        return self._channel is None or self._channel.all_equal(value, self._operation.value)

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
        if self._channel is None or not digests:
            return set()
        # A bit that is set in the union of the digests and in that of their complements differs.
        mine = b"".join(digests.values())
        both = self._channel.bitwise_or(mine + bytes(b ^ 0xFF for b in mine), self._operation.value)
        clashes = bytes(one & zero for one, zero in zip(both, both[len(mine) :]))
        width = len(mine) // len(digests)
        return {key for i, key in enumerate(digests) if any(clashes[i * width : (i + 1) * width])}


def _conclude_apart(
    star: SideChannel,
    rank: int,
    names: list[str],
    work: Callable[[], T],
    commit: Callable[[list[T]], None],
) -> None:
    """Each rank reports to the first, which answers all that are alive with one verdict."""
    own_errors: list[Exception] = []

    def attempt(action: Callable[[], Any]) -> dict[str, Any]:
        try:
            return {"result": action()}
        except Exception as error:
            own_errors.append(error)
            return {"problem": f"{names[rank]}: {type(error).__name__}: {error}"}

    with contextlib.closing(star):
        report = attempt(work)
        if rank:
            star.send(0, report)
            verdict = star.receive(0)
        else:
            heard = [attempt(partial(star.receive, peer)) for peer in range(1, len(names))]
            reports = [report, *(message.get("result", message) for message in heard)]
            failed = [report for report in reports if "problem" in report]
            verdict = (
                failed[0] if failed else attempt(lambda: commit([r["result"] for r in reports]))
            )
            for peer in range(1, len(names)):
                with contextlib.suppress(RuntimeError):  # training reports a peer that is gone
                    star.send(peer, verdict)
    if own_errors:
        raise own_errors[0]
    if "problem" in verdict:
        raise RuntimeError(f"save_checkpoint() failed on {verdict['problem']}")
