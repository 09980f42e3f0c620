"""One backward pass of this process, across all of its optimizers.

Ranks may reach their optimizers in different orders, or miss one altogether. So a team meets once
when the pass begins and once when it ends, and then finishes its optimizers in a fixed order.

The phases of a pass:

1. `Backward.announce`, from an optimizer's first hook: enter the gate, and start its round.
2. `Round.arrive`, from each hook: send the buckets that have become complete.
3. `Backward._backward_done`, when autograd has finished: see that all ranks began this pass.
4. `Backward._ddp_done`, after DDP's own callback: send the rest, agree on which gradients exist,
   and put the averages in ``p.grad``.
5. `Backward._end`, which `Backward.settle` calls for a pass that raised.

Ranks whose pass raises have sent different numbers of buckets. On an accelerator, one that got
further is stuck until the others have sent as many, so all send zeros for the rest before the loop
sees the error. Whatever the loop does next, a collective too, then comes after those on all ranks.
"""

import contextlib
import functools
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch

from .. import _torch
from .._registry import registry
from ..comm.gate import PAYLOAD_BYTES, SLOTS, Meeting, Point, Ticket, digest
from ..comm.team import Team, in_order
from .pace import Eager, InTurn, Pace
from .round import Reducer, Round, finish

_RELEASE_SECONDS = 1.0  # for autograd's thread to drop a pass that has raised


class Participant(Protocol):
    round: Round | None
    touched: set[int]

    def reached_wrappers(self) -> list[Any]: ...

    def note_undefined(self) -> None: ...

    def backward_ended(self) -> None: ...


class Backward:
    def __init__(self) -> None:
        self.participants: list[Participant] = []
        self._members: dict[Team, dict[int, Participant]] = {}
        self._tickets: dict[Team, Ticket] = {}
        self._meetings: dict[Team, Meeting] = {}
        self._turns: dict[Team, InTurn] = {}
        self._keeps_graph = False  # known once autograd has finished
        self._queue(self._backward_done)

    @classmethod
    def running(cls) -> "Backward":
        cls.settle()
        if registry.backward is None:
            registry.backward = cls()
        return registry.backward

    @classmethod
    def settle(cls, hurried: bool = False) -> None:
        """Clears away a pass that raised: autograd has dropped its callback without calling it.

        If ``hurried``, what cannot be sent now is left for the next call.
        """
        backward = registry.backward
        if backward is not None and backward.callback() is None:
            registry.unsent.update((team, (backward, t)) for team, t in backward._turns.items())
            backward._end()
        for team in in_order(registry.unsent) if registry.unsent else ():
            backward, turn = registry.unsent.pop(team)
            if team.monitor.failure is None and not backward._send_zeros(team, turn, hurried):
                registry.unsent[team] = backward, turn

    def _send_zeros(self, team: Team, turn: InTurn, hurried: bool) -> bool:
        self.await_peers(team, may_give_up=hurried)
        if team in self._tickets:
            return False
        with team.monitor.together("a backward pass"):
            try:
                turn.abandon(functools.partial(_broken_round, team))
            except torch.OutOfMemoryError:  # the loop has not yet let go of its graph
                if not hurried:
                    raise
                return False
        return True

    def announce(self, team: Team, number: int, participant: Participant, first: int) -> None:
        """Tells the team, without waiting, that this pass averages gradients, and starts the round.

        ``first`` is the number of the parameter that the pass reached first.
        """
        round_, none_carries = participant.round, None
        if team not in self._members:
            ticket = self._enter(team, number, round_, first)
            if round_ is not None and not round_.carries:
                none_carries = ticket.is_uneventful
        self._members.setdefault(team, {})[number] = participant
        if round_ is not None:
            pace: Pace = self._turns[team]
            if not round_.layout.traits.ordered:
                pace = Eager(functools.partial(self.await_peers, team, True))
            round_.start(pace, none_carries)

    def make_way(self) -> None:
        """A forward pass runs inside this pass, as for a cached loss, and may be averaged."""
        with registry.backward_lock:
            if not self._members:
                self._end()

    def reached_wrappers(self) -> set[Any]:
        """The DDP wrappers whose parameters this pass has reached."""
        return {wrapper for each in self.participants for wrapper, _ in each.reached_wrappers()}

    def _enter(self, team: Team, number: int, round_: Round | None, first: int) -> Ticket:
        """The meeting shows whether the first round carries nothing, and the graphs are equal."""
        expected, graph = [], []
        for other, member in sorted(team.members.copy().items()):
            reducer, reached = member.averager.forecast()
            if reducer is not None and (any(reached) or other == number):
                expected.append(reducer)
                graph.append((other, reached))
        self._turns[team] = InTurn(expected, functools.partial(self._same_graphs, team))
        eventful = round_ is None or round_.carries
        digests = number, digest((number, first, graph))
        self._tickets[team] = team.gate.enter(Point.BACKWARD, 0, eventful, digests)
        return self._tickets[team]

    def _same_graphs(self, team: Team) -> bool:
        return self.await_peers(team, True) and self._meetings[team].agreed[1]

    def await_peers(self, team: Team, may_give_up: bool = False) -> bool:
        """Waits until all ranks have begun this pass. Returns whether all will send as we do."""
        if team in self._tickets:
            # A peer inside one of the user's collectives may need this rank to go on first.
            give_up = team.monitor.may_wait_for_us if may_give_up else None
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
        if registry.backward is not self:
            return
        node = _torch.running_node()
        if node is not None and self._members:  # a pass inside another has ended
            # A reentrant checkpoint's is a part of the outer one, unless it ran the wrapper itself.
            if not any(wrapper.inside_node is node for wrapper in self.reached_wrappers()):
                return self._resume_after(node)
        self._keeps_graph = _torch.keeps_graph()
        with registry.backward_lock, self._ending():
            for participant in self.participants:
                participant.note_undefined()
            for team in in_order(self._members):  # before DDP waits for a rank that may never come
                self.await_peers(team)
            self._queue(self._ddp_done)  # a callback queued now runs after DDP's own

    def _resume_after(self, node: Any) -> None:
        @_torch.never_compile_callback
        def resume(*gradients: Any) -> None:
            handle.remove()
            if registry.backward is self:
                self._queue(self._backward_done)

        self.callback = weakref.ref(resume)
        handle = node.register_hook(resume)

    @_torch.never_compile_callback
    def _ddp_done(self) -> None:
        with registry.backward_lock, self._ending(), _torch.phase("finish_backward"):
            for team in in_order(self._members):
                with team.monitor.together(Point.BACKWARD_END.value):
                    self._finish_team(team)
            self._end()

    def _finish_team(self, team: Team) -> None:
        members = sorted(self._members[team].items())
        rounds = {number: member.round for number, member in members if member.round is not None}
        for round_ in rounds.values():
            round_.pace.flush(round_)
        # Where all ranks have the same rounds, as they usually do, the reports ride along.
        reports = b"".join(round_.report() for round_ in rounds.values())
        payload = reports if len(reports) <= PAYLOAD_BYTES else b""
        everyone = team.members.copy()
        behind = [n for n, other in everyone.items() if other.averager.is_left_behind(self)]
        flags = sum({1 << number % SLOTS for number in (*rounds, *behind)})
        flags |= sum(
            {1 << SLOTS + n % SLOTS for n, m in everyone.items() if not m.averager.dropped}
        )
        meeting = team.gate.meet(
            Point.BACKWARD_END, 0, flags, (digest([[*rounds], behind]),), payload
        )
        for number, member in everyone.items():
            if not (meeting.flags >> SLOTS + number % SLOTS & 1 or meeting.followers):
                member.averager.dropped_everywhere = True
        if payload and meeting.agreed[0] and not (behind or meeting.followers):
            _finish([team.members[number] for number in rounds], meeting.payload)
        else:
            finish_rounds(team, meeting)

    @contextlib.contextmanager
    def _ending(self) -> Any:
        try:
            yield
        except BaseException:  # its traceback would keep the callback alive
            self._end()
            raise

    def _end(self) -> None:
        registry.backward = None
        touched = set[int]().union(*(each.touched for each in self.participants))
        for wrapper in self.reached_wrappers():
            wrapper.backward_ended(touched, self._keeps_graph)
        for participant in self.participants:
            participant.backward_ended()
        self.participants.clear()
        self._members.clear()
        self._turns.clear()


def watch_for_errors() -> None:
    if "backward" not in registry.watching:
        registry.watching.add("backward")
        _torch.on_backward_error(_after_error)


@_torch.never_compile
def _after_error() -> None:
    backward = registry.backward
    if backward is None or not backward._turns or _torch.running_task() != -1:
        return
    deadline = time.monotonic() + _RELEASE_SECONDS
    while backward.callback() is not None and time.monotonic() < deadline:
        time.sleep(0.001)
    # The loop's own error comes first. The monitor keeps ours, for the next joint operation.
    with contextlib.suppress(RuntimeError):
        Backward.settle(hurried=True)


def _broken_round(team: Team, reducer: Reducer) -> Round:
    return team.members[reducer.number].averager.broken_round()


def finish_rounds(team: Team, meeting: Meeting) -> None:
    _finish(team.flagged(meeting.flags), None)


def _finish(members: list[Any], reports: bytes | None) -> None:
    with contextlib.ExitStack() as stack:
        finish([stack.enter_context(member.averager.ending_round()) for member in members], reports)
