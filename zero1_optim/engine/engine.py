"""Keeps one ShardedOptimizer in step with the process group and the model as they change."""

import contextlib
import enum
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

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
from ..update.inner import InnerClass
from ..update.local_state import LocalState
from ..update.updater import Plain, Updater
from . import deferred_connect, interruptions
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
    def __init__(self, inner_class: InnerClass, options: Options, groups: Groups) -> None:
        self.inner_class, self.options, self.groups = inner_class, options, groups
        inner_class.device_of = options.update_device
        self.partition = inner_class.choose_partition(options.partition, groups)
        self.local = LocalState(inner_class, options, groups)
        self.averager = Averager(self, options)
        self.overlap = Overlap()
        self.status = Status.NEW
        self.torn: str | None = None  # the error that cut the last step short, in a lone process
        self.connection: Connection | None = None
        self.notify_join: Callable[[], None] = lambda: None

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
        self.lay_out(share_from=0 if share_weights else None)

    # Keeping up with the model.

    def prepare(self) -> None:
        """All ranks call this before a joint operation."""
        self.check_open()
        Backward.settle()
        self.overlap.settle()
        if self.status in _UNCONNECTED and dist.is_initialized():
            deferred_connect.connect_all(share_weights=False)  # a forward pass may have used them
            if self.status in _UNCONNECTED:
                self._connect(share_weights=False)
        if self.connection is not None:
            self.connection.request_repairs()
        elif self._may_need_updater() and self.params.changed():
            self.lay_out()

    def _may_need_updater(self) -> bool:
        return bool(
            self.options.master_dtype or self.options.offload_state or self.params.distributed
        )

    @torch.inference_mode(False)  # what it makes must be writable in any mode
    def lay_out(self, share_from: int | None = None) -> None:
        """Makes a new plan. Parameters from ``share_from`` on get the first rank's weights."""
        params = Parameters(self.groups)
        if self.connection is None:
            self.local.move_to(Layout.whole(params, self.options.bucket_bytes(1)))
        else:
            self.connection.lay_out(params, share_from)
        if self.status is not Status.ALONE:
            claims.claim(self.averager)

    # Joint operations.

    def meet(self, point: Point) -> None:
        self.local.check_divided(point.value)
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

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.meet(Point.LOAD_STATE)
        self.local.install(self.attempt(Point.LOAD_STATE, lambda: self.local.stage(state_dict)))

    def step(self, keywords: dict[str, Any]) -> None:
        self.has_peers()
        self.prepare()
        updater = self.local.updater
        assert updater is not None
        self.local.check_divided(Point.STEP.value)
        updater.keywords = keywords
        if self.connection is None:
            self._step_alone(updater)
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

    def _step_alone(self, updater: Updater | Plain) -> None:
        try:
            if isinstance(updater, Plain):
                updater.step()
            else:
                with torch.no_grad():
                    step_alone(self.layout, updater)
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
        if self.connection is None:
            self.local.release()
        else:  # a background save needs the link, which closes with the last optimizer
            after_save(partial(self.connection.drop, arriving))
