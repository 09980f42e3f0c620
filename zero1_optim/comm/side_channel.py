"""A channel for a thread that runs beside training, as a background save does.

Its messages have a tag of their own, so they never pair up with the training thread's. They go to
the first rank and back, which costs that one N messages. But each wait is then for one peer: its
death ends the wait, and a failure of training alone does not.
"""

import concurrent.futures
import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from .channel import Channel
from .context import CommContext
from .link import SIDE_TAG, PeerLost, Worker

T = TypeVar("T")


class SideChannel(Channel):
    """A context has one at a time."""

    def __init__(self, context: CommContext) -> None:
        self._link, self._monitor = context.link, context.monitor
        self.rank, self.size, self.ranks = self._link.rank, self._link.size, self._monitor.ranks
        self._seconds = self.timeout_seconds = self._monitor.timeout_seconds
        self._worker = Worker("side")

    def all_gather(self, value: Any, awaited: str) -> list[Any]:
        """If the first rank cannot hear one of the others, all that are alive raise."""
        send = partial(self._link.send_json, SIDE_TAG, watched=False)
        receive = partial(self._link.receive_json, SIDE_TAG, watched=False)
        if self.rank:
            self._wait(0, awaited, partial(send, 0, value))
            values, problems = self._wait(0, awaited, partial(receive, 0))
        else:
            values, problems = [value], []
            for peer in range(1, self.size):
                try:
                    values.append(self._wait(peer, awaited, partial(receive, peer)))
                except RuntimeError as error:
                    problems.append(str(error))
            for peer in range(1, self.size):
                with contextlib.suppress(RuntimeError):  # training reports a peer that is gone
                    self._wait(peer, awaited, partial(send, peer, [values, problems[:1]]))
        if problems:
            raise RuntimeError(problems[0])
        return values

    def close(self) -> None:
        self._worker.stop(0 if self._monitor.failure else 2)

    def _wait(self, peer: int, awaited: str, job: Callable[[], T]) -> T:
        try:
            return self._worker.submit(job).result(self._seconds)
        except PeerLost as error:
            raise RuntimeError(self._monitor.explain_loss(peer, awaited)) from error
        except concurrent.futures.TimeoutError:
            self._seconds = 0  # the worker is stuck, and its message could pair up with a later one
            raise self._monitor.fail(
                f"{self.name([self.rank])} waited {self.timeout_seconds:g} s for "
                f"{self.name([peer])} during {awaited}. If a rank needs longer, pass a larger "
                "timeout= to ShardedOptimizer"
            ) from None
