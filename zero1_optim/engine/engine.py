"""Keeps one ShardedOptimizer in step with the process group and the model as they change."""

import contextlib
import enum
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from .. import _torch
from .._registry import registry
from ..comm.channel import Channel
from ..comm.gate import Point
from ..gradients import claims, ddp
from ..gradients.averager import Averager
from ..gradients.backward import Backward
from ..gradients.stand_in import abandon_gradients
from ..layout.options import Options
from ..layout.parameters import Groups, Layout, Parameters
from ..overlap import Overlap
from ..state import state_dicts
from ..state.local_state import LocalState
from ..update.inner import InnerClass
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


class Engine:
    def __init__(
        self, inner_class: InnerClass, options: Options, groups: Groups, state: State
    ) -> None:
        self.inner_class, self.options = inner_class, options
        inner_class.device_of = options.update_device
        self.partition = inner_class.choose_partition(options.partition, groups)
        self.local = LocalState(inner_class, options, groups, state)
        self.averager = Averager(self, options)
        self.overlap = Overlap()
        self.status = Status.NEW
        self.torn: str | None = None  # the error that cut the last step short, in a lone process
        self.connection: Connection | None = None
        self.grown = False  # whether groups were added that the layout does not have yet
        self.notify_join: Callable[[], None] = lambda: None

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
    def closed(self) -> bool:
        return self.status is Status.CLOSED

    # Connecting.

    def start(self, connect: bool) -> None:
        claims.make_way(self.averager)
        claims.claim(self.averager)
        try:
            if connect and dist.is_initialized():
                deferred_connect.connect_all(share_weights=True)
                self._connect(share_weights=True)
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
            channel.gate.meet(Point.BUILD, channel.number)
        self.lay_out(share_weights)

    # Keeping up with the model.

    def prepare(self, keep_up: bool = True) -> None:
        """All ranks call this before a joint operation."""
        self.check_open()
        Backward.settle()
        self.overlap.settle()
        if self.status in _UNCONNECTED and dist.is_initialized():
            deferred_connect.connect_all(share_weights=False)  # a forward pass may have used them
            if self.status in _UNCONNECTED:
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
        params, self.grown = Parameters(self.groups), False
        self.inner_class.regroup(self.groups)
        if self.connection is None:
            self.local.move_to(Layout.whole(params, self.options.bucket_bytes(1)))
        else:
            self.connection.lay_out(params, share_weights)
        if self.status is not Status.ALONE:
            claims.claim(self.averager)

    # Joint operations.

    def meet(self, point: Point) -> None:
        if point in (Point.LOAD_STATE, Point.LOAD_CHECKPOINT):
            self.torn = None
        saving = point is Point.SAVE_CHECKPOINT
        with interruptions.saving(self) if saving else contextlib.nullcontext():
            self.prepare()
            if (channel := self.channel) is not None:
                channel.gate.meet(point, channel.number)
            elif self.params.changed():  # which a plain step has no need to know
                self.lay_out()

    def attempt(self, point: Point, action: Callable[[], T]) -> T:
        """Runs an action on every rank, and raises on all of them if it raises on one."""
        if (channel := self.channel) is None:
            return action()
        try:
            result = action()
        except Exception as error:
            channel.gate.first_problem(f"{type(error).__name__}: {error}", point.value)
            raise
        problem = channel.gate.first_problem(None, point.value)
        if problem is not None:
            culprit = channel.monitor.name(problem[:1])
            raise RuntimeError(f"{point.value} failed on {culprit}: {problem[1]}")
        return result

    def add_group(self, append: Callable[[], Groups]) -> None:
        """The new plan waits for the next backward pass or step, so that many calls share one."""
        self.prepare(keep_up=False)
        if (channel := self.channel) is not None:
            channel.gate.meet(Point.ADD_GROUP, channel.number)
        added = self.attempt(Point.ADD_GROUP, lambda: Parameters(append()))
        if self.connection is not None:
            self.connection.admit(added)
        if self.status is not Status.ALONE:
            claims.claim_more(self.averager, added.tensors)
        self.grown = True

    def fold(self, point: Point) -> None:
        """Takes the loop's edits into the parts now, which frees what it has made whole."""
        if self.local.updater is not None:
            edits = self.attempt(point, self.local.stage)
            if difference := self.local.difference(edits):
                raise ValueError(difference)
            with self.local.changing(edits):
                pass
            self.local.publish()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.meet(Point.LOAD_STATE)
        stage = partial(state_dicts.stage, self.local, state_dict)
        self.local.install(self.attempt(Point.LOAD_STATE, stage))

    def step(self, optimizer: Optimizer, keywords: dict[str, Any]) -> None:
        self.has_peers()
        self.prepare()
        updater = self.local.updater
        if updater is None:
            step = _torch.bare_step_of(self.inner_class.base or self.inner_class.cls)
            return self._step_alone(partial(step, optimizer, **keywords))
        if not loss_scale.unscale(self.params, vars(optimizer)):
            return
        updater.keywords = keywords
        if self.connection is None:
            self._step_alone(partial(step_alone, self.local))
        elif registry.backward is not None:
            raise RuntimeError(
                "step() was called during a backward pass, before the gradients are averaged; "
                "call it after backward() has returned"
            )
        else:
            claims.claim(self.averager)
            self.averager.check_finished()
            self.notify_join()
            self.connection.stepper.step()
            ddp.collect_garbage_optimizers()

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

    def retire(self) -> None:
        """Lets go of the model. The state is served until every rank has retired."""
        if self.closed:
            return
        self.status = Status.CLOSED
        claims.detach(self.averager)
        arriving = self.overlap.close()
        deferred_connect.forget(self)
        if self.averager.reducer is not None:
            abandon_gradients(self.averager.reducer.store)
        self.local.let_go(orderly=False)
        if self.connection is None:
            self.local.shard.when_unused(self.local.release)
        else:  # a background save needs the link, which closes with the last optimizer
            drop = partial(self.connection.drop, arriving)
            self.local.shard.when_unused(partial(after_save, drop))
