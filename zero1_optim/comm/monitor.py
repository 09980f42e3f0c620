"""Waiting for other ranks without hanging: time-outs, lost peers, deadlocks, and who to blame.

A rank that has waited for a second asks the peer that it waits for where that is. The peer's
answer has the counts of collectives that torch keeps for each process group. One that is ahead of
ours, and has not finished, waits for this rank while this rank waits for it. A wait that ends
within the second costs nothing of this.
"""

import concurrent.futures
import contextlib
import logging
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import torch.distributed as dist

from .. import _torch
from .._sections import section
from .link import Link, PeerLost
from .rpc import Refusal, Rpc

T = TypeVar("T")
Status = dict[str, Any]

_POLL_SECONDS = 0.1
_PING_SECONDS = 1.0
_STUCK_PINGS = 4
_STALL_SECONDS = 50.0  # for which an answer may stand still
_LAST_SECONDS = 10.0  # for a wait that has outlived the last member
# A rank that fails by itself should be the first that the launcher sees go, and reports.
BYSTANDER_SECONDS = 1.0
_IDLE_SECONDS = 60.0  # after which a rank is taken to be blocked, where torch cannot say
_log = logging.getLogger("zero1_optim")


def name_ranks(ranks: Iterable[int]) -> str:
    ranks = sorted(ranks)
    listed = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" * (len(ranks) > 8))
    return f"rank{'s' * (len(ranks) > 1)} {listed}"


class Monitor:
    """Every wait for a peer goes through here, and so does every failure.

    The first failure on any rank is sent to all, and from then on every wait raises it.
    """

    def __init__(self, link: Link, rpc: Rpc, group: dist.ProcessGroup) -> None:
        self.failure: str | None = None
        self.raised = False  # whether the failure has become an error on this rank
        self.timeouts: dict[int, float] = {}  # of each member, in seconds
        self.following = False  # under Join, this rank has run out of inputs
        self.ranks = dist.get_process_group_ranks(group)  # messages use the global ranks
        self._link, self._rpc = link, rpc
        self._groups = [weakref.ref(group), weakref.ref(dist.group.WORLD or group)]
        self.entered = self._passed = 0  # handshakes
        self._baseline = self._started()
        self._progress: tuple[object, float] = None, 0.0  # at the last status, and since when
        self._waiting: list[str] = []
        self._statuses: dict[int, Status] = {}
        self._asked: set[int] = set()
        self._overdue: float | None = None  # once some rank's time is up, when all must give up
        rpc.handlers.update(ping=self._on_ping, status=self._on_status, failure=self._on_failure)
        rpc.handlers["overdue"] = self._on_overdue
        link.on_lost = lambda peer: self.report(self.explain_loss(peer, "the passing of a message"))
        rpc.services["status"] = lambda sender: contextlib.nullcontext(self.status(sender))

    @property
    def timeout_seconds(self) -> float:
        """Waits are shared by the members, so the most patient one decides."""
        return max(self.timeouts.copy().values(), default=_LAST_SECONDS)

    def name(self, peers: Iterable[int]) -> str:
        return name_ranks(self.ranks[peer] for peer in peers)

    def note_handshake(self) -> None:
        self._baseline = self._started()  # first, so that another thread reads too little at worst
        self._passed += 1

    def users_collectives(self) -> int:
        """How many this rank has started."""
        return sum(sum(counts.values()) for counts in self._started())

    def status(self, asker: int) -> Status:
        """Where this rank is, for a peer that waits for it."""
        started, unfinished = self._started_since_handshake(), _torch.groups.unfinished_on_gloo()
        if (progress := (self.entered, self._passed, started)) != self._progress[0]:
            self._progress = progress, time.monotonic()
        idle = not self._waiting and time.monotonic() - self._progress[1] > _IDLE_SECONDS
        calls = [c for g, c in (unfinished or {}).items() if _has_rank(g, self.ranks[asker])]
        return {
            "entered": self.entered,
            "passed": self._passed,
            "waiting": bool(self._waiting),
            "following": self.following,
            "started": started,
            "idle": idle,
            "call": calls[0] if calls else None,  # an unfinished one that the asker has a part in
            "inside": [idle if unfinished is None else g() in unfinished for g in self._groups],
        }

    def is_ahead(self, status: Status) -> bool:
        """Whether a peer has gone on to a handshake or a collective that this rank has not."""
        return status["entered"] > self.entered or self.waits_for_us(status)

    def check(self) -> None:
        if self.failure is not None:
            raise self.fail(self.failure)

    def report(self, message: str) -> None:
        """Stops the job on every rank, at its next wait."""
        if self.failure is None:
            self.failure = message
            self._rpc.notify(self._link.neighbours, "failure", message=message[:1200])

    def fail(self, message: str) -> RuntimeError:
        """Likewise, and returns the error to raise here."""
        self.report(message)
        self.raised = True
        return RuntimeError(self.failure)

    @contextlib.contextmanager
    def propagating_errors(self, doing: str) -> Iterator[None]:
        """Marks work that the peers count on: an error here must not leave them waiting."""
        try:
            yield
        except PeerLost as error:
            raise self._lost(error.peer, doing) from error
        except BaseException as error:
            me = self.name([self._link.rank])
            self.fail(f"{me} failed during {doing} with {type(error).__name__}: {error}")
            raise

    @contextlib.contextmanager
    def propagating_interrupts(self, doing: str) -> Iterator[None]:
        """The same for work whose own errors are raised on all ranks alike, unlike Ctrl-C."""
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            with self.propagating_errors(doing):
                raise

    def wait(
        self,
        future: "Future[T]",
        awaited: str,
        give_up: Callable[[Status], bool] | None = None,
    ) -> T | None:
        """Returns the future's result, or None once ``give_up`` holds for a peer in the way."""
        self._waiting.append(awaited)
        try:
            with section("a wait for other ranks"):
                return self._wait(future, awaited, give_up)
        except PeerLost as error:
            raise self._lost(error.peer, awaited) from error
        finally:
            self._waiting.remove(awaited)

    def ask(self, peer: int, service: str, awaited: str, **fields: Any) -> Any:
        """Calls a peer's service and waits for the answer."""
        try:
            return self.wait(self._rpc.request(peer, service, **fields), awaited)
        except Refusal as error:
            raise RuntimeError(f"{self.name([peer])} cannot give {awaited}: {error}") from None

    def waits_for_us(self, status: Status) -> bool:
        """Whether a peer has started a collective of the user's that this rank has not."""
        if status["passed"] != self._passed or status["following"] or self.following:
            return False
        return any(
            # gloo's count also grows with sends and receives, so alone it proves nothing.
            count > mine.get(backend, count) and (inside or backend != "gloo")
            for theirs, mine, inside in zip(
                status["started"], self._started_since_handshake(), status["inside"]
            )
            for backend, count in theirs.items()
        )

    def may_wait_for_us(self, status: Status) -> bool:
        """Whether a collective that may need this rank keeps a peer from our handshake."""
        in_another_group = bool(status["call"]) and not any(status["inside"])
        return status["entered"] < self.entered and (in_another_group or self.waits_for_us(status))

    def _wait(
        self, future: "Future[T]", awaited: str, give_up: Callable[[Status], bool] | None
    ) -> T | None:
        pinged = time.monotonic()
        deadline, stuck = pinged + self.timeout_seconds, 0
        last_ping = deadline - min(_PING_SECONDS, self.timeout_seconds / 2)
        called = False
        while True:
            # result()'s own TimeoutError could not be told from one of the user's signal handler.
            seconds = min(_POLL_SECONDS, max(deadline - time.monotonic(), 0))
            if future.done() or concurrent.futures.wait([future], seconds).done:
                return future.result()
            self.check()
            now = time.monotonic()
            sending = self._rpc.sending
            if sending and (now >= deadline or now >= sending[1] + _STALL_SECONDS):
                raise self.fail(self._explain_stall(awaited, sending[0]))
            if self._overdue is not None and self._overdue < deadline:
                deadline, last_ping = self._overdue, now
            if now >= deadline:
                raise self._time_out(awaited)
            if now >= last_ping and not called:  # so that the error can say who is where
                self._statuses, called = {}, True
                self._ping(self._link.neighbours)
            if called or now - pinged < _PING_SECONDS:
                continue
            statuses, self._statuses, pinged = self._statuses, {}, now
            self._ping(set(self._link.awaited.copy().values()))
            if give_up is not None and any(map(give_up, statuses.values())):
                return None
            blocked = {
                p: s["call"]
                for p, s in statuses.items()
                if (s["call"] or s["idle"]) and self.waits_for_us(s)
            }
            stuck = stuck + 1 if blocked else 0
            if stuck >= _STUCK_PINGS:
                raise self.fail(self._explain_deadlock(awaited, *blocked.popitem()))

    def _ping(self, peers: Iterable[int]) -> None:
        fresh = set(peers) - self._asked
        self._asked |= fresh
        self._rpc.notify(fresh, "ping")

    def _lost(self, peer: int, awaited: str) -> RuntimeError:
        time.sleep(BYSTANDER_SECONDS / 2)  # the peer may only be reacting, and about to say to what
        error = self.fail(self.explain_loss(peer, awaited))
        time.sleep(BYSTANDER_SECONDS / 2)
        return error

    def explain_loss(self, peer: int, awaited: str) -> str:
        return (
            f"{self.name([peer])} has crashed, was killed or cannot be reached: "
            f"{self.name([self._link.rank])} lost the connection during {awaited}. "
            "The cause is in that rank's output"
        )

    def _time_out(self, awaited: str) -> RuntimeError:
        statuses = self._statuses.copy()
        silent = [peer for peer in self._link.neighbours if peer not in statuses]
        elsewhere = [peer for peer, status in statuses.items() if not status["waiting"]]
        findings = [
            f"{label}: {self.name(peers)}. "
            for label, peers in (("Alive but busy elsewhere", elsewhere), ("Not answering", silent))
            if peers
        ]
        if self._link.relays and not findings:  # a neighbour of the absent rank can name it
            self._on_overdue(self._link.rank)
            time.sleep(3 * _PING_SECONDS)
        return self.fail(
            f"{self.name([self._link.rank])} waited {self.timeout_seconds:g} s for the other ranks "
            f"during {awaited}. {''.join(findings)}If a rank needs longer, pass a larger timeout= "
            "to ShardedOptimizer"
        )

    def _explain_stall(self, awaited: str, peer: int) -> str:
        return (
            f"{self.name([peer])} began to send {awaited} to {self.name([self._link.rank])} and "
            "has not finished. On GPUs, a call such as cpu() on the result of your own collective "
            "can block the whole process; put dist.barrier() between the read and that "
            "collective, or use save_checkpoint(). Otherwise look at the network"
        )

    def _explain_deadlock(self, awaited: str, peer: int, call: str | None) -> str:
        where = f"torch.distributed's {call}()" if call else "a collective"
        return (
            f"the ranks are out of step: {self.name([self._link.rank])} is in {awaited}, while "
            f"{self.name([peer])} waits for it in {where}. Every rank must "
            "run the same backward passes and steps; for uneven inputs list the optimizer in "
            "Join([model, optimizer])"
        )

    def _started(self) -> list[dict[str, int]]:
        return [_torch.groups.operations_started(group) for group in self._groups]

    def _started_since_handshake(self) -> list[dict[str, int]]:
        pairs = zip(self._started(), self._baseline)
        return [{name: n - then.get(name, 0) for name, n in now.items()} for now, then in pairs]

    def _on_ping(self, sender: int) -> None:
        self._rpc.notify([sender], "status", status=self.status(sender))

    def _on_status(self, sender: int, status: Status) -> None:
        self._statuses[sender] = status
        self._asked.discard(sender)

    def _on_overdue(self, sender: int) -> None:
        if self._overdue is None:
            self._overdue = time.monotonic() + _PING_SECONDS
            self._rpc.notify(self._link.neighbours, "overdue")

    def _on_failure(self, sender: int, message: str) -> None:
        if self.failure is None:
            if self._link.relays:  # first, as this rank may exit once it has raised
                self._rpc.notify(self._link.neighbours, "failure", message=message)
            self.failure = message
            if not self._waiting:  # this rank may never get to raise it
                _log.error(message)


def _has_rank(group: dist.ProcessGroup, rank: int) -> bool:
    with contextlib.suppress(KeyError, ValueError):  # it has just been destroyed
        return rank in dist.get_process_group_ranks(group)
    return False
