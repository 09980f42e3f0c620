"""Keeps one ShardedOptimizer in step with the process group and the model as they change.

Each operation that all ranks do together begins with `Engine.prepare`, which connects once there is
a process group, and asks for a new layout if the old one is stale. `Engine.step` is the place to
start reading.
"""

import contextlib
import enum
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from torch.optim import Optimizer

from .. import _torch, ddp
from .._sections import section
from ..comm.channel import ALONE, Channel
from ..comm.control import Operation
from ..gradients import backward, claims
from ..gradients.averager import Averager
from ..gradients.listener import TAKEOVER, GradientListener
from ..gradients.stand_in import abandon_gradients
from ..layout.notice import notify_plain
from ..layout.options import Options
from ..layout.parameters import Groups, Layout, Parameters
from ..state import state_dicts
from ..state.local_state import LocalState
from ..update.inner.inner_class import InnerClass
from ..update.overlap.overlap import Overlap
from ..update.values import State
from . import deferred_connect, framework_saves, loss_scale
from .background_save import after_save, finish_save
from .connection import Connection
from .planner import Planner
from .stepper import step_alone

T = TypeVar("T")

# The joint operations of an optimizer that is not sharded.
_ALWAYS_JOINT = (
    Operation.ADD_GROUP,
    Operation.SAVE_CHECKPOINT,
    Operation.LOAD_CHECKPOINT,
    Operation.CLOSE,
)
_FINAL = Operation.SAVE_CHECKPOINT, Operation.CLOSE  # no later step may come to find an error


class Status(enum.Enum):
    NEW = enum.auto()  # there is no process group yet
    UNLAUNCHED = enum.auto()  # nor did a launcher start other ranks, so training alone is right
    ALONE = enum.auto()  # the process group has one rank
    CONNECTED = enum.auto()
    CLOSED = enum.auto()


_UNCONNECTED = (Status.NEW, Status.UNLAUNCHED)


def watch_wrappers() -> None:
    ddp.watch(TAKEOVER)


class Engine:
    def __init__(
        self, inner_class: InnerClass, options: Options, groups: Groups, state: State
    ) -> None:
        _torch.names.check_supported()
        self.inner_class, self.options = inner_class, options
        inner_class.device_of = options.state_device
        self.local = LocalState(inner_class, options, groups, state)
        self.averager = Averager(self, options, GradientListener)
        self.overlap = Overlap()
        self.planner = Planner(self.local, self.averager, self.overlap)
        self.status = Status.NEW
        self.connection: Connection | None = None
        self.steps = 0  # that this rank has been asked for
        self.torn: str | None = None  # the error that cut the last step short, in a lone process
        self._has_let_go = False  # of its state
        self._state_unused: Future[None] = Future()
        self._starts_alike = True  # whether it, or a wrapper, could make the ranks' weights equal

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
    def channel(self) -> Channel:
        """All ranks that have this optimizer."""
        return self.planner.channel

    @property
    def sharers(self) -> Channel:
        """The ranks that share its state."""
        return ALONE if self.planner.unsharded else self.planner.channel

    @property
    def unsharded(self) -> str | None:
        """Why every rank has all of the state."""
        return self.planner.unsharded

    @property
    def closed(self) -> bool:
        return self.status is Status.CLOSED

    # Connecting.

    def start(self, connect: bool, share_weights: bool) -> None:
        watch_wrappers()
        if self.inner_class.unscales:
            loss_scale.watch_scalers()
        claims.make_way(self.averager)
        claims.claim(self.averager)
        try:
            if connect and dist.is_initialized():
                deferred_connect.connect_all(share_weights=True)
                self._connect(share_weights)
            else:
                self.planner.lay_out()
                if connect:
                    deferred_connect.wait_for_group(self.connect_late)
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
            self.status, self.averager.resigned = Status.ALONE, True
            claims.detach(self.averager)
        else:
            self.connection, self.status = Connection(self.planner, group), Status.CONNECTED
            self.channel.handshake(Operation.BUILD)
            if self.unsharded:
                notify_plain(self.inner_class.name, self.unsharded)
        self.planner.lay_out(share_weights)

    # Keeping up with the model.

    def prepare(self, keep_up: bool = True) -> None:
        """All ranks call this before a joint operation."""
        self.check_open()
        with section("the start of a joint operation"):
            backward.recover()
            if self.planner.stepper is not None:
                self.planner.stepper.finish_last_step()
            if self.status in _UNCONNECTED and dist.is_initialized():
                deferred_connect.connect_all(share_weights=False)  # they may have been used
                if self.status in _UNCONNECTED:
                    self._starts_alike = False
                    self._connect(share_weights=False)
            if self.connection is not None:
                self.connection.request_repairs(keep_up)
            elif keep_up and self._may_need_updater() and self.params.changed():
                self.planner.lay_out()

    def keep_up_unsharded(self) -> None:
        """Before a step that the ranks need not take together."""
        self.check_open()
        self.overlap.drain_pending_gathers()
        if self._may_need_updater() and self.params.changed():
            self.planner.lay_out_whole()
        self.planner.claim()
        self.averager.note_step()

    def _may_need_updater(self) -> bool:
        options = self.options
        return bool(options.master_dtype or options.offload_state or self.params.distributed)

    # A step.

    def step(self, optimizer: Optimizer, keywords: dict[str, Any]) -> None:
        """Catches up with the model, unscales, and then steps together with the peers or alone."""
        with section(Operation.STEP.value):
            self.has_peers()
            if not self.unsharded:
                self.prepare()
            if self.connection is not None and not self.steps:
                framework_saves.watch(self.connection)
            self.steps += 1
            if self.local.updater and not loss_scale.unscale(self.params, vars(optimizer)):
                return
            if self.planner.is_sharded and (obstacle := self._step_together(keywords)):
                self.planner.leave_sharding(obstacle)
            if not self.planner.is_sharded:
                self._step_alone(optimizer, keywords)

    def _step_together(self, keywords: dict[str, Any]) -> str | None:
        """Takes the step, or changes nothing and returns why it cannot be sharded."""
        stepper, updater = self.planner.stepper, self.local.updater
        assert stepper is not None and updater is not None
        self.planner.claim()
        self.averager.check_finished()
        self.planner.overwritten.forget()
        updater.keywords = keywords
        if self.inner_class.needs_hessian and keywords.get("hessian") is None:
            obstacle: str | None = "its step differentiates the gradients; pass step(hessian=[...])"
        else:
            obstacle = stepper.step()
        if obstacle is None:
            claims.collect_garbage_optimizers()
        elif not (self._starts_alike or stepper.steps or ddp.is_wrapped(self.params.numbers)):
            raise ValueError(f"{obstacle}, or build the optimizer after the process group")
        return obstacle

    def _step_alone(self, optimizer: Optimizer, keywords: dict[str, Any]) -> None:
        if self.unsharded:
            self.keep_up_unsharded()
        if (updater := self.local.updater) is None:
            plain = _torch.optim.bare_step_of(self.inner_class.base or self.inner_class.cls)
            step = partial(plain, optimizer, **keywords)
        else:
            updater.keywords, step = keywords, partial(step_alone, self.local)
        with self.averaging(optimizer):
            try:
                step()
            except BaseException as error:
                self.torn = type(error).__name__
                raise
            self.torn = None

    def averaging(self, optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
        """Around a step of this rank alone. One that GradScaler skips updates no average."""
        averages = self.local.averages
        if not averages.all or vars(optimizer).get("found_inf"):
            return contextlib.nullcontext()
        return averages.stepping()

    # Other joint operations.

    def begin(self, operation: Operation) -> Channel:
        """Sees that all ranks that must are about to do the same, and returns their channel."""
        if operation in (Operation.LOAD_STATE, Operation.LOAD_CHECKPOINT):
            self.torn = None
        with section(operation.value):
            if operation in _ALWAYS_JOINT or not self.unsharded:
                self.prepare()
            channel = self.channel if operation in _ALWAYS_JOINT else self.sharers
            channel.handshake(operation)
            if operation in _FINAL and self.planner.stepper is not None:
                self.planner.stepper.await_verdicts()
            if channel.size == 1 and self.params.changed():  # which a plain step need not know
                self.planner.lay_out_whole() if self.connection else self.planner.lay_out()
        return channel

    def add_group(self, append: Callable[[], Groups]) -> None:
        def checked() -> Parameters:
            params = Parameters(added := append())
            self.planner.choose_partition(added)
            return params

        with section(Operation.ADD_GROUP.value):
            self.prepare(keep_up=False)  # so that many calls share one new plan
            self.channel.handshake(Operation.ADD_GROUP)
            self.planner.admit(self.channel.run_on_all(checked, Operation.ADD_GROUP.value))

    def fold(self, operation: Operation) -> None:
        """Takes the loop's edits into the parts now, which frees what it has made whole.

        Edits that differ between the ranks stay, for the next step to find.
        """
        if self.local.updater is not None:
            with section(operation.value):
                edits = self.sharers.run_on_all(self.local.stage, operation.value)
                if not self.local.difference(edits):
                    with self.local.changing(edits):
                        pass
                    self.local.publish()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        with section(awaited := Operation.LOAD_STATE.value):
            channel = self.begin(Operation.LOAD_STATE)
            stage = partial(state_dicts.stage, self.local, state_dict)
            loaded = channel.run_on_all(stage, awaited)
            samples = (
                state_dicts.sampled(self.local, state_dict, fetch) for fetch in (False, True)
            )
            if channel.size > 1 and not any(channel.all_equal(mine, awaited) for mine in samples):
                del loaded
                self.planner.leave_sharding(
                    "the ranks load different states; load the same on every rank"
                )
                loaded = stage()
            self.local.install(loaded)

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
                self._close_together(self.connection, orderly)

    def _close_together(self, connection: Connection, orderly: bool) -> None:
        monitor = connection.channel.monitor
        orderly = orderly and monitor.failure is None
        try:
            if orderly:
                with section(Operation.CLOSE.value):
                    self.begin(Operation.CLOSE)
                    self.local.let_go(orderly=True)
                    self.planner.fetch_gradients()
                    connection.destroy_communicators()
        finally:
            self.retire()
        if orderly or monitor.failure is not None:
            connection.await_release()

    def let_go(self) -> None:
        """Of the state, which is served until every rank has."""
        if self._has_let_go:
            return
        self._has_let_go = True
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
        self.status, connection = Status.CLOSED, self.connection
        if connection is not None:
            connection.closed = True
        claims.detach(self.averager)
        arriving = self.overlap.close()
        deferred_connect.forget(self.connect_late)
        if self.averager.reducer is not None:
            abandon_gradients(self.averager.reducer.store, keep_gradients)
        self.let_go()
        self.planner.overwritten.forget()
        if connection is not None:
            self._state_unused.add_done_callback(lambda _: connection.drop(arriving))
