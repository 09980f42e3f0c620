"""Messages to and from the first rank, for a thread that runs beside training.

They have a tag of their own, so they never pair up with a meeting at the gate. Every wait is for
one peer directly: a death ends it, and a failure of training alone does not.
"""

import concurrent.futures
import json
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .context import CommContext
from .link import FOREVER, SIDE_TAG, Messages, PeerLost, Worker, host_bytes, to_bytes, to_tensor

T = TypeVar("T")


class SideChannel:
    """A team has one at a time. Values are JSON."""

    def __init__(self, context: CommContext, doing: str) -> None:
        self._link, self._monitor, self._doing = context.link, context.monitor, doing
        self._seconds = context.monitor.timeout_seconds
        self._worker = Worker("star")

    def send(self, peer: int, value: Any) -> None:
        body = to_tensor(json.dumps(value).encode())
        length = torch.tensor([len(body)], device="cpu")
        self._wait(peer, lambda: self._exchange(sends=[(peer, length), (peer, body)]))

    def receive(self, peer: int) -> Any:
        def take(buffer: Tensor) -> Tensor:
            self._exchange(receives=[(peer, buffer)])
            return buffer

        length = torch.empty(1, dtype=torch.int64, device="cpu")
        return json.loads(to_bytes(self._wait(peer, lambda: take(host_bytes(int(take(length)))))))

    def close(self) -> None:
        self._worker.stop(0 if self._monitor.failure else 2)

    def _exchange(self, sends: Messages = (), receives: Messages = ()) -> None:
        for peer, work in self._link.post(SIDE_TAG, sends, receives):
            try:
                work.wait(FOREVER)  # not Link.finish, or the monitor would think training waits
            except RuntimeError as error:
                raise PeerLost(peer) from error

    def _wait(self, peer: int, job: Callable[[], T]) -> T:
        me, other = self._monitor.name([self._link.rank]), self._monitor.name([peer])
        try:
            return self._worker.submit(job).result(self._seconds)
        except PeerLost as error:
            raise RuntimeError(
                f"{other} has crashed, was killed or cannot be reached: {me} lost the connection "
                f"during {self._doing}"
            ) from error
        except concurrent.futures.TimeoutError:
            self._seconds = 0  # the worker is stuck, and its message could pair up with a later one
            raise self._monitor.fail(
                f"{me} waited {self._monitor.timeout_seconds:g} s for {other} during "
                f"{self._doing}. If a rank needs longer, pass a larger timeout= to ShardedOptimizer"
            ) from None
