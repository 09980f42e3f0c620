"""When a complete bucket is sent, and how many may be in flight.

Note [Launch order]
    Ranks match collectives by position, and collectives on two communicators can deadlock unless
    every rank launches them in one order. On an accelerator, what is launched when must therefore
    follow from the graph and from byte counts alone, never from what has arrived. CPU messages
    have tags of their own and no such limit.
"""

from collections.abc import Callable, Iterable

from torch import Tensor

from .reducer import Reducer
from .round import Round, Schedule, catch_up

_PATIENCE_SECONDS = 2.0


class EagerSchedule(Schedule):
    """For one round on the CPU: each wave is sent as soon as those before it have been.

    Waiting for old buckets bounds the memory in flight. But a peer with another graph may send its
    share only after we have gone on, so the wait is limited, and skipped after one has run out.
    """

    def __init__(self, peers_began: Callable[[], bool]) -> None:
        super().__init__()
        self._peers_began = peers_began
        self._patient = True

    def add(self, round_: Round) -> None:
        self._patient = round_.reducer.impatient_rounds == 0
        round_.reducer.impatient_rounds = max(round_.reducer.impatient_rounds - 1, 0)

    def advance(self, round_: Round, busy: Tensor | None) -> None:
        count = round_.launched
        while round_.is_complete(count, busy):
            count += 1
        round_.launch_whole_waves(count)

    def flush(self, round_: Round) -> None:
        round_.launch_up_to(round_.needed())
        if self._patient:
            round_.reducer.backoff = 0

    def make_room(self, round_: Round, staying_bytes: int) -> None:
        reducer = round_.reducer
        while round_.in_flight:
            oldest = round_.in_flight[0][0]
            if not oldest.arrived(0):
                if not self._patient or round_.in_flight_bytes <= staying_bytes:
                    return
                if not (self._peers_began() and oldest.arrived(_PATIENCE_SECONDS)):
                    self._patient = False
                    reducer.impatient_rounds = reducer.backoff
                    reducer.backoff = 8 * reducer.backoff + 8
                    return
            round_.land_oldest()


class OrderedSchedule(Schedule):
    """For all of a context's rounds on an accelerator, which share one communicator.

    The buckets of the ``expected`` optimizers form one sequence, in the order in which rank 0 last
    completed them, and each is sent only after the one before it. Nothing is sent during backward
    unless ``same_graphs`` finds that all ranks reach the same parameters. Otherwise a bucket would
    come before a collective of the user's on one rank and after it on another. See Note [Launch
    order].
    """

    def __init__(self, expected: Iterable[Reducer], same_graphs: Callable[[], bool]) -> None:
        super().__init__()
        self._rounds: dict[Reducer, Round | None] = dict.fromkeys(expected)
        self._same_graphs = same_graphs
        self._cleared: bool | None = None

    def add(self, round_: Round) -> None:
        if round_.reducer in self._rounds:
            self._rounds[round_.reducer] = round_

    def advance(self, round_: Round, busy: Tensor | None) -> None:
        self._send_while(lambda next_: next_.is_complete(next_.launched, busy))

    def flush(self, round_: Round) -> None:
        needed = {r: r.needed() for r in self._rounds.values() if r is not None}
        self._cleared = self._cleared or None  # a rank that gave up asking has its answer by now
        self._send_while(lambda next_: next_.launched < needed[next_])

    def abandon(self, broken: Callable[[Reducer], Round]) -> None:
        """The pass has raised. Sends zeros for the rest, as a peer that got further waits for it.

        That peer's stream is stuck until then, and with it the host at its next synchronization.
        """
        if self._rounds and self._same_graphs():
            catch_up({round_: round_.abandon() for round_ in map(broken, self._rounds)})

    def _send_while(self, ready: Callable[[Round], bool]) -> None:
        while (round_ := self._next()) is not None and ready(round_):
            if self._cleared is None:
                self._cleared = self._same_graphs()
            if not self._cleared:
                return
            round_.launch_up_to(round_.launched + 1)

    def _next(self) -> Round | None:
        turns = {
            reducer.turn(round_.launched if round_ else 0): round_
            for reducer, round_ in self._rounds.items()
        }
        return turns[min(turns)] if turns else None
