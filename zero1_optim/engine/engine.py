"""Keeps one ShardedOptimizer in step with the process group and the model as they change."""

import contextlib
import enum
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from .. import _torch
from ..comm.channel import Channel
from ..comm.control import Operation
from ..ddp import discovery
from ..gradients import claims
from ..gradients.averager import Averager
from ..gradients.backward import BackwardPass
from ..gradients.stand_in import abandon_gradients
from ..layout import modules
from ..layout.notice import notify_not_sharded, notify_plain
from ..layout.options import Options
from ..layout.parameters import Groups, Layout, Parameters, Partition, listed
from ..state import state_dicts
from ..state.local_state import LocalState
from ..update.inner.inner_class import InnerClass
from ..update.inner.partition import Partitioner
from ..update.overlap.overlap import Overlap
from ..update.updater import State
from . import deferred_connect, interruptions, loss_scale
from .background_save import after_save, finish_save
from .connection import Connection
from .stepper import step_alone

T = TypeVar("T")


class Status(enum.Enum):
    NEW = enum.auto()  # there is no process group yet
    UNLAUNCHED = enum.auto()  # nor did a launcher start other ranks, so training alone is right
    ALONE = enum.auto()  # the process group has one rank
    CONNECTED = enum.auto()
    CLOSED = enum.auto()


_UNCONNECTED = (Status.NEW, Status.UNLAUNCHED)
# The joint operations of an optimizer that is not sharded.
_ALWAYS_JOINT = (
    Operation.ADD_GROUP,
    Operation.SAVE_CHECKPOINT,
    Operation.LOAD_CHECKPOINT,
    Operation.CLOSE,
)


class Engine:
    def __init__(
        self, inner_class: InnerClass, options: Options, groups: Groups, state: State
    ) -> None:
        _torch.check_supported()
        self.inner_class, self.options = inner_class, options
        inner_class.device_of = options.state_device
        self.unsharded = inner_class.obstacle(groups)  # why every rank has all of the state
        if self.unsharded and options.updates_copies(listed(groups)):
            raise ValueError(f"{inner_class.name} cannot be sharded: {self.unsharded}")
        self.partitioner = Partitioner(inner_class, options.partition)
        self.partition = self.choose_partition(groups)
        self.local = LocalState(inner_class, options, groups, state)
        self.averager = Averager(self, options)
        self.overlap = Overlap()
        self.status = Status.NEW
        self.torn: str | None = None  # the error that cut the last step short, in a lone process
        self.connection: Connection | None = None
        self.grown = False  # whether groups were added that the layout does not have yet
        self.notify_join: Callable[[], None] = lambda: None
        self.has_let_go = False  # of its state
        self._state_unused: Future[None] = Future()
        self._starts_alike = True  # whether it, or a wrapper, could make the ranks' weights equal
        self._told_of_own = False

    @property
    def groups(self) -> Groups:
        return self.local.groups

    @groups.setter
    def groups(self, groups: Groups) -> None:
        self.params.groups = groups

    @property
    def layout(self) -> Layout:
        return self.local.layout

    @property
    def params(self) -> Parameters:
        return self.local.layout.params

    @property
    def channel(self) -> Channel | None:
        return self.connection.channel if self.connection else None

    @property
    def sharers(self) -> Channel | None:
        """The channel, for as long as the state is sharded."""
        return None if self.unsharded else self.channel

    @property
    def closed(self) -> bool:
        return self.status is Status.CLOSED

    # Connecting.

    def start(self, connect: bool, share_weights: bool) -> None:
        claims.watch_ddp()
        claims.make_way(self.averager)
        claims.claim(self.averager)
        try:
            if connect and dist.is_initialized():
                deferred_connect.connect_all(share_weights=True)
                self._connect(share_weights)
            else:
                self.lay_out()
                if connect:
                    deferred_connect.wait_for_group(self)
        except BaseException:
            self.retire()
            raise

    def has_peers(self) -> bool:
        if self.connection is not None or dist.is_initialized():
            return self.status is not Status.ALONE
        if self.status is Status.NEW:
            deferred_connect.check_not_launched()
            self.status = Status.UNLAUNCHED
        return False

    def connect_late(self, share_weights: bool) -> None:
        if self.averager.hooks.params:  # else a newer optimizer has replaced this one
            self._starts_alike = share_weights
            self._connect(share_weights)

    def _connect(self, share_weights: bool) -> None:
        group = self.options.process_group or dist.group.WORLD
        assert group is not None
        if group.size() == 1:
            self.status = Status.ALONE
            claims.detach(self.averager)
        else:
            self.connection, self.status = Connection(self, group), Status.CONNECTED
            channel = self.connection.channel
            channel.control.handshake(Operation.BUILD, channel.number)
            if self.unsharded:
                notify_plain(self.inner_class.name, self.unsharded)
        self.lay_out(share_weights)

    # Keeping up with the model.

    def prepare(self, keep_up: bool = True) -> None:
        """All ranks call this before a joint operation."""
        self.check_open()
        BackwardPass.settle()
        if self.connection is not None:
            self.connection.stepper.settle()
        if self.status in _UNCONNECTED and dist.is_initialized():
            deferred_connect.connect_all(share_weights=False)  # a forward pass may have used them
            if self.status in _UNCONNECTED:
                self._starts_alike = False
                self._connect(share_weights=False)
        if self.connection is not None:
            self.connection.request_repairs(keep_up)
        elif keep_up and self._may_need_updater() and self.params.changed():
            self.lay_out()

    def _may_need_updater(self) -> bool:
        return bool(
            self.options.master_dtype or self.options.offload_state or self.params.distributed
        )

    @torch.inference_mode(False)  # what it makes must be writable in any mode
    def lay_out(self, share_weights: bool = False) -> None:
        """Makes a new plan."""
        self.grown = False
        self.inner_class.regroup(self.groups)
        if self.connection is None:
            self.local.move_to(self.whole_layout(Parameters(self.groups)))
        else:
            self.connection.lay_out(share_weights)
            if self.sharers is not None:
                self._look_for_obstacles()
        self._claim()

    def choose_partition(self, groups: Groups) -> Partition:
        if self.inner_class.obstacle(groups):
            return Partition((False,) * len(groups))
        return self.partitioner.choose(groups)

    def whole_layout(self, params: Parameters) -> Layout:
        return Layout.whole(params, self.options.bucket_bytes(1))

    def _claim(self) -> None:
        averager = self.averager
        if self.unsharded and self.connection is not None:
            averager.resigned |= bool(discovery.wrappers(self.params.numbers))
            averager.all_reduces |= not averager.resigned
        if averager.resigned:
            claims.sweep()
        elif self.status is not Status.ALONE:
            claims.claim(averager)

    # What cannot be sharded.

    def _look_for_obstacles(self) -> None:
        own = [param for param in self.params.left_out() if param.requires_grad]
        remedy = "put them into the wrapped module, or give them an optimizer of their own"
        if obstacle := self.params.shared_memory() or modules.renormalized(self.params):
            self.leave_sharding(obstacle)
        elif own and self.inner_class.sums_over_model(self.groups):
            self.leave_sharding(f"its step sums over tensors that are each rank's own; {remedy}")
        elif own and not self._told_of_own:
            self._told_of_own = True
            notify_not_sharded(
                f"{self.inner_class.name} leaves {len(own)} of its tensors to each rank, the first "
                f"of shape {tuple(own[0].shape)}, as no DistributedDataParallel wrapper averages "
                f"them. Every rank keeps all of their state. To average and shard them, {remedy}"
            )

    def leave_sharding(self, reason: str) -> None:
        """Gathers the state, and goes on as the plain optimizer. All ranks call this together."""
        connection, reducer = self.connection, self.averager.reducer
        assert connection is not None and reducer is not None
        notify_plain(self.inner_class.name, reason)
        with connection.channel.propagating_errors("the gathering of the optimizer's state"):
            if _torch.running_task() == -1:
                connection.fetch_gradients()
                reducer.store.free()
            self.local.unshard()
        self.unsharded = reason
        self._claim()

    def discard_state(self) -> None:
        """Of an optimizer that all ranks have dropped, but which still averages for a wrapper."""
        self.local.unshard(keep=False)
        self.unsharded = "it has been dropped"

    # Joint operations.

    def handshake(self, operation: Operation) -> None:
        if operation in (Operation.LOAD_STATE, Operation.LOAD_CHECKPOINT):
            self.torn = None
        saving = operation is Operation.SAVE_CHECKPOINT
        with interruptions.saving(self) if saving else contextlib.nullcontext():
            if operation in _ALWAYS_JOINT or not self.unsharded:
                self.prepare()
            if (channel := self._channel_for(operation)) is not None:
                channel.control.handshake(operation, channel.number)
            elif self.params.changed():  # which a plain step has no need to know
                self._lay_out_alone()

    def _channel_for(self, operation: Operation) -> Channel | None:
        return self.channel if operation in _ALWAYS_JOINT else self.sharers

    def _lay_out_alone(self) -> None:
        if self.connection is None:
            return self.lay_out()
        with torch.inference_mode(False):
            params = Parameters(self.groups, self.connection.select(self.groups))
            self.inner_class.regroup(self.groups)
            self.local.move_to(self.whole_layout(params))

    def attempt(self, operation: Operation, action: Callable[[], T]) -> T:
        """Runs an action on every rank, and raises on all of them if it raises on one."""
        if (channel := self._channel_for(operation)) is None:
            return action()
        try:
            result = action()
        except Exception as error:
            channel.first_problem(f"{type(error).__name__}: {error}", operation.value)
            raise
        problem = channel.first_problem(None, operation.value)
        if problem is not None:
            culprit = channel.name(problem[:1])
            raise RuntimeError(f"{operation.value} failed on {culprit}: {problem[1]}")
        return result

    def add_group(self, append: Callable[[], Groups]) -> None:
        """The new plan waits for the next backward pass or step, so that many calls share one."""
        self.prepare(keep_up=False)
        if (channel := self.channel) is not None:
            channel.control.handshake(Operation.ADD_GROUP, channel.number)

        def checked() -> Parameters:
            params = Parameters(added := append())
            self.choose_partition(added)
            return params

        params = self.run_on_all(Operation.ADD_GROUP, checked)
        obstacle = self.inner_class.obstacle(params.groups)
        if self.connection is not None:
            params = self.connection.admit(params.groups)
        if obstacle and self.sharers is not None:
            self.leave_sharding(obstacle)
        self.unsharded = self.unsharded or obstacle
        if self.status is not Status.ALONE and not self.averager.resigned:
            claims.claim_more(self.averager, params.tensors)
        self.grown = True

    def fold(self, operation: Operation) -> None:
        """Takes the loop's edits into the parts now, which frees what it has made whole.

        Edits that differ between the ranks stay, for the next step to find.
        """
        if self.local.updater is not None:
            edits = self.run_on_all(operation, self.local.stage)
            if not self.local.difference(edits):
                with self.local.changing(edits):
                    pass
                self.local.publish()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        operation = Operation.LOAD_STATE
        self.handshake(operation)
        stage = partial(state_dicts.stage, self.local, state_dict)
        loaded, channel = self.run_on_all(operation, stage), self.sharers
        digests = (state_dicts.sampled(self.local, state_dict, fetch) for fetch in (False, True))
        if channel and not any(channel.all_equal(mine, operation.value) for mine in digests):
            del loaded
            self.leave_sharding("the ranks load different states; load the same on every rank")
            loaded = stage()
        self.local.install(loaded)

    def step(self, optimizer: Optimizer, keywords: dict[str, Any]) -> None:
        self.has_peers()
        if not self.unsharded:
            self.prepare()
        if self.local.updater is not None and not loss_scale.unscale(self.params, vars(optimizer)):
            return
        if self.sharers is not None and not self._step_together(keywords):
            return
        if self.unsharded:
            self.keep_up_unsharded()
        if (updater := self.local.updater) is None:
            step = _torch.bare_step_of(self.inner_class.base or self.inner_class.cls)
            alone = partial(step, optimizer, **keywords)
        else:
            updater.keywords, alone = keywords, partial(step_alone, self.local)
        with self.averaging(optimizer):
            self._step_alone(alone)

    def averaging(self, optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
        """Around a step of this rank alone. One that GradScaler skips updates no average."""
        averages = self.local.averages
        if not averages.all or vars(optimizer).get("found_inf"):
            return contextlib.nullcontext()
        return averages.stepping()

    def keep_up_unsharded(self) -> None:
        """Before a step that the ranks need not take together."""
        self.check_open()
        self.overlap.drain_pending_gathers()
        if self._may_need_updater() and self.params.changed():
            self._lay_out_alone()
        self._claim()
        self.averager.note_step()

    def _step_together(self, keywords: dict[str, Any]) -> bool:
        """Returns whether the optimizer has left sharding instead."""
        connection, updater = self.connection, self.local.updater
        assert connection is not None and updater is not None
        self._claim()
        self.averager.check_finished()
        connection.originals.forget()
        updater.keywords = keywords
        if self.inner_class.needs_hessian and keywords.get("hessian") is None:
            reason: str | None = "its step differentiates the gradients; pass step(hessian=[...])"
        else:
            self.notify_join()
            reason = connection.stepper.step()
        if reason is None:
            claims.collect_garbage_optimizers()
            return False
        if not (self._starts_alike or connection.stepper.steps):
            if not discovery.wrappers(self.params.numbers):  # which would have copied them
                raise ValueError(f"{reason}, or build the optimizer after the process group")
        self.leave_sharding(reason)
        return True

    def _step_alone(self, step: Callable[[], object]) -> None:
        try:
            step()
        except BaseException as error:
            self.torn = type(error).__name__
            raise
        self.torn = None

    # Ending.

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError("this ShardedOptimizer has been closed; build a new one")

    def close(self, orderly: bool) -> None:
        try:
            finish_save()
        finally:
            if self.connection is None or self.closed:
                self.retire()
            else:
                self.connection.close(orderly)

    def let_go(self) -> None:
        """Of the state, which is served until every rank has."""
        if self.has_let_go:
            return
        self.has_let_go = True
        self.local.let_go(orderly=False)
        # A background save needs the link, which closes with the last optimizer.
        self.local.shard.when_unused(partial(after_save, self._drop_state))

    def _drop_state(self) -> None:
        if self.connection is None:
            self.local.release()
        else:
            self.connection.drop_state()
        self._state_unused.set_result(None)

    def retire(self, keep_gradients: bool = False) -> None:
        """Lets go of the model too. Gradients that stay are served for as long as they do."""
        if self.closed:
            return
        self.status = Status.CLOSED
        claims.detach(self.averager)
        arriving = self.overlap.close()
        deferred_connect.forget(self)
        if self.averager.reducer is not None:
            abandon_gradients(self.averager.reducer.store, keep_gradients)
        self.let_go()
        if (connection := self.connection) is not None:
            connection.originals.forget()
            self._state_unused.add_done_callback(lambda _: connection.drop(arriving))
