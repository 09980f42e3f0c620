"""The one owner of a backward pass, across all optimizers of the process.

Ranks may reach their optimizers in different orders, or miss one altogether. So the ranks of a
context shake hands once when the pass begins and once when it ends, and then finish its optimizers
in a fixed order. A pass goes through these methods:

1. `BackwardPass.admit`, from an optimizer's first hook: open its round, and start the handshake.
2. `Round.arrive`, from a hook that may complete a bucket: send those that are complete.
3. `BackwardPass._autograd_done`: see that all ranks began this pass.
4. `BackwardPass._conclude`, after DDP's own callback: send the rest, agree on which gradients
   exist, and put the averages in ``p.grad``.

Note [A pass that raises]
    Autograd then drops our callback without calling it, which is how `recover` knows. Ranks have
    sent different numbers of buckets. On an accelerator, one that got further is stuck until the
    others have sent as many, so all send zeros for the rest before the loop sees the error.
    Whatever the loop does next, a collective too, then comes after those on all ranks.
"""

import contextlib
import enum
import functools
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _torch, ddp
from ..comm.context import CommContext, in_order
from ..comm.control import (
    FLAG_BITS,
    PAYLOAD_BYTES,
    Handshake,
    Operation,
    PendingHandshake,
    flags_of,
)
from ..layout.checksum import digest
from . import claims
from .averager import Averager, Origin, averagers_of, lock
from .participant import Participant
from .reducer import Reducer
from .round import Round, Schedule, finish
from .schedule import EagerSchedule, OrderedSchedule
from .stand_in import make_plain

_RELEASE_SECONDS = 1.0  # for autograd's thread to drop a pass that has raised


class Phase(enum.Enum):
    RUNNING = enum.auto()  # hooks fire, and buckets leave
    FINISHING = enum.auto()  # autograd is done; DDP's callback runs, and then ours
    RAISED = enum.auto()  # it is over here, but peers may be waiting for its buckets
    ENDED = enum.auto()


class BackwardPass:
    def __init__(self) -> None:
        self.phase = Phase.RUNNING
        self.participants: dict[Averager, Participant] = {}
        self._announced: dict[CommContext, dict[int, Participant]] = {}
        self._pending: dict[CommContext, PendingHandshake] = {}
        self._handshakes: dict[CommContext, Handshake] = {}
        self._schedules: dict[CommContext, OrderedSchedule] = {}
        self._keeps_graph = False  # known once autograd has finished
        self._queue(self._autograd_done)

    # 1. An optimizer's first hook.

    def admit(self, participant: Participant, first: Tensor) -> None:
        """Finds out who averages its gradients. ``first`` is the parameter that was reached."""
        averager = participant.averager
        self.participants[averager] = participant
        if averager.reducer is None and not averager.no_sync:
            averager.owner.prepare()
        intents = participant.intents = averager.intents()
        if (ours := averager.to_average(intents)) and _torch.compiler.in_compiled_autograd():
            raise RuntimeError(
                "compiled autograd does not tell when backward ends, so ShardedOptimizer cannot "
                "average the gradients. Switch off torch._dynamo.config.compiled_autograd, or let "
                'DistributedDataParallel average them and pass grad_sync="external"'
            )
        sharded = ours - intents.may_be_written()
        make_plain([param for key, param in averager.hooks.params.items() if key not in sharded])
        if not (ours or intents.averaged_by_ddp()):
            return
        if not ours and averager.reducer and not _any_averages(averager.reducer.channel.context):
            # DDP averages all, and a rank that misses our parameters would come to no handshake.
            return participant.check_ranks()
        averager.owner.prepare()
        if (reducer := averager.reducer) is not None:
            participant.check_ranks()
            ddp.notify_join(reducer.channel, self)
            participant.open_round()
            self._announce(reducer, participant, averager.params.numbers.get(id(first), -1))

    def _announce(self, reducer: Reducer, participant: Participant, first: int) -> None:
        """Tells the peers, without waiting, that this pass averages, and starts the round."""
        context, round_, none_carries = reducer.channel.context, participant.round, None
        if context not in self._announced:
            pending = self._start_handshake(context, reducer.number, round_, first)
            if round_ is not None and not round_.carries:
                none_carries = pending.is_uneventful
        self._announced.setdefault(context, {})[reducer.number] = participant
        if round_ is not None:
            schedule: Schedule = self._schedules[context]
            if not round_.layout.traits.ordered:
                schedule = EagerSchedule(functools.partial(self.await_peers, context, True))
            round_.start(schedule, none_carries)

    def _start_handshake(
        self, context: CommContext, number: int, round_: Round | None, first: int
    ) -> PendingHandshake:
        """It shows whether the first round carries nothing, and whether the graphs are equal."""
        expected, graph = [], []
        for other, averager in averagers_of(context).items():
            reached = averager.forecast()
            if averager.reducer and reached and (any(reached) or other == number):
                expected.append(averager.reducer)
                graph.append((other, reached))
        same_graphs = functools.partial(self._same_graphs, context)
        self._schedules[context] = OrderedSchedule(expected, same_graphs)
        eventful, digests = (
            round_ is None or round_.carries,
            (number, digest((number, first, graph))),
        )
        pending = context.control.start_handshake(Operation.BACKWARD, 0, eventful, digests)
        self._pending[context] = pending
        return pending

    # 2. While it runs.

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

    def _same_graphs(self, context: CommContext) -> bool:
        return self.await_peers(context, True) and self._handshakes[context].agreed[1]

    def make_way(self) -> None:
        """A forward pass runs inside this pass, as for a cached loss, and may be averaged."""
        with lock:
            if not self._announced:
                self._end(Phase.ENDED)

    def _reached_wrappers(self) -> ddp.Intents:
        return ddp.Intents.merged(each.reached() for each in self.participants.values())

    # 3. When autograd has finished.

    def _queue(self, method: Callable[[], None]) -> None:
        self.callback = weakref.ref(method)
        _torch.autograd.queue_callback(method)

    @_torch.compiler.never_compile_callback
    def _autograd_done(self) -> None:
        if self.phase is not Phase.RUNNING:
            return
        node = _torch.autograd.running_node()
        # A reentrant checkpoint's pass is part of the outer one, unless it ran the wrapper itself.
        if node is not None and self._announced and not self._reached_wrappers().ran_inside(node):
            return self._resume_after(node)
        self.phase, self._keeps_graph = Phase.FINISHING, _torch.autograd.keeps_graph()
        with lock, self._ending_on_error():
            for participant in self.participants.values():
                participant.fill_undefined()
            for context in in_order(self._announced):  # before DDP waits for one that never comes
                self.await_peers(context)
            self._queue(self._conclude)  # a callback queued now runs after DDP's own

    def _resume_after(self, node: Any) -> None:
        @_torch.compiler.never_compile_callback
        def resume(*gradients: Any) -> None:
            handle.remove()
            if self.phase is Phase.RUNNING:
                self._queue(self._autograd_done)

        self.callback = weakref.ref(resume)
        handle = node.register_hook(resume)

    # 4. After DDP's own callback, if it has one.

    @_torch.compiler.never_compile_callback
    def _conclude(self) -> None:
        with lock, self._ending_on_error(), _torch.autograd.phase("finish_backward"):
            for context in in_order(self._announced):
                with context.monitor.propagating_errors(Operation.BACKWARD_END.value):
                    self._finish(context)
            self._end(Phase.ENDED)

    def _finish(self, context: CommContext) -> None:
        announced = sorted(self._announced[context].items())
        rounds = {number: each.round for number, each in announced if each.round is not None}
        for round_ in rounds.values():
            round_.schedule.flush(round_)
        # Where all ranks have the same rounds, as they usually do, the reports ride along.
        reports = b"".join(round_.report() for round_ in rounds.values())
        payload = reports if len(reports) <= PAYLOAD_BYTES else b""
        everyone, reached = averagers_of(context), self._reached_wrappers()
        behind = [n for n, averager in everyone.items() if averager.is_left_behind(reached)]
        wanted = [number for number, averager in everyone.items() if not averager.dropped]
        flags = flags_of([*rounds, *behind]) | flags_of(wanted) << FLAG_BITS
        digests = (digest([[*rounds], behind]),)
        handshake = context.control.handshake(Operation.BACKWARD_END, 0, flags, digests, payload)
        for number, averager in everyone.items():
            if not (handshake.flags >> FLAG_BITS & flags_of([number]) or handshake.followers):
                averager.dropped_everywhere = True
        if payload and handshake.agreed[0] and not (behind or handshake.followers):
            _finish_rounds([everyone[number] for number in rounds], handshake.payload)
        else:
            finish_flagged_rounds(context, handshake)

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # its traceback would keep the callback alive
            self._end(Phase.ENDED)
            raise

    def _end(self, phase: Phase) -> None:
        self.phase, participants = phase, list(self.participants.values())
        touched = set[int]().union(*(each.touched for each in participants))
        self._reached_wrappers().end(touched, self._keeps_graph)
        self.participants.clear()
        self._announced.clear()
        if phase is Phase.ENDED:
            self._schedules.clear()
        for participant in participants:
            participant.end()
        claims.sweep()

    # See Note [A pass that raises].

    def recover(self, hurried: bool) -> None:
        if self.phase in (Phase.RUNNING, Phase.FINISHING) and self.callback() is None:
            self._end(Phase.RAISED)
        if self.phase is Phase.RAISED:
            for context in in_order(self._schedules):
                schedule = self._schedules.pop(context)
                if not (context.monitor.failure or self._send_zeros(context, schedule, hurried)):
                    self._schedules[context] = schedule
            if not self._schedules:
                self.phase = Phase.ENDED

    def _send_zeros(self, context: CommContext, schedule: OrderedSchedule, hurried: bool) -> bool:
        self.await_peers(context, may_give_up=hurried)
        if context in self._pending:
            return False
        with context.monitor.propagating_errors("a backward pass"):
            try:
                schedule.abandon(lambda it: averagers_of(context)[it.number].broken_round())
            except torch.OutOfMemoryError:  # the loop has not yet let go of its graph
                if not hurried:
                    raise
                return False
        return True


_latest: BackwardPass | None = None


def current() -> BackwardPass | None:
    """The pass that is running, or that has raised since the last `recover`."""
    return _latest if _latest and _latest.phase in (Phase.RUNNING, Phase.FINISHING) else None


def running() -> BackwardPass:
    """For a hook, which may be the first of its pass."""
    global _latest
    recover()
    _latest = current() or BackwardPass()
    return _latest


def recover(hurried: bool = False) -> None:
    """Clears away a pass that raised. If ``hurried``, what cannot be sent now is left for later."""
    if _latest is not None and _latest.phase is not Phase.ENDED:
        _latest.recover(hurried)


@_torch.compiler.never_compile
def recover_before_raising() -> None:
    """Called when ``backward()`` is about to raise."""
    if (backward := current()) is None or _torch.autograd.running_task() != -1:
        return
    if backward._schedules:
        deadline = time.monotonic() + _RELEASE_SECONDS
        while backward.callback() is not None and time.monotonic() < deadline:
            time.sleep(0.001)
        # The loop's own error comes first. The monitor keeps ours, for the next joint operation.
        with contextlib.suppress(RuntimeError):
            recover(hurried=True)


def is_averaging(averager: Averager) -> bool:
    """Whether the current pass has a round of that optimizer."""
    participant = _participant_of(averager)
    return participant is not None and participant.round is not None


def average_assigned(averager: Averager) -> None:
    """Averages outside a backward pass. All ranks call this together."""
    # DDP would not scale these for ranks that have joined.
    _finish_rounds([averager], None, divide_by_active=True)


def finish_flagged_rounds(context: CommContext, handshake: Handshake) -> None:
    everyone = averagers_of(context)
    _finish_rounds([everyone[number] for number in context.flagged(handshake.flags)], None)


def _finish_rounds(
    averagers: list[Averager], reports: bytes | None, divide_by_active: bool = False
) -> None:
    participants, rounds = list(map(_participant_of, averagers)), []
    for averager, participant in zip(averagers, participants):
        round_ = participant.take_round() if participant else None
        rounds.append(round_ := round_ or averager.open_missed_round(current() is not None))
        round_.is_last = averager.dropped_everywhere
        round_.divide_by_all &= not divide_by_active
    finish(rounds, reports)
    for averager, participant, round_ in zip(averagers, participants, rounds):
        if participant is not None:
            participant.note_averaged()
        averager.note(map(id, map(round_.params.tensors.__getitem__, round_.ours)), Origin.AVERAGED)


def _participant_of(averager: Averager) -> Participant | None:
    return _latest.participants.get(averager) if _latest else None


def _any_averages(context: CommContext) -> bool:
    everyone = averagers_of(context).values()
    return ddp.is_joining(context) or any(each.to_average(each.intents()) for each in everyone)
