"""Serves tensors that all ranks change together, though not at the same moment.

A collective is no proof that a peer has got as far, as NCCL's do not stop the host. So a reader
names the version that it is at, and the owner answers once it has got there.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from .channel import Channel
from .rpc import Refusal


class Lease:
    """Held by all that may yet read the tensors."""


class VersionedService:
    def __init__(self, name: str, what: str, read: Callable[..., Any]) -> None:
        self.name, self._what, self._read = name, what, read
        self.lease: Lease | None = Lease()
        self._version = 0  # counts the changes
        self._condition = threading.Condition()
        self._torn = False

    def when_unused(self, action: Callable[[], None]) -> None:
        """Gives out no more leases, and runs the action when the last has gone."""
        lease, self.lease = self.lease, None
        weakref.finalize(lease, action).atexit = False

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        with self._condition:
            self._torn = True
            try:
                yield
                self._torn = False
            finally:
                self._version += 1
                self._condition.notify_all()

    def ask(self, channel: Channel, owner: int, **question: Any) -> Any:
        rank, seconds = channel.topology.sharing[owner], channel.timeout_seconds
        fields = {"version": self._version, "seconds": seconds, **question}
        return channel.ask(rank, self.name, self._what, **fields)

    def own(self, **question: Any) -> Any:
        with self.serve(0, self._version, 0, **question) as answer:
            return answer

    @contextlib.contextmanager
    def serve(self, sender: int, version: int, seconds: float, **question: Any) -> Iterator[Any]:
        with self._condition:
            # The asking rank may have left a change that this one is about to finish.
            self._condition.wait_for(lambda: self._version >= version, seconds)
            if self._torn or self._version != version:
                raise Refusal(
                    "it is at another step, or failed in the middle of one. Read gradients and "
                    "call state_dict() from the thread that trains"
                )
            yield self._read(**question)
