"""Finds out whether all ranks have come to one place, where some may never.

A collective cannot be left, and one that only some ranks enter ends the job. But a signal catches
the ranks anywhere, and one rank alone may run a forward pass. So ranks count themselves in the
process group's store, where the first verdict stands. It costs each rank a few round trips to the
store, and so is kept out of the steps.
"""

import itertools
import time
from collections.abc import Callable

import torch.distributed as dist

ALL_CAME, SOME_ABSENT = "all came", "some are absent"
_VERDICT = "verdict"


def rendezvous(
    turn: dist.Store,
    size: int,
    seconds: float,
    objection: str | None = None,
    give_up: Callable[[], bool] = bool,
) -> str:
    """ALL_CAME, SOME_ABSENT or some rank's objection: the same on all ranks that call this."""
    proposal = objection or (ALL_CAME if turn.add("count", 1) == size else SOME_ABSENT)
    start = time.monotonic()
    while proposal == SOME_ABSENT and not turn.check([_VERDICT]):
        if (waited := time.monotonic() - start) > seconds or give_up():
            break
        time.sleep(min(0.001 + waited / 10, 0.1))
    return turn.compare_set(_VERDICT, "", proposal).decode()


def counted_turn(store: dist.Store, rank: int) -> dist.Store:
    """For calls that all ranks make in the end. A late one gets the verdict that the others got."""
    return dist.PrefixStore(str(store.add(f"turns/{rank}", 1)), store)


def open_turn(store: dist.Store) -> dist.Store:
    """For calls that some ranks may miss: the first turn that has no verdict yet."""
    turns = (dist.PrefixStore(str(number), store) for number in itertools.count())
    return next(turn for turn in turns if not turn.check([_VERDICT]))


def matches_first(turn: dist.Store, fact: str) -> bool:
    """Whether this rank brings what the first to arrive has brought."""
    return turn.compare_set("fact", "", fact).decode() == fact
