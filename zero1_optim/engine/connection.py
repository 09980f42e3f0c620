"""What an optimizer has only while it has peers: its place in a team, its channel and its steps."""

import itertools
import weakref
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from .. import _torch
from .._registry import registry
from ..comm.channel import Channel
from ..comm.gate import Point
from ..comm.team import enlist
from ..gradients import ddp, modules
from ..gradients.round import Reducer, drain
from ..gradients.stand_in import abandon_gradients, make_gradients_plain
from ..gradients.store import GradientStore
from ..layout.parameters import Layout, Parameters
from ..update.gather import Gather
from . import agreement
from .stepper import Stepper

if TYPE_CHECKING:
    from .engine import Engine


class Connection:
    """A team's member. Unless one says otherwise, all ranks call each method together."""

    def __init__(self, engine: "Engine", group: dist.ProcessGroup) -> None:
        self._engine, self._options, self.averager = engine, engine.options, engine.averager
        self._group: Any = weakref.ref(group)  # so that the user can destroy it
        timeout = self._options.timeout or _torch.group_timeout(group)
        self._team, number = enlist(group, self, timeout)
        self.channel = Channel(self._team, number, timeout)
        self.stepper = Stepper(self.averager, engine.local, engine.overlap)
        engine.local.shard.serve(self.channel)

    @property
    def closed(self) -> bool:
        return self._engine.closed

    # Laying out.

    def lay_out(self, params: Parameters, share_weights: bool) -> None:
        engine, channel, old = self._engine, self.channel, self.averager.reducer
        params.check_separate()
        live = modules.live_modules()
        params.names = agreement.find_names(params, live)
        agreement.check_replicated(params, live, channel.monitor.ranks)
        first = self.stepper.steps == 0
        agreement.check_setup(channel, engine.inner_class, self._options, params, first)
        if share_weights:
            agreement.check_ignored(channel, params, live)
        if old is None:
            channel.divide(self._options.shard_size)
        layout = Layout.make(params, self._options, engine.partition, channel.topology)
        with channel.monitor.together("the planning of the shards"):
            self._fetch_gradients()
            self._connect(params)
            if share_weights:
                self._share_weights(layout)
            engine.local.move_to(layout)
        store = GradientStore(layout, self._options, channel)
        reducer = self.averager.reducer = Reducer(store, self._options, channel)
        self.stepper.lay_out(reducer)
        if old is not None:
            reducer.divide_by_all = old.divide_by_all
            old.store.close()

    def admit(self, params: Parameters) -> None:
        """Checks the parameters of a new group, and gives them rank 0's values."""
        engine, channel = self._engine, self.channel
        params.check_separate()
        first = self.stepper.steps == 0
        agreement.check_setup(channel, engine.inner_class, self._options, params, first)
        wrapped = [wrapper.ddp() for wrapper in ddp.wrappers(params.numbers)]
        agreement.check_ignored(channel, params, wrapped)
        with channel.monitor.together(Point.ADD_GROUP.value):
            self._connect(params)
            self._share_weights(Layout.make(params, self._options, "elements", channel.topology))

    def _connect(self, params: Parameters) -> None:
        for device in dict.fromkeys(params.devices):
            if device.type != "meta":
                self.channel.connect(self._group(), device, self._options.grad_sync == "all_reduce")

    def _share_weights(self, layout: Layout) -> None:
        """Copies rank 0's weights to all, as DDP does when it is built."""
        for device in dict.fromkeys(layout.params.devices):
            for transport in self.channel.broadcasters(device) if device.type != "meta" else ():
                gather = Gather(layout, 2 * layout.bucket_bytes)
                with torch.no_grad():
                    for bucket in layout.plan.buckets:
                        if layout.device(bucket) == device:
                            gather.share([bucket._replace(owner=0)], transport)
                    gather.finish_all()

    def _fetch_gradients(self) -> None:
        """Returns when all ranks have theirs: a collective started sooner could stall answers."""
        if self.averager.reducer is not None:
            make_gradients_plain(self.averager.reducer.store)
            self.channel.gate.union(b"\0", "the last reading of the gradients")

    # Repairing, after a parameter has changed or a backward pass has raised.

    def request_repairs(self, keep_up: bool) -> None:
        """Any rank may call this alone. The others repair at whichever meeting they come to."""
        if self._to_repair(keep_up):
            if registry.backward is not None:
                registry.backward.await_peers(self._team)  # meetings go in order, and may repair
            if numbers := self._to_repair(keep_up):
                self.channel.gate.request_repair(numbers)

    def _to_repair(self, keep_up: bool) -> list[int]:
        """Other optimizers count too, as a backward pass may finish their rounds with ours."""
        members: Any = self._team.members.copy().items()
        others = [n for n, m in members if m.averager.broken or (keep_up and m.has_grown)]
        return others + [self.channel.number] * (keep_up and self._stale())

    @property
    def has_grown(self) -> bool:
        return self._engine.grown and registry.backward is not None and not self.closed

    def _stale(self) -> bool:
        return self.averager.reducer is None or self._engine.grown or self._engine.params.changed()

    def repair(self, members: list["Connection"]) -> None:
        gate, monitor = self.channel.gate, self.channel.monitor
        mine = [bool(x) for m in members for x in (m.averager.broken, m.averager.round, m._stale())]
        union = gate.union(bytes(mine), Point.REPAIR.value)
        broken, running, stale = ({*itertools.compress(members, union[i::3])} for i in range(3))
        if broken & running:
            raise monitor.fail(
                "a backward pass raised on some ranks after their first gradient, while others "
                "went on or never got that far, so their gradients cannot be paired up; restart "
                "from a checkpoint"
            )
        with monitor.together(Point.REPAIR.value):
            drain([member.averager.broken_round() for member in members if member in broken])
        for member in members:
            if member in stale:
                member._engine.lay_out()

    def begin_following(self) -> None:
        """Under Join, the shard will hold other ranks' gradients, of which DDP gives this none."""
        self._engine.overlap.settle()
        if self.averager.reducer is not None:
            abandon_gradients(self.averager.reducer.store)

    # Ending.

    def close(self, orderly: bool) -> None:
        team = self._team
        orderly = orderly and team.monitor.failure is None
        try:
            if orderly:
                self._engine.meet(Point.CLOSE)
                self._engine.local.let_go(orderly=True)
                self._fetch_gradients()
                others = [member for member in team.members.copy().values() if member is not self]
                team.communicators.destroy(not all(member.closed for member in others))
        finally:
            self._engine.retire()
        if orderly or team.monitor.failure is not None:
            team.await_release(self.channel.number)

    def drop(self, weights_arriving: bool) -> None:
        """For this rank alone. The team calls `release` once all have dropped the optimizer."""
        self._team.drop(self.channel.number, self.channel.idle() if weights_arriving else None)

    def release(self) -> None:
        self.channel.close()
        if self.averager.reducer is not None:
            self.averager.reducer.store.close()
        if self.closed:  # else the process is exiting
            self._engine.local.release()
            self.averager.reducer = None
            vars(self).pop("stepper", None)
