"""What is sharded, and under which layout, as the model changes.

A loop may cast, move, add or wrap parameters at any time, and tells us nothing. `Planner.is_stale`
notices that in a few list comparisons, and `Planner.lay_out` makes a new plan and moves the state
to its new owners. What cannot be sharded ends in `Planner.leave_sharding`.
"""

import itertools
from functools import partial

import torch

from .. import _torch, ddp
from ..comm.channel import ALONE, Channel
from ..comm.control import Operation
from ..comm.peer_channel import PeerChannel
from ..gradients import backward, claims
from ..gradients.averager import Averager
from ..gradients.reducer import Reducer
from ..gradients.stand_in import make_gradients_plain
from ..gradients.store import GradientStore
from ..layout import modules
from ..layout.notice import notify_not_sharded, notify_plain
from ..layout.parameters import Groups, Layout, Parameters, Partition, listed
from ..state.local_state import LocalState
from ..update.inner.partition import Partitioner
from ..update.overlap.overlap import Overlap
from . import agreement
from .broadcast import broadcast_weights
from .stepper import Stepper

_PLANNING = "the planning of the shards"


class Planner:
    """Unless one says otherwise, all ranks call each method together."""

    def __init__(self, local: LocalState, averager: Averager, overlap: Overlap) -> None:
        self.local, self.averager, self.overlap = local, averager, overlap
        self._inner_class, self._options = local.inner_class, local.options
        self.unsharded = self._inner_class.obstacle(local.groups)  # why each rank has all state
        if self.unsharded and self._options.updates_copies(listed(local.groups)):
            raise ValueError(f"{self._inner_class.name} cannot be sharded: {self.unsharded}")
        self._partitioner = Partitioner(self._inner_class, self._options.partition)
        self.partition = self.choose_partition(local.groups)
        self.channel: Channel = ALONE
        self.stepper: Stepper | None = None  # for the present layout, once there are peers
        self.grown = False  # whether groups were added that the layout does not have yet
        self.overwritten = ddp.OverwrittenWeights(ALONE.ranks)
        self._wrapped: set[int] = set()  # by id(), the parameters that a wrapper has had
        self._looked: object = None  # what `_select` had last seen
        self._told_of_own = False

    @property
    def params(self) -> Parameters:
        return self.local.layout.params

    @property
    def is_sharded(self) -> bool:
        return self.channel.size > 1 and not self.unsharded

    def connect(self, channel: PeerChannel) -> None:
        self.channel, self.overwritten = channel, ddp.OverwrittenWeights(channel.ranks)
        if not self.unsharded:
            self.local.shard.serve(channel)

    # Noticing a change. Any rank may call these alone.

    def is_stale(self) -> bool:
        """For an optimizer that has peers."""
        params, reducer, groups = self.params, self.averager.reducer, self.local.groups
        if not reducer or self.grown or reducer.store.layout.params is not params:
            return True
        if params.changed() or not self._partitioner.still_holds(self.partition, groups):
            return True
        now = ddp.wrappers_made(), list(map(id, params.left_out()))
        if now != self._looked:
            only = self._select()
            if only is not None and only != params.numbers.keys():
                return True
            self._wrapped = only or set()
            if params.is_partial and not self._inner_class.elementwise:
                return True  # its inner optimizer was built over the old ones
            self._looked = now
        return False

    def choose_partition(self, groups: Groups) -> Partition:
        if self._inner_class.obstacle(groups):
            return Partition((False,) * len(groups))
        return self._partitioner.choose(groups)

    def _select(self) -> set[int] | None:
        """The parameters to shard, by id(), or None for all."""
        if self.channel.size == 1:
            return None
        keys = set(map(id, listed(self.local.groups)))
        found = ddp.replicas(keys, self.channel.ranks)
        # Ranks collect a wrapper at different times, so its end must change nothing.
        if found is None and not self._wrapped:
            return None
        return (found or set()) | self._wrapped & keys

    # Laying out.

    @torch.inference_mode(False)  # what it makes must be writable in any mode
    def lay_out(self, share_weights: bool = False) -> None:
        self.grown = False
        if isinstance(self.channel, PeerChannel):
            self._lay_out_over(self.channel, share_weights)
        else:
            self.lay_out_whole()
        if self.is_sharded:
            self._look_for_obstacles()
        self.claim()

    @torch.inference_mode(False)
    def lay_out_whole(self) -> None:
        """For state that is not sharded. Any rank may call this alone."""
        self._inner_class.regroup(self.local.groups)
        self.local.move_to(self._whole(Parameters(self.local.groups, self._select())))

    def _whole(self, params: Parameters) -> Layout:
        return Layout.whole(params, self._options.bucket_bytes(1))

    def _lay_out_over(self, channel: PeerChannel, share_weights: bool) -> None:
        options, old = self._options, self.averager.reducer
        self._inner_class.regroup(self.local.groups)
        params = Parameters(self.local.groups, only := self._select())
        self._wrapped = only or set()
        self._looked = ddp.wrappers_made(), list(map(id, params.left_out()))
        live = modules.live_modules()
        params.names = agreement.find_names(params, live)
        agreement.check_replicated(params, live, channel.ranks)
        unsynced = ddp.not_synced(params.tensors) if share_weights else []
        uncopied = len(params) - len(unsynced) if share_weights else 0
        agreement.check_setup(channel, self._inner_class, options, params, uncopied)
        if old is None:
            channel.divide(options.shard_size)
        self.partition = self._agree_on_partition()
        layout = Layout.make(params, options, self.partition, channel.topology)
        with channel.propagating_errors(_PLANNING):
            self.fetch_gradients()
            self._connect_devices(channel, params)
            broadcast_weights(
                channel, options, unsynced, self.overwritten if only is None else None
            )
            self.local.move_to(self._whole(params) if self.unsharded else layout)
        self.averager.reducer = Reducer(GradientStore(layout, options, channel), options, channel)
        steps = self.stepper.steps if self.stepper else 0
        self.stepper = Stepper(self.averager, self.local, self.overlap, steps)
        if old is not None:
            old.store.close()

    def _agree_on_partition(self) -> Partition:
        choose = partial(self.choose_partition, self.local.groups)
        sharers = self.local.shard.channel
        mine = sharers.run_on_all(choose, Operation.REPAIR.value)
        needs_whole = self.channel.anywhere((not cut for cut in mine.by_elements), _PLANNING)
        return mine._replace(by_elements=tuple(not whole for whole in needs_whole))

    def _connect_devices(self, channel: PeerChannel, params: Parameters) -> None:
        nbytes = params.trainable_bytes()
        largest = min(self._options.bucket_bytes(len(channel.topology.sharing), nbytes), nbytes)
        for device in dict.fromkeys(params.devices):
            if device.type != "meta":
                channel.connect(device, largest, self.averager.all_reduces)
        _torch.autograd.watch_backward()
        if not params.on_cpu:
            _torch.autograd.on_backward_error(backward.recover_before_raising)

    def admit(self, added: Parameters) -> None:
        """Takes in new groups. The new plan waits for the next backward pass or step."""
        obstacle = self._inner_class.obstacle(added.groups)
        if isinstance(self.channel, PeerChannel):
            added = self._check_and_broadcast(self.channel, added.groups)
        if obstacle and self.is_sharded:
            self.leave_sharding(obstacle)
        self.unsharded = self.unsharded or obstacle
        if not self.averager.resigned:
            claims.claim_more(self.averager, added.tensors)
        self.grown = True

    def _check_and_broadcast(self, channel: PeerChannel, added: Groups) -> Parameters:
        """Returns those of the parameters that are to be sharded."""
        keys = {*map(id, listed(added)), *itertools.islice(self.params.numbers, 1)}
        only = ddp.replicas(keys, channel.ranks)
        params = Parameters(added, set() if only is None and self._wrapped else only)
        unsynced = ddp.not_synced(params.tensors)
        uncopied = len(params) - len(unsynced)
        agreement.check_setup(channel, self._inner_class, self._options, params, uncopied)
        revocable = only is None and not (self.stepper and self.stepper.steps)
        with channel.propagating_errors(Operation.ADD_GROUP.value):
            self._connect_devices(channel, params)
            kept = self.overwritten if revocable else None
            broadcast_weights(channel, self._options, unsynced, kept)
        return params

    def claim(self) -> None:
        """Takes the parameters' hooks, unless a wrapper is to average. For one rank alone too."""
        averager = self.averager
        if self.unsharded and self.channel.size > 1:
            averager.resigned |= ddp.is_wrapped(self.params.numbers)
            averager.all_reduces |= not averager.resigned
        if averager.resigned:
            claims.sweep()
        else:
            claims.claim(averager)

    def fetch_gradients(self) -> None:
        """Returns when all ranks have theirs: a collective started sooner could stall answers."""
        if self.averager.reducer is not None:
            make_gradients_plain(self.averager.reducer.store)
            self.channel.barrier("the last reading of the gradients")

    # What cannot be sharded.

    def _look_for_obstacles(self) -> None:
        own = [param for param in self.params.left_out() if param.requires_grad]
        remedy = "put them into the wrapped module, or give them an optimizer of their own"
        if obstacle := self.params.shared_memory() or modules.renormalized(self.params):
            self.leave_sharding(obstacle)
        elif own and self._inner_class.sums_over_model(self.local.groups):
            self.leave_sharding(f"its step sums over tensors that are each rank's own; {remedy}")
        elif own and not self._told_of_own:
            self._told_of_own = True
            notify_not_sharded(
                f"{self._inner_class.name} leaves {len(own)} of its tensors to each rank, the "
                f"first of shape {tuple(own[0].shape)}, as no DistributedDataParallel wrapper "
                "averages them. Every rank keeps all of their state. To average and shard them, "
                + remedy
            )

    def leave_sharding(self, reason: str) -> None:
        """Gathers the state, and goes on as the plain optimizer."""
        assert self.averager.reducer is not None
        notify_plain(self._inner_class.name, reason)
        with self.channel.propagating_errors("the gathering of the optimizer's state"):
            if _torch.autograd.running_task() == -1:
                self.fetch_gradients()
                self.averager.reducer.store.free()
            self.local.unshard()
        self.unsharded = reason
        self.claim()

    def discard_state(self) -> None:
        """Of an optimizer that all ranks have dropped, but which still averages for a wrapper."""
        self.local.unshard(keep=False)
        self.unsharded = "it has been dropped"
