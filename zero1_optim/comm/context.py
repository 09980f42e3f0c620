"""What the optimizers of one process group share, and for how long: connections and communicators.

In the user's own groups our messages could pair up with theirs, so these are private. Each
optimizer is a *member*. A rank that drops one goes on serving its state and its gradients, because
a peer may still read them. Drops are counted up a tree, and rank 0 releases each `Holding` after
the last, so nothing depends on when a rank's garbage collector runs. The last release ends the
context.
"""

import enum
import functools
import logging
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from datetime import timedelta
from typing import Protocol

import torch.distributed as dist

from .. import _torch
from .address import choose_address
from .attempts import group_store
from .control import ControlPlane, Handshake, flags_of
from .link import Link
from .monitor import Monitor
from .rendezvous import ALL_CAME, open_turn, rendezvous
from .rpc import Rpc
from .sparse_link import SparseLink
from .transport.communicators import Communicators
from .transport.interface import nothing
from .watchdog import Watchdog

_ASK_SECONDS = 0.5
_OUTERMOST = ("<module>", "_run_module_as_main")  # of a script, and of python -m

_log = logging.getLogger("zero1_optim")
_contexts: "weakref.WeakKeyDictionary[dist.ProcessGroup, CommContext]" = weakref.WeakKeyDictionary()
_lock = threading.RLock()


class Holding(enum.IntEnum):
    """What a member keeps for its peers, in the order in which a rank drops it."""

    STATE = enum.auto()
    MEMBERSHIP = enum.auto()
    GRADIENTS = enum.auto()  # which stay in ``p.grad`` when their optimizer has gone


class Member(Protocol):
    """One optimizer, as its context sees it."""

    @property
    def closed(self) -> bool: ...

    def repair(self, numbers: list[int]) -> None:
        """Brings some members, this one first, back in step. All ranks call this together."""

    def begin_following(self) -> None:
        """This rank has run out of inputs, under Join."""

    def follow(self, handshake: Handshake) -> None:
        """Does its part in what the ranks that still have inputs are about to do."""

    def release_state(self) -> None: ...

    def release(self) -> Callable[[], None]:
        """Frees all but the gradients, and returns what frees those."""


def enlist(
    group: dist.ProcessGroup, member: Member, timeout: timedelta
) -> tuple["CommContext", int]:
    """Adds a member to the group's context, which is made if need be. All ranks call this."""
    store, rank = group_store(group), group.rank()
    number = store.add(f"members/{rank}", 1)
    key = f"context of/{number}"
    with _lock:
        context = _contexts.get(group)
        if rank == 0:  # only rank 0 knows whether the context is just ending
            if context is not None and context.holds_anything() and context.monitor.failure is None:
                context.members[number] = member
            store.set(key, str(context.number if context and number in context.members else number))
    try:
        store.wait([key], timeout)
    except RuntimeError as error:
        raise RuntimeError(
            f"rank {dist.get_rank()} waited {timeout.total_seconds():g} s for the first rank of "
            "the process group to build its ShardedOptimizer; every rank must build it"
        ) from error
    if context is None or context.number != int(store.get(key)):
        if context is not None and context.monitor.failure is None:
            context.rpc.join(5)  # it is ending, and then leaves its communicators to the next
        context = _contexts[group] = CommContext(group, store, number, member, timeout)
    context.members[number] = member
    context.monitor.timeouts[number] = timeout.total_seconds()
    return context, number


class CommContext:
    def __init__(
        self,
        group: dist.ProcessGroup,
        store: dist.Store,
        number: int,
        member: Member,
        timeout: timedelta,
    ) -> None:
        self.number = number
        self.members = {number: member}
        self.store = dist.PrefixStore(f"context/{number}", store)
        address = choose_address(group, self.store, timeout)
        sparse = group.size() > 3 and _torch.groups.has_accelerator_backend(group)
        self.link = (SparseLink if sparse else Link)(
            self.store, group.rank(), group.size(), timeout, address
        )
        self._mesh: Link | None = None if sparse else self.link
        self.rpc = Rpc(self.link)
        self.monitor = Monitor(self.link, self.rpc, group)
        self.control = ControlPlane(self.link, self.monitor, self._repair)
        watchdog, prefix = (
            Watchdog(self.link, self.rpc, self.monitor),
            f"{group.group_name}/{number}",
        )
        self.communicators = Communicators(self.store, self.control, watchdog, prefix)
        self._leftovers: dict[int, Callable[[], None]] = {}
        self._drops: Counter[tuple[int, int] | None] = Counter()
        self._ended = self._all_exit = False
        self.rpc.handlers.update(drop=self._on_drop, release=self._on_release, end=self._on_end)
        # Unlike atexit, this runs in a child of multiprocessing too, and not in a later fork.
        self._at_exit = multiprocessing.util.Finalize(None, self._linger, exitpriority=10)
        _disown_after_fork()
        self.rpc.start()

    def mesh(self, timeout: timedelta) -> Link:
        """A link between all ranks, for CPU tensors. All ranks make the first call together."""
        if self._mesh is None:
            link, store = self.link, dist.PrefixStore("mesh", self.store)
            self._mesh = Link(store, link.rank, link.size, timeout, link.address)
            self._mesh.awaited = link.awaited
        return self._mesh

    def flagged(self, flags: int) -> list[int]:
        """The numbers of some members."""
        return [number for number in sorted(self.members.copy()) if flags & flags_of([number])]

    def roll_call(self, doing: str) -> bool:
        """Whether all ranks come here. Unlike after a handshake, training can go on if not."""
        monitor, asked = self.monitor, time.monotonic()

        def peer_has_gone_on() -> bool:
            """If any rank is absent, then so is some caller's neighbour."""
            nonlocal asked
            monitor.check()
            if time.monotonic() - asked < _ASK_SECONDS:
                return False
            asked = time.monotonic()
            return monitor.is_ahead(monitor.ask(self.link.peers[0], "status", doing))

        monitor.check()
        turn = open_turn(dist.PrefixStore(f"roll call/{monitor.entered}", self.store))
        seconds = monitor.timeout_seconds
        return rendezvous(turn, self.link.size, seconds, give_up=peer_has_gone_on) == ALL_CAME

    def holds_anything(self) -> bool:
        return bool(self.members or self._leftovers)

    def drop(self, number: int, holding: Holding, after: "Future[None] | None" = None) -> None:
        """Says that this rank is done with it. Safe to call from a finalizer."""
        if after is not None:  # the link must outlive the member's last messages
            self.rpc.worker.submit(self.monitor.wait, after, "the exchange of parameters")
        self.rpc.worker.submit(self._announce_drop, number, holding)

    def await_release(self, number: int, seconds: float = 5) -> None:
        deadline = time.monotonic() + seconds
        while number in self.monitor.timeouts and time.monotonic() < deadline:
            time.sleep(0.001)
        if not self.holds_anything():
            self.rpc.join(0 if self.monitor.failure else seconds)

    def _repair(self, flags: int) -> None:
        if numbers := self.flagged(flags):
            self.members[numbers[0]].repair(numbers)

    def _announce_drop(self, number: int, holding: int) -> None:
        if self.monitor.failure is not None:  # no peer can be counted on any more
            for each in range(Holding.STATE, holding + 1):
                self._release(number, each)
            if not self.holds_anything():
                self._end()
        else:
            self._on_drop(self.link.rank, number, holding)

    def _on_drop(self, sender: int, number: int, holding: int) -> None:
        with _lock:
            self._drops[number, holding] += 1
            if self._drops[number, holding] > len(self.link.children):
                del self._drops[number, holding]
                if self.link.parent is None:
                    last = not self.members and [*self._leftovers] == [number]
                    self._on_release(0, number, holding, last)
                else:
                    self.rpc.notify([self.link.parent], "drop", number=number, holding=holding)

    def _on_release(self, sender: int, number: int, holding: int, last: bool) -> None:
        self.rpc.notify(self.link.children, "release", number=number, holding=holding, last=last)
        self._release(number, holding)
        if last:
            self._on_end(self.link.rank)

    def _release(self, number: int, holding: int) -> None:
        if holding == Holding.GRADIENTS:
            self._leftovers.pop(number, nothing)()
            self.monitor.timeouts.pop(number, None)
        elif (member := self.members.get(number)) is not None:
            if holding == Holding.STATE:
                member.release_state()
            else:
                self._leftovers[number] = member.release()
                self.members.pop(number, None)

    def _on_end(self, sender: int) -> None:
        """A rank ends after its children: they have heard, and their word wakes its responder."""
        with _lock:
            self._drops[None] += 1
            ending = self._drops[None] > len(self.link.children)
        # At exit the parent's responder may have stopped, and each would wait for the other's.
        if ending and not (self._all_exit and self.link.parent is not None):
            self.rpc.notify([] if self.link.parent is None else [self.link.parent], "end")
            self._end()

    def _linger(self) -> None:
        """Serves the peers until they finish too, unless this rank is crashing or in their way."""
        if _crashing():  # the peers will see the connection close
            self.monitor.failure = self.monitor.failure or "this rank is exiting after an error"
        if self.monitor.failure is None:
            try:
                if self.control.exit(give_up=self.monitor.waits_for_us):
                    self._all_exit = True
                    # Each responder gets one notice.
                    self.rpc.notify(self.link.children + [0] * (self.link.rank == 1), "stop")
                    self.rpc.join(1)
                else:
                    self.monitor.fail(
                        f"{self.monitor.name([self.link.rank])} has exited while other ranks wait "
                        "for it in a collective"
                    )
            except RuntimeError as error:
                if self.members:
                    _log.error("%s", error)
        self._end()
        # A thread that wakes from gloo while the interpreter shuts down aborts the process.
        self.rpc.join(0.2)

    def _end(self) -> None:
        with _lock:
            if self._ended:
                return
            self._ended = True
        self.rpc.stop()
        self.rpc.flush()
        for link in {self.link, self._mesh or self.link}:
            link.close()
        self.control.worker.stop()
        self.rpc.worker.stop()
        for number in [*self.members, *self._leftovers]:
            for holding in Holding:
                self._release(number, holding)
        if self.monitor.failure is None:  # else they may hold a collective that never ends
            self.communicators.park()
        self._at_exit.cancel()


def in_order(contexts: Iterable[CommContext]) -> list[CommContext]:
    """The same order on every rank."""
    return sorted(contexts, key=lambda context: (context.monitor.ranks, context.number))


def _disown() -> None:
    for context in list(_contexts.values()):
        context.monitor.failure = (
            "a forked child process cannot reach the other ranks, which hold most of this gradient "
            "or state; clone() the gradient, or call state_dict(), before the fork"
        )


@functools.cache
def _disown_after_fork() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_disown)


def _crashing() -> bool:
    """If this misses a crash, the peers are told that this rank has exited early."""
    error = sys.exc_info()[1]  # set in a child of multiprocessing, before Python 3.13
    if isinstance(error, SystemExit):
        return error.code not in (0, None)
    # A prompt, or a program that runs other code, records an error too, and carries on.
    last = getattr(sys, "last_traceback", None)
    fatal = last is not None and last.tb_frame.f_code.co_name in _OUTERMOST
    return error is not None or (fatal and not hasattr(sys, "ps1"))
