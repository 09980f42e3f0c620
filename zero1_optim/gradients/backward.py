"""One backward pass of this process, across all of its optimizers.

Ranks may reach their optimizers in different orders, or miss one altogether. So a team meets once
when the pass begins and once when it ends, and then finishes its optimizers in a fixed order.

The phases of a pass:

1. `BackwardPass.announce`, from an optimizer's first hook: enter the gate, and start its round.
2. `Round.arrive`, from each hook: send the buckets that have become complete.
3. `BackwardPass._backward_done`, when autograd has finished: see that all ranks began this pass.
4. `BackwardPass._ddp_done`, after DDP's own callback: send the rest, agree on which gradients exist,
   and put the averages in ``p.grad``.
5. `BackwardPass._end`, which `BackwardPass.settle` calls for a pass that raised.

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
from ..comm.context import CommContext, in_order
from ..comm.control import PAYLOAD_BYTES, SLOTS, Handshake, Operation, PendingHandshake, digest
from .round import Reducer, Round, finish
from .schedule import EagerSchedule, OrderedSchedule, Schedule

_RELEASE_SECONDS = 1.0  # for autograd's thread to drop a pass that has raised


class Participant(Protocol):
    round: Round | None
    touched: set[int]

    def reached_wrappers(self) -> list[Any]: ...

    def note_undefined(self) -> None: ...

    def backward_ended(self) -> None: ...


class BackwardPass:
    def __init__(self) -> None:
        self.participants: list[Participant] = []
        self._members: dict[CommContext, dict[int, Participant]] = {}
        self._pending: dict[CommContext, PendingHandshake] = {}
        self._handshakes: dict[CommContext, Handshake] = {}
        self._turns: dict[CommContext, OrderedSchedule] = {}
        self._keeps_graph = False  # known once autograd has finished
        self._queue(self._backward_done)

    @classmethod
    def running(cls) -> "BackwardPass":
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
            registry.unsent.update(
                (context, (backward, t)) for context, t in backward._turns.items()
            )
            backward._end()
        for context in in_order(registry.unsent) if registry.unsent else ():
            backward, turn = registry.unsent.pop(context)
            if context.monitor.failure is None and not backward._send_zeros(context, turn, hurried):
                registry.unsent[context] = backward, turn

    def _send_zeros(self, context: CommContext, turn: OrderedSchedule, hurried: bool) -> bool:
        self.await_peers(context, may_give_up=hurried)
        if context in self._pending:
            return False
        with context.monitor.propagating_errors("a backward pass"):
            try:
                turn.abandon(functools.partial(_broken_round, context))
            except torch.OutOfMemoryError:  # the loop has not yet let go of its graph
                if not hurried:
                    raise
                return False
        return True

    def announce(
        self, context: CommContext, number: int, participant: Participant, first: int
    ) -> None:
        """Tells the team, without waiting, that this pass averages gradients, and starts the round.

        ``first`` is the number of the parameter that the pass reached first.
        """
        round_, none_carries = participant.round, None
        if context not in self._members:
            pending = self._enter(context, number, round_, first)
            if round_ is not None and not round_.carries:
                none_carries = pending.is_uneventful
        self._members.setdefault(context, {})[number] = participant
        if round_ is not None:
            schedule: Schedule = self._turns[context]
            if not round_.layout.traits.ordered:
                schedule = EagerSchedule(functools.partial(self.await_peers, context, True))
            round_.start(schedule, none_carries)

    def make_way(self) -> None:
        """A forward pass runs inside this pass, as for a cached loss, and may be averaged."""
        with registry.backward_lock:
            if not self._members:
                self._end()

    def reached_wrappers(self) -> set[Any]:
        """The DDP wrappers whose parameters this pass has reached."""
        return {wrapper for each in self.participants for wrapper, _ in each.reached_wrappers()}

    def _enter(
        self, context: CommContext, number: int, round_: Round | None, first: int
    ) -> PendingHandshake:
        """The meeting shows whether the first round carries nothing, and the graphs are equal."""
        expected, graph = [], []
        for other, member in sorted(context.members.copy().items()):
            reducer, reached = member.averager.forecast()
            if reducer is not None and (any(reached) or other == number):
                expected.append(reducer)
                graph.append((other, reached))
        self._turns[context] = OrderedSchedule(
            expected, functools.partial(self._same_graphs, context)
        )
        eventful = round_ is None or round_.carries
        digests = number, digest((number, first, graph))
        self._pending[context] = context.control.start_handshake(
            Operation.BACKWARD, 0, eventful, digests
        )
        return self._pending[context]

    def _same_graphs(self, context: CommContext) -> bool:
        return self.await_peers(context, True) and self._handshakes[context].agreed[1]

    def await_peers(self, context: CommContext, may_give_up: bool = False) -> bool:
        """Waits until all ranks have begun this pass. Returns whether all will send as we do."""
        if context in self._pending:
            # A peer inside one of the user's collectives may need this rank to go on first.
            give_up = context.monitor.may_wait_for_us if may_give_up else None
            handshake = context.control.finish_handshake(self._pending[context], give_up)
            if handshake is None:
                return False
            del self._pending[context]
            self._handshakes[context] = handshake
        return context in self._handshakes and not self._handshakes[context].followers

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
            for context in in_order(
                self._members
            ):  # before DDP waits for a rank that may never come
                self.await_peers(context)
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
            for context in in_order(self._members):
                with context.monitor.propagating_errors(Operation.BACKWARD_END.value):
                    self._finish_team(context)
            self._end()

    def _finish_team(self, context: CommContext) -> None:
        members = sorted(self._members[context].items())
        rounds = {number: member.round for number, member in members if member.round is not None}
        for round_ in rounds.values():
            round_.schedule.flush(round_)
        # Where all ranks have the same rounds, as they usually do, the reports ride along.
        reports = b"".join(round_.report() for round_ in rounds.values())
        payload = reports if len(reports) <= PAYLOAD_BYTES else b""
        everyone = context.members.copy()
        behind = [n for n, other in everyone.items() if other.averager.is_left_behind(self)]
        flags = sum({1 << number % SLOTS for number in (*rounds, *behind)})
        flags |= sum(
            {1 << SLOTS + n % SLOTS for n, m in everyone.items() if not m.averager.dropped}
        )
        handshake = context.control.handshake(
            Operation.BACKWARD_END, 0, flags, (digest([[*rounds], behind]),), payload
        )
        for number, member in everyone.items():
            if not (handshake.flags >> SLOTS + number % SLOTS & 1 or handshake.followers):
                member.averager.dropped_everywhere = True
        if payload and handshake.agreed[0] and not (behind or handshake.followers):
            _finish([context.members[number] for number in rounds], handshake.payload)
        else:
            finish_rounds(context, handshake)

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
        BackwardPass.settle(hurried=True)


def _broken_round(context: CommContext, reducer: Reducer) -> Round:
    return context.members[reducer.number].averager.broken_round()


def finish_rounds(context: CommContext, handshake: Handshake) -> None:
    _finish(context.flagged(handshake.flags), None)


def _finish(members: list[Any], reports: bytes | None) -> None:
    with contextlib.ExitStack() as stack:
        finish([stack.enter_context(member.averager.ending_round()) for member in members], reports)
