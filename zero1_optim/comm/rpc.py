"""Remote calls: one rank asks, and a thread on another answers, whatever that rank is doing.

One rank alone may read a gradient or save the state, so a read cannot be a collective. Answers go
over gloo, through host memory, and so are slower than the device's own collectives.
"""

import contextlib
import json
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from . import codec
from .host_copier import HostCopier, byte_chunks
from .link import (
    NOTICE_BYTES,
    NOTICE_TAG,
    REPLY_TAG,
    Link,
    PeerLost,
    Posted,
    Worker,
    to_tensor,
)

MAX_ITEMS = 512  # parameter numbers that are sure to fit one notice

Service = Callable[..., contextlib.AbstractContextManager[Any]]


class Refusal(Exception):
    """A peer could not answer; the message is the peer's."""


class Rpc:
    """Carries *notices*, which get no answer, and *requests*, which a service answers."""

    def __init__(self, link: Link) -> None:
        self.handlers: dict[str, Callable[..., Any]] = {"request": self._answer, "stop": self.stop}
        self.services: dict[str, Service] = {}  # each yields its answer, and may lock meanwhile
        self.copier = HostCopier()
        self.worker = Worker("rpc")
        # The peer whose answer has begun to arrive, and when its latest part did.
        self.sending: tuple[int, float] | None = None
        self._link = link
        self._open = True
        # gloo drops a send whose work object dies, and cannot say which have left without waiting.
        self._sent: dict[int, deque[Posted]] = defaultdict(deque)
        self._responder = threading.Thread(target=self._respond, name="zero1-answer", daemon=True)

    def start(self) -> None:
        self._responder.start()

    def notify(self, peers: Iterable[int], kind: str, **fields: Any) -> list[int]:
        """Sends a notice without waiting for it to leave. Returns the peers that are gone."""
        frame, gone = self._frame(kind, fields), []
        for peer in peers:
            try:
                self._sent[peer].append(self._link.post(NOTICE_TAG, [(peer, frame)]))
            except PeerLost:
                gone.append(peer)
            if len(self._sent[peer]) > 64:
                self.worker.submit(self._link.finish, self._sent[peer].popleft())
        return gone

    def request(self, peer: int, service: str, **fields: Any) -> "Future[Any]":
        frame = self._frame("request", {"service": service, **fields})
        return self.worker.submit(self._ask, peer, frame)

    def stop(self, sender: int | None = None) -> None:
        """Ends the responder after the notice that it is handling, or after the next one."""
        self._open = False

    def flush(self) -> None:
        """Lets the last notices leave. Only for a link about to close: a time-out closes it."""
        for queued in list(self._sent.values()):
            while queued:
                with contextlib.suppress(PeerLost, IndexError):
                    self._link.finish(queued.popleft(), timedelta(seconds=1))

    def join(self, seconds: float) -> None:
        if self._responder is not threading.current_thread():
            self._responder.join(seconds)

    def _frame(self, kind: str, fields: dict[str, Any]) -> Tensor:
        data = json.dumps({"kind": kind, "sender": self._link.rank, **fields}).encode() + b"\0"
        assert len(data) <= NOTICE_BYTES
        return to_tensor(data)

    def _ask(self, peer: int, frame: Tensor) -> Any:
        self._link.exchange(NOTICE_TAG, [(peer, frame)])
        reply = self._link.receive_json(REPLY_TAG, peer)
        if "refusal" in reply:
            raise Refusal(reply["refusal"])
        tensors: list[Tensor] = []
        value = codec.decode(reply["value"], tensors)
        chunks = [(peer, chunk) for tensor in tensors for chunk in byte_chunks(tensor)]
        for message in self._link.post(REPLY_TAG, receives=chunks):
            self.sending = peer, time.monotonic()
            self._link.finish([message])
        self.sending = None
        return value

    def _respond(self) -> None:
        torch.set_grad_enabled(False)
        while self._open:
            try:
                frame = self._link.receive_notice()
            except (RuntimeError, AttributeError):  # the link was closed
                return
            with contextlib.suppress(PeerLost):
                self._handle(**json.loads(frame.partition(b"\0")[0]))

    def _handle(self, kind: str, **fields: Any) -> None:
        self.handlers[kind](**fields)

    def _answer(self, sender: int, service: str, **fields: Any) -> None:
        with contextlib.ExitStack() as held:
            tensors: list[Tensor] = []
            try:
                value = held.enter_context(self.services.get(service, _closed)(sender, **fields))
                reply = {"value": codec.encode(value, tensors, "the state of parameter ")}
            except Exception as error:
                reply, tensors = {"refusal": str(error)}, []
            self._link.send_json(REPLY_TAG, sender, reply)
            for tensor in tensors:
                for chunk in self.copier.chunks(tensor):
                    self._link.exchange(REPLY_TAG, [(sender, chunk)])


@contextlib.contextmanager
def _closed(sender: int, **fields: Any) -> Iterator[None]:
    raise Refusal("its optimizer was closed")
    yield
