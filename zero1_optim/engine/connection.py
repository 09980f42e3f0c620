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
from ..gradients import modules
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
        engine.local.serve(self.channel)

    @property
    def closed(self) -> bool:
        return self._engine.closed

    # Laying out.

    def lay_out(self, params: Parameters, share_from: int | None) -> None:
        engine, channel, old = self._engine, self.channel, self.averager.reducer
        params.check_separate()
        live = modules.live_modules()
        params.names = agreement.find_names(params, live)
        agreement.check_replicated(params, live, channel.monitor.ranks)
        first = self.stepper.steps == 0
        agreement.check_setup(channel, engine.inner_class, self._options, params, first)
        if share_from is not None:
            agreement.check_ignored(channel, params, live, share_from)
        if old is None:
            channel.divide(self._options.shard_size)
        layout = Layout.make(params, self._options, engine.partition, channel.topology)
        with channel.monitor.together("the planning of the shards"):
            self._fetch_gradients()
            for device in dict.fromkeys(params.devices):
                if device.type != "meta":
                    channel.connect(self._group(), device, self._options.grad_sync == "all_reduce")
            if share_from is not None:
                self._share_weights(layout, share_from)
            engine.local.move_to(layout)
        store = GradientStore(layout, self._options, channel)
        reducer = self.averager.reducer = Reducer(store, self._options, channel)
        self.stepper.lay_out(reducer)
        if old is not None:
            reducer.divide_by_all = old.divide_by_all
            old.store.close()

    def _share_weights(self, layout: Layout, first: int) -> None:
        """Copies rank 0's weights to all, from one parameter on, as DDP does when it is built."""
        for device in dict.fromkeys(layout.params.devices):
            for transport in self.channel.broadcasters(device) if device.type != "meta" else ():
                gather = Gather(layout, 2 * layout.bucket_bytes)
                with torch.no_grad():
                    for bucket in layout.plan.buckets:
                        new = any(span.param >= first for span in bucket.spans)
                        if new and layout.device(bucket) == device:
                            gather.share([bucket._replace(owner=0)], transport)
                    gather.finish_all()

    def _fetch_gradients(self) -> None:
        """Returns when all ranks have theirs: a collective started sooner could stall answers."""
        if self.averager.reducer is not None:
            make_gradients_plain(self.averager.reducer.store)
            self.channel.gate.union(b"\0", "the last reading of the gradients")

    # Repairing, after a parameter has changed or a backward pass has raised.

    def request_repairs(self) -> None:
        """Any rank may call this alone. The others repair at whichever meeting they come to."""
        if self._to_repair():
            if registry.backward is not None:
                registry.backward.await_peers(self._team)  # meetings go in order, and may repair
            if numbers := self._to_repair():
                self.channel.gate.request_repair(numbers)

    def _to_repair(self) -> list[int]:
        """Another optimizer's broken round counts too, as it lies on the same communicator."""
        broken = [number for number, m in self._team.members.copy().items() if m.averager.broken]
        return broken + [self.channel.number] * self._stale()

    def _stale(self) -> bool:
        return self.averager.reducer is None or self._engine.params.changed()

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
