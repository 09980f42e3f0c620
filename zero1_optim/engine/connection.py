"""An optimizer's membership in the context of its process group.

A rank whose backward pass never reaches an optimizer cannot know that it needs a new layout, or
that a pass has raised. So a rank that does know asks for a *repair*, which all ranks make at
whichever handshake they come to next. The context also says when the peers need nothing more.
"""

import itertools
from collections.abc import Callable
from functools import partial

import torch.distributed as dist

from .. import _torch
from ..comm.context import Holding, enlist
from ..comm.control import Handshake, Operation
from ..comm.peer_channel import PeerChannel
from ..comm.transport.interface import nothing
from ..gradients import backward
from ..gradients.round import drain
from ..gradients.stand_in import abandon_gradients
from .planner import Planner


class Connection:
    def __init__(self, planner: Planner, group: dist.ProcessGroup) -> None:
        self._planner, self._averager, self._local = planner, planner.averager, planner.local
        self.closed = False
        self._state_dropped = False  # else it is released only as the process exits
        timeout = self._local.options.timeout or _torch.groups.group_timeout(group)
        self._context, number = enlist(group, self, timeout)
        self.channel = PeerChannel(group, self._context, number, timeout)
        self._averager.connect(self.channel)
        planner.connect(self.channel)

    @property
    def serves_state(self) -> bool:
        return self._planner.is_sharded and not (self.closed or self._averager.dropped)

    def _members(self) -> dict[int, "Connection"]:
        members = self._context.members.copy().items()
        return {number: member for number, member in members if isinstance(member, Connection)}

    # Repairing, after a parameter has changed or a backward pass has raised.

    def request_repairs(self, keep_up: bool) -> None:
        """Any rank may call this alone."""
        if self._to_repair(keep_up):
            if (running := backward.current()) is not None:
                running.await_peers(self._context)  # handshakes go in order, and may repair
            if numbers := self._to_repair(keep_up):
                self.channel.control.request_repair(numbers)

    def _to_repair(self, keep_up: bool) -> list[int]:
        """Other optimizers count too, as a backward pass may finish their rounds with ours."""
        in_pass = keep_up and backward.current() is not None
        others = [
            number
            for number, member in self._members().items()
            if member._averager.broken or (in_pass and member._planner.grown and not member.closed)
        ]
        return others + [self.channel.number] * (keep_up and self._planner.is_stale())

    def repair(self, numbers: list[int]) -> None:
        members, awaited = list(map(self._members().__getitem__, numbers)), Operation.REPAIR.value
        facts = self.channel.anywhere(itertools.chain(*(m._facts() for m in members)), awaited)
        broken, running, stale, wanted = (
            list(itertools.compress(members, facts[at::4])) for at in range(4)
        )
        if set(broken) & set(running):
            raise self.channel.monitor.fail(
                "a backward pass raised on some ranks after their first gradient, while others "
                "went on or never got that far, so their gradients cannot be paired up; restart "
                "from a checkpoint"
            )
        with self.channel.propagating_errors(awaited):
            drain([member._averager.broken_round() for member in broken])
        for member in broken:
            member._averager.broken = None
        for member in stale:
            if member not in wanted:  # so its state may be gone
                member._planner.discard_state()
            member._planner.lay_out()

    def _facts(self) -> tuple[object, ...]:
        averager, stale = self._averager, self._planner.is_stale()
        return averager.broken, backward.is_averaging(averager), stale, not averager.dropped

    # Under Join.

    def begin_following(self) -> None:
        """The shard will hold other ranks' gradients, of which DDP gives this one none."""
        self._planner.overlap.drain_pending_gathers()
        if self._averager.reducer is not None:
            abandon_gradients(self._averager.reducer.store)

    def follow(self, handshake: Handshake) -> None:
        if handshake.operation is Operation.STEP:
            assert self._planner.stepper is not None
            self._planner.stepper.follow(handshake)
        else:
            backward.finish_flagged_rounds(self._context, handshake)

    # Ending. Each rank drops what it holds, and the context releases that once all have.

    def destroy_communicators(self) -> None:
        """Unless another optimizer needs them. All ranks call this together."""
        others = [member for member in self._members().values() if member is not self]
        self._context.communicators.destroy(not all(member.closed for member in others))

    def drop_state(self) -> None:
        self._state_dropped = True
        self._context.drop(self.channel.number, Holding.STATE)

    def drop(self, weights_arriving: bool) -> None:
        context, number = self._context, self.channel.number
        context.drop(number, Holding.MEMBERSHIP, self.channel.idle() if weights_arriving else None)
        drop_gradients = partial(context.drop, number, Holding.GRADIENTS)
        if self._averager.reducer is None:
            drop_gradients()
        else:
            self._averager.reducer.store.outlive_optimizer(drop_gradients)

    def await_release(self) -> None:
        self._context.await_release(self.channel.number)

    def release_state(self) -> None:
        self.channel.withdraw(self._local.shard.service.name)
        if self._state_dropped:
            self._local.release()

    def release(self) -> Callable[[], None]:
        self.channel.close()
        self._averager.disconnect(self.channel)
        reducer = self._averager.reducer
        if self.closed:
            self._averager.reducer = self._averager.broken = self._planner.stepper = None
        return nothing if reducer is None else partial(reducer.store.close, withdraw=True)
