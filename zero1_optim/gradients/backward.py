"""One backward pass of this process, across all of its optimizers.

Ranks may reach their optimizers in different orders, or miss one altogether. So a team meets once
when the pass begins and once when it ends, and then finishes its optimizers in a fixed order.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from .. import _torch
from ..comm.gate import SLOTS, Meeting, Point, Ticket
from ..comm.team import Team

lock = threading.RLock()  # autograd runs hooks on one thread for each device


class Participant(Protocol):
    def flush_round(self) -> bool:
        """Sends what is left of this pass's round. Returns whether there is one."""

    def backward_ended(self, failed: bool) -> None: ...


class Backward:
    current: "Backward | None" = None

    def __init__(self) -> None:
        self.participants: list[Participant] = []
        self._members: dict[Team, dict[int, Participant]] = {}
        self._tickets: dict[Team, Ticket] = {}
        self._meetings: dict[Team, Meeting] = {}
        self._queue(self._backward_done)

    @classmethod
    def running(cls) -> "Backward":
        cls.settle()
        if cls.current is None:
            cls.current = cls()
        return cls.current

    @classmethod
    def settle(cls) -> None:
        """Clears away a pass that raised: autograd has dropped its callback without calling it."""
        backward = cls.current
        if backward is not None and backward.callback() is None:
            backward._end(failed=True)
            for team in list(backward._tickets):
                if team.watch.failure is None:
                    backward.await_peers(team)

    def announce(self, team: Team, number: int, participant: Participant) -> None:
        """Tells the team, without waiting, that this pass averages gradients."""
        if team not in self._members:
            self._tickets[team] = team.gate.enter(Point.BACKWARD)
        self._members.setdefault(team, {})[number] = participant

    def await_peers(self, team: Team, may_give_up: bool = False) -> bool:
        """Waits until all ranks have begun this pass. Returns whether all will send as we do."""
        if team in self._tickets:
            # A peer inside one of the user's collectives needs this rank to go on first.
            give_up = (lambda status: bool(status["call"])) if may_give_up else None
            meeting = team.gate.leave(self._tickets[team], give_up)
            if meeting is None:
                return False
            del self._tickets[team]
            self._meetings[team] = meeting
        return team in self._meetings and not self._meetings[team].followers

    def _queue(self, method: Callable[[], None]) -> None:
        self.callback = weakref.ref(method)
        _torch.queue_callback(method)

    @_torch.never_compile_callback
    def _backward_done(self) -> None:
        node = _torch.running_node()
        if node is not None:  # only a reentrant checkpoint's inner pass has ended
            self._resume_after(node)
            return
        with lock, self._ending():
            for team in self._teams():  # before DDP waits for a rank that may never come
                self.await_peers(team)
            self._queue(self._ddp_done)  # a callback queued now runs after DDP's own

    def _resume_after(self, node: Any) -> None:
        @_torch.never_compile_callback
        def resume(*gradients: Any) -> None:
            handle.remove()
            if Backward.current is self:
                self._queue(self._backward_done)

        self.callback = weakref.ref(resume)
        handle = node.register_hook(resume)

    @_torch.never_compile_callback
    def _ddp_done(self) -> None:
        with lock, self._ending(), _torch.phase("finish_backward"):
            for team in self._teams():
                with team.watch.together(Point.BACKWARD_END.value):
                    members = sorted(self._members[team].items())
                    flags = {1 << n % SLOTS for n, member in members if member.flush_round()}
                    finish_rounds(team, team.gate.meet(Point.BACKWARD_END, flags=sum(flags)))
            self._end(failed=False)

    @contextlib.contextmanager
    def _ending(self) -> Any:
        try:
            yield
        except BaseException:  # its traceback would keep the callback alive
            self._end(failed=True)
            raise

    def _teams(self) -> list[Team]:
        return sorted(self._members, key=lambda team: (team.watch.ranks, team.number))

    def _end(self, failed: bool) -> None:
        Backward.current = None
        for participant in self.participants:
            participant.backward_ended(failed)
        self.participants.clear()
        self._members.clear()


def finish_rounds(team: Team, meeting: Meeting) -> None:
    for member in team.flagged(meeting.flags):
        member.finish_round()
