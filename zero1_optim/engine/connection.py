"""What an optimizer has only while it has peers: its place in a team, its channel and its steps."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch
from .._registry import registry
from ..comm.all_gather import Gather
from ..comm.channel import Channel
from ..comm.context import Holding, enlist
from ..comm.control import Operation
from ..comm.transport.interface import nothing
from ..ddp import discovery
from ..ddp.overwritten import OverwrittenWeights
from ..gradients.backward import watch_for_errors
from ..gradients.round import Reducer, drain
from ..gradients.stand_in import abandon_gradients, make_gradients_plain
from ..gradients.store import GradientStore
from ..layout import modules
from ..layout.checksum import checksums
from ..layout.dtensors import locals_of
from ..layout.parameters import Groups, Layout, Parameters, Partition, listed
from . import agreement
from .stepper import Stepper

if TYPE_CHECKING:
    from .engine import Engine


class Connection:
    """A team's member. Unless one says otherwise, all ranks call each method together."""

    def __init__(self, engine: "Engine", group: dist.ProcessGroup) -> None:
        self._engine, self._options, self.averager = engine, engine.options, engine.averager
        timeout = self._options.timeout or _torch.group_timeout(group)
        self._context, number = enlist(group, self, timeout)
        self.channel = Channel(group, self._context, number, timeout)
        self.stepper = Stepper(self.averager, engine.local, engine.overlap)
        self.overwritten = OverwrittenWeights(self.channel.ranks)
        self._wrapped: set[int] = set()  # by id(), the parameters that a wrapper has had
        self._looked: object = None  # what `select` had last seen
        if not engine.unsharded:
            engine.local.shard.serve(self.channel)

    @property
    def closed(self) -> bool:
        return self._engine.closed

    # Laying out.

    def select(self, groups: Groups) -> set[int] | None:
        """The parameters to shard, by id(), or None for all. Any rank may call this alone."""
        keys = set(map(id, listed(groups)))
        found = discovery.replicas(keys, self.channel.ranks)
        # Ranks collect a wrapper at different times, so its end must change nothing.
        return (
            found
            if found is None and not self._wrapped
            else (found or set()) | self._wrapped & keys
        )

    def lay_out(self, share_weights: bool) -> None:
        engine, channel, old = self._engine, self.channel, self.averager.reducer
        params = Parameters(engine.groups, only := self.select(engine.groups))
        self._wrapped = only or set()
        self._looked = registry.wrappers_made, list(map(id, params.left_out()))
        live = modules.live_modules()
        params.names = agreement.find_names(params, live)
        agreement.check_replicated(params, live, channel.ranks)
        unsynced = _not_synced_by_ddp(params) if share_weights else []
        uncopied = len(params) - len(unsynced) if share_weights else 0
        agreement.check_setup(channel, engine.inner_class, self._options, params, uncopied)
        if old is None:
            channel.divide(self._options.shard_size)
        engine.partition = self._agree_on_partition()
        layout = Layout.make(params, self._options, engine.partition, channel.topology)
        with channel.propagating_errors("the planning of the shards"):
            self.fetch_gradients()
            self._connect(params)
            self._share_weights(unsynced, revocably=only is None)
            engine.local.move_to(engine.whole_layout(params) if engine.unsharded else layout)
        store = GradientStore(layout, self._options, channel)
        reducer = self.averager.reducer = Reducer(store, self._options, channel)
        self.stepper.lay_out(reducer)
        if old is not None:
            reducer.divide_by_all = old.divide_by_all
            old.store.close()

    def _agree_on_partition(self) -> Partition:
        engine = self._engine
        mine = engine.run_on_all(Operation.REPAIR, partial(engine.choose_partition, engine.groups))
        needs_whole = bytes(not cut for cut in mine.by_elements)
        anywhere = self.channel.bitwise_or(needs_whole, "the planning of the shards")
        return mine._replace(by_elements=tuple(not whole for whole in anywhere))

    def admit(self, added: Groups) -> Parameters:
        """Checks the parameters of new groups. Returns those to shard, with rank 0's values."""
        engine, channel = self._engine, self.channel
        keys = {*map(id, listed(added)), *itertools.islice(engine.params.numbers, 1)}
        only = discovery.replicas(keys, channel.ranks)
        params = Parameters(added, set() if only is None and self._wrapped else only)
        unsynced = _not_synced_by_ddp(params)
        uncopied = len(params) - len(unsynced)
        agreement.check_setup(channel, engine.inner_class, self._options, params, uncopied)
        with channel.propagating_errors(Operation.ADD_GROUP.value):
            self._connect(params)
            self._share_weights(unsynced, revocably=only is None and not self.stepper.steps)
        return params

    def _connect(self, params: Parameters) -> None:
        nbytes = params.trainable_bytes()
        largest = min(
            self._options.bucket_bytes(len(self.channel.topology.sharing), nbytes), nbytes
        )
        for device in dict.fromkeys(params.devices):
            if device.type != "meta":
                self.channel.connect(device, largest, self.averager.all_reduces)
                if device.type != "cpu":
                    watch_for_errors()

    def _share_weights(self, tensors: list[Tensor], revocably: bool) -> None:
        """Copies rank 0's weights to all, as DDP does when it is built."""
        if not tensors:
            return
        control, awaited = self.channel.control, "the comparison of the ranks' weights"
        mine = b"".join(n.to_bytes(8, "little", signed=True) for n in checksums(locals_of(tensors)))
        first = control.bitwise_or(mine if self.channel.rank == 0 else bytes(len(mine)), awaited)
        differs = [mine[at : at + 8] != first[at : at + 8] for at in range(0, len(mine), 8)]
        own = locals_of(itertools.compress(tensors, differs)) if revocably else []
        values = [tensor.detach().to("cpu", copy=True) for tensor in own]
        anywhere = itertools.compress(tensors, control.bitwise_or(bytes(differs), awaited))
        params = Parameters([{"params": list(anywhere)}])
        layout = Layout.make(params, self._options, None, self.channel.topology)
        for device in dict.fromkeys(params.devices):
            for transport in self.channel.broadcasters(device):
                gather = Gather(layout, 2 * layout.bucket_bytes)
                with torch.no_grad():
                    for bucket in layout.plan.buckets:
                        if layout.device(bucket) == device:
                            gather.share([bucket._replace(owner=0)], transport)
                    gather.finish_all()
        self.overwritten.keep(own, values, list(map(id, tensors)))

    def fetch_gradients(self) -> None:
        """Returns when all ranks have theirs: a collective started sooner could stall answers."""
        if self.averager.reducer is not None:
            make_gradients_plain(self.averager.reducer.store)
            self.channel.bitwise_or(b"\0", "the last reading of the gradients")

    # Repairing, after a parameter has changed or a backward pass has raised.

    def request_repairs(self, keep_up: bool) -> None:
        """Any rank may call this alone. The others repair at whichever meeting they come to."""
        if self._to_repair(keep_up):
            if registry.backward is not None:
                registry.backward.await_peers(self._context)  # meetings go in order, and may repair
            if numbers := self._to_repair(keep_up):
                self.channel.control.request_repair(numbers)

    def _to_repair(self, keep_up: bool) -> list[int]:
        """Other optimizers count too, as a backward pass may finish their rounds with ours."""
        members: Any = self._context.members.copy().items()
        others = [n for n, m in members if m.averager.broken or (keep_up and m.has_grown)]
        return others + [self.channel.number] * (keep_up and self._stale())

    @property
    def has_grown(self) -> bool:
        return self._engine.grown and registry.backward is not None and not self.closed

    def _stale(self) -> bool:
        engine, reducer = self._engine, self.averager.reducer
        params = engine.params
        if not reducer or engine.grown or reducer.store.layout.params is not params:
            return True
        if params.changed() or not engine.partitioner.still_holds(engine.partition, engine.groups):
            return True
        now = registry.wrappers_made, list(map(id, params.left_out()))
        if now != self._looked:
            only = self.select(engine.groups)
            if only is not None and only != params.numbers.keys():
                return True
            self._wrapped = only or set()
            if params.is_partial and not engine.inner_class.elementwise:
                return True  # its inner optimizer was built over the old ones
            self._looked = now
        return False

    def repair(self, members: list["Connection"]) -> None:
        control, monitor = self.channel.control, self.channel.monitor
        facts = [
            (m.averager.broken, m.averager.round, m._stale(), not m.averager.dropped)
            for m in members
        ]
        union = control.bitwise_or(
            bytes(map(bool, itertools.chain(*facts))), Operation.REPAIR.value
        )
        broken, running, stale, wanted = (
            {*itertools.compress(members, union[i::4])} for i in range(4)
        )
        if broken & running:
            raise monitor.fail(
                "a backward pass raised on some ranks after their first gradient, while others "
                "went on or never got that far, so their gradients cannot be paired up; restart "
                "from a checkpoint"
            )
        with monitor.propagating_errors(Operation.REPAIR.value):
            drain([member.averager.broken_round() for member in members if member in broken])
        for member in members:
            if member in stale:
                if member not in wanted:  # so its state may be gone
                    member._engine.discard_state()
                member._engine.lay_out()

    def begin_following(self) -> None:
        """Under Join, the shard will hold other ranks' gradients, of which DDP gives this none."""
        self._engine.overlap.drain_pending_gathers()
        if self.averager.reducer is not None:
            abandon_gradients(self.averager.reducer.store)

    # Ending.

    def close(self, orderly: bool) -> None:
        context = self._context
        orderly = orderly and context.monitor.failure is None
        try:
            if orderly:
                self._engine.handshake(Operation.CLOSE)
                self._engine.local.let_go(orderly=True)
                self.fetch_gradients()
                others = [
                    member for member in context.members.copy().values() if member is not self
                ]
                context.communicators.destroy(not all(member.closed for member in others))
        finally:
            self._engine.retire()
        if orderly or context.monitor.failure is not None:
            context.await_release(self.channel.number)

    def drop_state(self) -> None:
        """For this rank alone. The team calls `release_state` once all have dropped it."""
        self._context.drop(self.channel.number, Holding.STATE)

    def drop(self, weights_arriving: bool) -> None:
        """Likewise for `release`, and then for the gradients."""
        context, number = self._context, self.channel.number
        context.drop(number, Holding.MEMBERSHIP, self.channel.idle() if weights_arriving else None)
        drop_gradients = partial(context.drop, number, Holding.GRADIENTS)
        if self.averager.reducer is None:
            drop_gradients()
        else:
            self.averager.reducer.store.outlive_optimizer(drop_gradients)

    def release_state(self) -> None:
        self.channel.withdraw(self._engine.local.shard.service.name)
        if self._engine.has_let_go:  # else the process is exiting
            self._engine.local.release()

    def release(self) -> Callable[[], None]:
        self.channel.close()
        reducer = self.averager.reducer
        if self.closed:
            self.averager.reducer = None
            vars(self).pop("stepper", None)
        return nothing if reducer is None else partial(reducer.store.close, withdraw=True)


def _not_synced_by_ddp(params: Parameters) -> list[Tensor]:
    """A layer that is added inside a wrapped module counts as such."""
    wrappers = discovery.wrappers(params.numbers)
    covered = set[int]().union(*(wrapper.covered for wrapper in wrappers))
    inside = set[int]().union(*(wrapper.inside for wrapper in wrappers))
    return [p for p in params.tensors if id(p) not in (covered if p.requires_grad else inside)]
