"""Point-to-point messages over a private gloo group, and the threads that wait for them.

A gloo send or receive cannot be polled or interrupted, and one that times out closes every
connection of its group. So only `Worker` threads wait on gloo, without a limit, and the
caller's thread waits on their futures. See ``UnboundBuffer::waitRecv`` in gloo's
transport/tcp/unbound_buffer.cc.
"""

import contextlib
import json
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch
from .thread_scheduling import batch_priority

T = TypeVar("T")
Messages = Iterable[tuple[int, Tensor]]
Posted = list[tuple[int, Any]]

FOREVER = timedelta(days=3650)
CONTROL_TAG, NOTICE_TAG, REPLY_TAG, SIDE_TAG, FIRST_MEMBER_TAG = range(5)
NOTICE_BYTES = 8192
_FIRST_UNUSED_TAG = 1 << 30


class PeerLost(Exception):
    def __init__(self, peer: int) -> None:
        super().__init__(f"lost the connection to rank {peer}")
        self.peer = peer


@contextlib.contextmanager
def connecting(rank: int, address: str | None) -> Iterator[None]:
    try:
        with batch_priority():
            yield
    except RuntimeError as error:
        raise RuntimeError(
            f"rank {rank} could not connect to the other ranks over gloo. Every rank of the "
            "process group must build the ShardedOptimizer. If all do, a rank may be listening on "
            f"the wrong network interface (this one used {address or 'the default of gloo'}): set "
            "GLOO_SOCKET_IFNAME on every host to one that reaches the others"
        ) from error


class Link:
    """Every rank is connected to every other."""

    relays = False  # whether `neighbours` may leave ranks out

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta, address: str | None
    ) -> None:
        self.rank, self.size, self.address = rank, size, address
        self.neighbours = self.peers = [(rank + shift) % size for shift in range(1, size)]
        # A binomial tree, along edges that `all_reduce` uses too.
        self.parent = rank ^ (1 << rank.bit_length() >> 1) if rank else None
        below = (rank | 1 << bit for bit in range(rank.bit_length(), size.bit_length()))
        self.children = [child for child in below if child < size]
        self.awaited: dict[int, int] = {}  # the peer that each thread is blocked on
        self.on_lost: Callable[[int], object] = id  # told when a notice cannot be passed on
        self.gloo: Any = None
        self._connect(store, timeout)

    def _connect(self, store: dist.Store, timeout: timedelta) -> None:
        self.gloo = self.another_gloo(store, timeout)

    def another_gloo(
        self, store: dist.Store, timeout: timedelta, members: Sequence[int] | None = None
    ) -> Any:
        """A group that the user's traffic never meets, at the same address. The caller owns it."""
        members = range(self.size) if members is None else members
        rank, size = members.index(self.rank), len(members)
        with connecting(self.rank, self.address):
            if self.address is not None:
                return _torch.groups.gloo_at(self.address, store, rank, size, timeout)
            return dist.ProcessGroupGloo(store, rank, size, timeout)

    def post(self, tag: int, sends: Messages = (), receives: Messages = ()) -> Posted:
        """Starts messages. Those between two ranks with one tag pair up in order."""
        posted = []
        # Sends go first. gloo's socket thread spins if data comes in while this thread is writing.
        for sending, messages in ((True, sends), (False, receives)):
            for peer, tensor in messages:
                if tensor.numel():
                    try:
                        posted.append((peer, self._start(sending, peer, tensor, tag)))
                    except RuntimeError as error:
                        raise PeerLost(peer) from error
        return posted

    def _start(self, sending: bool, peer: int, tensor: Tensor, tag: int) -> Any:
        if (gloo := self.gloo) is None:
            raise PeerLost(peer)
        return _torch.autograd.unprofiled(gloo.send if sending else gloo.recv, [tensor], peer, tag)

    def finish(self, posted: Posted, limit: timedelta = FOREVER, watched: bool = True) -> None:
        """The monitor takes a wait that is ``watched`` for one of training's."""
        awaited, thread = self.awaited if watched else {}, threading.get_ident()
        try:
            for peer, work in posted:
                awaited[thread] = peer
                work.wait(limit)
        except RuntimeError as error:
            raise PeerLost(peer) from error
        finally:
            awaited.pop(thread, None)
        posted.clear()  # the work objects keep their tensors alive

    def exchange(self, tag: int, sends: Messages = (), receives: Messages = ()) -> None:
        self.finish(self.post(tag, sends, receives))

    def send_json(self, tag: int, peer: int, value: Any, watched: bool = True) -> None:
        """A receiver must know the size beforehand, so that goes first."""
        body = to_tensor(json.dumps(value).encode())
        length = torch.tensor([len(body)], device="cpu")
        self.finish(self.post(tag, [(peer, length), (peer, body)]), watched=watched)

    def receive_json(self, tag: int, peer: int, watched: bool = True) -> Any:
        def receive(buffer: Tensor) -> Tensor:
            self.finish(self.post(tag, receives=[(peer, buffer)]), watched=watched)
            return buffer

        length = receive(torch.empty(1, dtype=torch.int64, device="cpu"))
        return json.loads(to_bytes(receive(host_bytes(int(length)))))

    def receive_notice(self) -> bytes:
        """The next from any peer, with undefined bytes after it. Raises once the link is closed."""
        frame = host_bytes(NOTICE_BYTES)
        _torch.autograd.unprofiled(self.gloo.recv_anysource, [frame], NOTICE_TAG).wait(FOREVER)
        return to_bytes(frame)

    def all_reduce(
        self, tag: int, tensor: Tensor, op: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """All-reduces a small tensor in about log2(size) rounds, to the same bits on every rank."""
        return self._all_reduce(tag, tensor, torch.empty_like(tensor), op)

    def bitwise_or(self, tag: int, data: bytes, inbox: Tensor) -> bytes:
        """Of bytes whose lengths may differ. ``inbox`` takes 8 more than any."""

        def unpack(message: Tensor) -> bytes:
            array = message.numpy()
            return array[8 : 8 + int.from_bytes(array[:8], "little")].tobytes()

        def pack(data: bytes) -> Tensor:
            return to_tensor(len(data).to_bytes(8, "little") + data)

        def merge(*messages: Tensor) -> Tensor:
            one, other = map(unpack, messages)
            bits = int.from_bytes(one, "little") | int.from_bytes(other, "little")
            return pack(bits.to_bytes(max(len(one), len(other)), "little"))

        return unpack(self._all_reduce(tag, pack(data), inbox, merge))

    def _all_reduce(
        self, tag: int, mine: Tensor, other: Tensor, op: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        core = 1 << (self.size.bit_length() - 1)  # the ranks beyond it go through a partner
        if self.rank >= core:
            self.exchange(tag, [(self.rank - core, mine)], [(self.rank - core, other)])
            return other
        guests = range(self.rank + core, self.size, core)
        for guest in guests:
            self.exchange(tag, receives=[(guest, other)])
            mine = op(mine, other)
        for bit in range(core.bit_length() - 1):
            partner = self.rank ^ (1 << bit)
            self.exchange(tag, [(partner, mine)], [(partner, other)])
            mine = op(mine, other)
        self.exchange(tag, [(guest, mine) for guest in guests])
        return mine

    def close(self) -> None:
        """Closes every connection, which ends the waits on them here and on the peers."""
        gloo, self.gloo = self.gloo, None
        if gloo is not None:
            hang_up(gloo)


def hang_up(gloo: Any) -> None:
    # Each interface has connections of its own, and consecutive tags take them in turn.
    for turn in range(_torch.groups.gloo_interface_count(gloo)):
        with contextlib.suppress(RuntimeError):  # gloo's only way to hang up is a time-out
            work = gloo.recv_anysource([host_bytes(1)], _FIRST_UNUSED_TAG + turn)
            work.wait(timedelta(milliseconds=1))


def host_bytes(count: int, pinned: bool = False) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=pinned)


def to_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def to_bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()


class Worker:
    """A thread that runs jobs in order. Unlike an executor's, it never holds up the exit."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()  # safe to fill from a finalizer
        self._thread = threading.Thread(target=self._run, name=f"zero1-{name}", daemon=True)
        with batch_priority():
            self._thread.start()

    def submit(self, function: Callable[..., T], *args: Any) -> "Future[T]":
        future: Future[T] = Future()
        self._jobs.put([future, function, args])
        return future

    def stop(self, seconds: float = 2) -> None:
        self._jobs.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join(seconds)

    def _run(self) -> None:
        torch.set_grad_enabled(False)
        jobs: Iterator[list[Any]] = iter(self._jobs.get, None)
        for job in jobs:
            future = job.pop(0)
            try:
                result = job[0](*job[1])
                job.clear()  # whoever waits may count on the job's buffers being free
                future.set_result(result)
            except Exception as error:
                future.set_exception(error)
            future = result = None
