"""A link for accelerators, where a rank opens about log2(N) connections and not N - 1.

Its neighbours are its partners in `Link.all_reduce`, and each has a gloo group of two. A notice to
any other rank is passed along the tree. Data for one, as when a rank reads all the state, opens a
direct connection first: both ends post their half of the message, so both come to make the group.

gloo's own lazy connections do not serve. A receive from any source connects every pair, and a pair
reads its address from the store, which the training thread may be waiting on
(``Context::recvFromAny`` and ``Context::getPair`` in gloo's transport/tcp/context.cc).
"""

import contextlib
import queue
import struct
import threading
import time
from collections import defaultdict, deque
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .. import _torch
from .link import (
    FOREVER,
    NOTICE_BYTES,
    NOTICE_TAG,
    Link,
    PeerLost,
    connecting,
    hang_up,
    host_bytes,
    to_bytes,
    to_tensor,
)
from .thread_scheduling import batch_priority

# The receiver, the sender, and the lengths of a key and a value. A notice has no key.
_ENVELOPE = struct.Struct("<IIII")


class SparseLink(Link):
    relays = True

    def _connect(self, store: dist.Store, timeout: timedelta) -> None:
        self._timeout, self._closed = timeout, False
        self._notices: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._passed_on: dict[int, deque[Any]] = defaultdict(deque)  # a send dies with its work
        self._pairs: dict[int, Any] = {}
        self._mailboxes: dict[int, _Mailbox] = {}
        self._readers: list[threading.Thread] = []
        self._listener = self.another_gloo(dist.HashStore(), timeout, [self.rank])
        core = 1 << (self.size.bit_length() - 1)
        bits = range(core.bit_length() - 1 if self.rank < core else 0)
        partners = [self.rank ^ core, *(self.rank ^ 1 << bit for bit in bits)]
        self.neighbours = [peer for peer in partners if peer < self.size]
        with connecting(self.rank, self.address):
            for peer in self.neighbours:  # in the same rounds on all ranks
                name = f"pair/{min(peer, self.rank)}/{max(peer, self.rank)}"
                self._pairs[peer] = self._make_pair(dist.PrefixStore(name, store), peer)
        for peer in self.neighbours:
            self._readers.append(
                threading.Thread(target=self._read, args=[peer], name="zero1-relay", daemon=True)
            )
            with batch_priority():
                self._readers[-1].start()

    def receive_notice(self) -> bytes:
        if (notice := self._notices.get()) is None:
            raise RuntimeError("the link is closed")
        return notice

    def close(self) -> None:
        self._closed = True
        self._notices.put(None)
        for pair in list(self._pairs.values()):
            hang_up(pair)
        for reader in self._readers:  # one that woke from gloo during the exit would abort it
            reader.join(1)
        self._passed_on.clear()
        self._pairs.clear()
        self._listener = None

    def _start(self, sending: bool, peer: int, tensor: Tensor, tag: int) -> Any:
        if tag == NOTICE_TAG:
            return self._send_towards(peer, self.rank, b"", to_bytes(tensor))
        return self._start_direct(sending, peer, tensor, tag)

    def _start_direct(self, sending: bool, peer: int, tensor: Tensor, tag: int) -> Any:
        if self._closed:
            raise PeerLost(peer)
        pair = self._pairs.get(peer) or self._connect_late(peer)
        start = pair.send if sending else pair.recv
        return _torch.autograd.unprofiled(start, [tensor], int(peer > self.rank), tag)

    def _make_pair(self, store: dist.Store, peer: int) -> Any:
        return _torch.groups.gloo_pair(self._listener, store, int(self.rank > peer), self._timeout)

    def _connect_late(self, peer: int) -> Any:
        mailbox = self._mailbox(peer)
        with mailbox.connecting:
            if peer not in self._pairs:
                self.awaited[threading.get_ident()] = peer
                try:
                    self._pairs[peer] = self._make_pair(mailbox, peer)
                finally:
                    del self.awaited[threading.get_ident()]
        return self._pairs[peer]

    def _mailbox(self, peer: int) -> "_Mailbox":
        return self._mailboxes.setdefault(peer, _Mailbox(self, peer))

    # Notices.

    def _next_hop(self, receiver: int) -> int:
        if receiver in self.neighbours:
            return receiver
        above = (child for child in self.children if receiver % (1 << child.bit_length()) == child)
        return next(above, self.parent or 0)

    def _send_towards(self, receiver: int, sender: int, key: bytes, value: bytes) -> Any:
        frame = to_tensor(_ENVELOPE.pack(receiver, sender, len(key), len(value)) + key + value)
        hop = self._next_hop(receiver)
        try:
            return self._start_direct(True, hop, frame, NOTICE_TAG)
        except RuntimeError as error:
            raise PeerLost(hop) from error

    def pass_on(self, receiver: int, sender: int, key: bytes, value: bytes) -> None:
        sent = self._passed_on[self._next_hop(receiver)]
        sent.append(self._send_towards(receiver, sender, key, value))
        if len(sent) > 64:
            sent.popleft().wait(FOREVER)

    def _read(self, peer: int) -> None:
        frame = host_bytes(_ENVELOPE.size + NOTICE_BYTES)
        with contextlib.suppress(RuntimeError, PeerLost):  # the connection has closed
            while True:
                self._start_direct(False, peer, frame, NOTICE_TAG).wait(FOREVER)
                data = to_bytes(frame)
                receiver, sender, key_bytes, value_bytes = _ENVELOPE.unpack_from(data)
                key = data[_ENVELOPE.size :][:key_bytes]
                value = data[_ENVELOPE.size + key_bytes :][:value_bytes]
                if receiver != self.rank:
                    try:
                        self.pass_on(receiver, sender, key, value)
                    except (PeerLost, RuntimeError):
                        self.on_lost(self._next_hop(receiver))
                elif key:
                    self._mailbox(sender).values[key.decode()] = value
                else:
                    self._notices.put(value)


class _Mailbox(dist.Store):
    """Carries two ranks' addresses to each other.

    A wait in the group's store would hold up every other thread that uses it, and could not be
    ended when the link closes.
    """

    def __init__(self, link: SparseLink, peer: int) -> None:
        super().__init__()
        self.values: dict[str, bytes] = {}
        self.connecting = threading.Lock()
        self._link, self._peer = link, peer

    def set(self, key: str, value: Any) -> None:
        self.values[key] = value
        self._link.pass_on(self._peer, self._link.rank, key.encode(), value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self.values[key]

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        start = time.monotonic()
        while not all(key in self.values for key in keys):
            if self._link._closed:
                raise PeerLost(self._peer)
            time.sleep(min(0.001 + (time.monotonic() - start) / 10, 0.1))
