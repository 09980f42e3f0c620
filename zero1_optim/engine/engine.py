"""Ties one ShardedOptimizer to the other ranks, and keeps it in step with the world around it.

Frameworks build an optimizer first, and then make the process group, move the model and load it.
So `prepare` runs before every joint operation, and connects or lays out again as needed.
"""

import itertools
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .. import _torch
from ..comm.gate import Meeting, Point
from ..comm.team import Team, enlist
from ..comm.transport.native import Transports
from ..gradients import ddp
from ..gradients.averager import Averager, collect_garbage_optimizers
from ..gradients.backward import Backward
from ..gradients.round import Reducer, Round, drain
from ..gradients.stand_in import abandon_gradients, make_gradients_plain
from ..gradients.store import GradientStore
from ..layout.options import Options
from ..layout.parameters import Groups, Layout, Parameters
from ..overlap import Overlap
from ..update.gather import Weights
from ..update.inner import Base
from ..update.local_state import Holding
from ..update.updater import Plain, Shard
from . import agreement
from . import deferred_connect as late
from .edits import Edits
from .stepper import Stepper, step_alone

T = TypeVar("T")


class Engine:
    def __init__(self, base: Base, options: Options, groups: Groups) -> None:
        self.base, self.options, self.groups = base, options, groups
        self.partition = base.choose_partition(options.partition, groups)
        self.holding = Holding(base, options, groups)
        self.averager = Averager(self, options)
        self.overlap = Overlap()
        self.team: Team | None = None
        self.number = 0  # in the team
        self.closed = False
        self.notify_join: Callable[[], None] = lambda: None
        self._group: Callable[[], Any] = lambda: None  # weak, so that the user can destroy it
        self._alone_for_good = False
        self._launcher_checked = False
        self._transports: Transports | None = None
        self._stepper: Stepper | None = None

    @property
    def layout(self) -> Layout:
        return self.holding.layout

    @property
    def params(self) -> Parameters:
        return self.holding.layout.params

    # Connecting.

    def start(self, connect: bool) -> None:
        collect_garbage_optimizers()
        self.averager.claim()
        try:
            if connect and dist.is_initialized():
                late.connect_all(share_weights=True)
                self._connect(share_weights=True)
            else:
                self._lay_out()
                if connect:
                    late.wait_for_group(self)
        except BaseException:
            self.retire()
            raise

    def has_peers(self) -> bool:
        if self.team is not None or dist.is_initialized():
            return not self._alone_for_good
        if not self._launcher_checked:
            late.check_not_launched()
            self._launcher_checked = True
        return False

    def connect_late(self, share_weights: bool) -> None:
        if self.averager.hooks.params:  # else a newer optimizer has replaced this one
            self._connect(share_weights)

    def _connect(self, share_weights: bool) -> None:
        group = self.options.process_group or dist.group.WORLD
        assert group is not None
        self._group = weakref.ref(group)
        if group.size() == 1:
            self._alone_for_good = True
            self.averager.detach()
            self._lay_out()
            return
        timeout = self.options.timeout or _torch.group_timeout(group)
        team, self.number = enlist(group, self, timeout)
        self.team, self._transports = team, Transports(team, self.number, timeout)
        sparse = self.partition == "tensors"
        service = self.holding.service
        self._stepper = Stepper(self.number, self.averager, service, self.overlap, sparse)
        self.holding.serve(team, self.number)
        team.side.services[f"step/{self.number}"] = self._stepper.lead
        team.gate.meet(Point.BUILD, self.number)
        self._lay_out(share_from=0 if share_weights else None)

    def _share_weights(self, layout: Layout, first: int) -> None:
        """Copies rank 0's weights to all, from one parameter on, as DDP does when it is built."""
        assert self._transports is not None
        weights = Weights(layout, 2 * layout.bucket_bytes)
        with torch.no_grad():
            for bucket in layout.plan.buckets:
                device = layout.device(bucket)
                if device.type != "meta" and any(span.param >= first for span in bucket.spans):
                    wave = [bucket._replace(owner=0)]
                    weights.share(wave, self._transports.broadcaster(device))
            weights.finish_all()

    # Keeping up with the model.

    def prepare(self) -> None:
        """All ranks call this before a joint operation."""
        self.check_open()
        Backward.settle()
        self.overlap.settle()
        if self.team is None and not self._alone_for_good and dist.is_initialized():
            late.connect_all(share_weights=False)  # a forward pass may have used the weights
            if self.team is None and not self._alone_for_good:
                self._connect(share_weights=False)
        if self.team is None:
            if self.options.master_dtype is not None and self.params.changed():
                self._lay_out()
        elif self._to_repair():
            if Backward.current is not None:
                Backward.current.await_peers(self.team)  # meetings go in order, and may repair
            if numbers := self._to_repair():
                self.team.gate.request_repair(numbers)

    def _to_repair(self) -> list[int]:
        """Another optimizer's broken round counts too, as it lies on the same communicator."""
        assert self.team is not None
        members: dict[int, Any] = self.team.members.copy()
        broken = [number for number, m in members.items() if m.averager.broken is not None]
        return broken + [self.number] * self._stale()

    def repair(self, members: list["Engine"]) -> None:
        assert self.team is not None
        mine = [bool(x) for m in members for x in (m.averager.broken, m.averager.round, m._stale())]
        union = self.team.gate.union(bytes(mine), Point.REPAIR.value)
        broken, running, stale = ({*itertools.compress(members, union[i::3])} for i in range(3))
        if broken & running:
            raise self.team.watch.fail(
                "a backward pass raised on some ranks after their first gradient, while others "
                "went on or never got that far, so their gradients cannot be paired up; restart "
                "from a checkpoint"
            )
        with self.team.watch.together(Point.REPAIR.value):
            drain([member.broken() for member in members if member in broken])
        for member in members:
            member.averager.broken = None
            if member in stale:
                member._lay_out()

    def add_group(self) -> None:
        """Takes in the group that has just been appended."""
        self._lay_out(share_from=len(self.params))

    def _stale(self) -> bool:
        return self.averager.reducer is None or self.params.changed()

    @torch.inference_mode(False)  # what it makes must be writable in any mode
    def _lay_out(self, share_from: int | None = None) -> None:
        params = Parameters(self.groups)
        if self.team is None:
            self.holding.move_to(Layout.whole(params, self.options.bucket_bytes))
        else:
            self._lay_out_over(self.team, params, share_from)
        if not self._alone_for_good:
            self.averager.claim()

    def _lay_out_over(self, team: Team, params: Parameters, share_from: int | None) -> None:
        assert self._transports is not None and self._stepper is not None
        params.check_separate()
        modules = agreement.live_modules()
        ddp.adopt(modules)
        params.names = agreement.find_names(params, modules)
        agreement.check_setup(team, self.base, self.options, params, self._stepper.steps == 0)
        layout = Layout.make(params, self.options, self.partition, team.link.rank, team.link.size)
        old = self.averager.reducer
        with team.watch.together("the planning of the shards"):
            if old is not None:
                _fetch_gradients(team, old.store)
            for device in dict.fromkeys(params.devices):
                if device.type != "meta":
                    all_reduce = self.options.grad_sync == "all_reduce"
                    self._transports.connect(self._group(), device, all_reduce)
            if share_from is not None:
                self._share_weights(layout, share_from)
            self.holding.move_to(layout)
        store = GradientStore(layout, self.options, self._transports, f"gradient/{self.number}")
        self.averager.reducer = Reducer(self.number, store, self.options, self._transports)
        self._stepper.edits = Edits(params, self._transports)
        if old is not None:
            self.averager.reducer.divide_by_all = old.divide_by_all
            old.store.close()

    # Joint operations.

    def meet(self, point: Point) -> None:
        self.prepare()
        if self.team is not None:
            self.team.gate.meet(point, self.number)
        elif self.params.changed():  # which a plain step has no need to know
            self._lay_out()

    def attempt(self, point: Point, action: Callable[[], T]) -> T:
        """Runs an action on every rank, and raises on all of them if it raises on one."""
        if self.team is None:
            return action()
        try:
            result = action()
        except Exception as error:
            self.team.gate.first_problem(f"{type(error).__name__}: {error}", point.value)
            raise
        problem = self.team.gate.first_problem(None, point.value)
        if problem is not None:
            culprit = self.team.watch.name(problem[:1])
            raise RuntimeError(f"{point.value} failed on {culprit}: {problem[1]}")
        return result

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.meet(Point.LOAD_STATE)
        self.holding.install(self.attempt(Point.LOAD_STATE, lambda: self.holding.stage(state_dict)))

    def step(self) -> None:
        self.has_peers()
        self.prepare()
        updater = self.holding.updater
        assert updater is not None
        if isinstance(updater, Plain):
            updater.step()
        elif self._stepper is None:
            with torch.no_grad():
                step_alone(self.layout, updater)
        elif Backward.current is not None:
            raise RuntimeError(
                "step() was called during a backward pass, before the gradients are averaged; "
                "call it after backward() has returned"
            )
        else:
            self.averager.claim()
            self.averager.check_finished()
            self.notify_join()
            self._stepper.step(updater)

    def forecast(self) -> tuple[Reducer | None, bytes]:
        return self.averager.forecast()

    def broken(self) -> Round:
        return self.averager.broken_round()

    def ending_round(self) -> AbstractContextManager[Round]:
        assert self.team is not None
        return self.averager.ending_round(self.team.watch.following)

    def begin_following(self) -> None:
        """The shard will hold the other ranks' gradients, of which DDP gives this rank none."""
        self.overlap.settle()
        if self.averager.reducer is not None:
            abandon_gradients(self.averager.reducer.store)

    def follow_step(self, meeting: Meeting) -> None:
        assert self._stepper is not None and isinstance(self.holding.updater, Shard)
        self._stepper.follow(self.holding.updater, meeting)

    # Ending.

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError("this ShardedOptimizer has been closed; build a new one")

    def close(self, orderly: bool) -> None:
        if self.closed:
            return
        team = self.team
        orderly = orderly and team is not None and team.watch.failure is None
        try:
            if orderly:
                self.meet(Point.CLOSE)
                assert team and self.averager.reducer and self._transports
                _fetch_gradients(team, self.averager.reducer.store)
                others = [member for member in team.members.copy().values() if member is not self]
                team.communicators.destroy(not all(member.closed for member in others))
        finally:
            self.retire()
        if team is not None and (orderly or team.watch.failure is not None):
            team.await_release(self.number)

    def retire(self) -> None:
        """Lets go of the model. The state is served until every rank has retired."""
        if self.closed:
            return
        self.closed = True
        self.averager.detach()
        arriving = self.overlap.close()
        late.forget(self)
        if self.averager.reducer is not None:
            abandon_gradients(self.averager.reducer.store)
        if self.team is None:
            self.release()
        else:
            last_work = self._transports.idle() if arriving and self._transports else None
            self.team.drop(self.number, last_work)

    def release(self) -> None:
        if self.team is not None and self._transports is not None:
            self.team.side.services.pop(f"step/{self.number}", None)
            self._transports.close()
        if self.averager.reducer is not None:
            self.averager.reducer.store.close()
        if self.closed:  # else the process is exiting
            self.holding.release()
            self._stepper = self.averager.reducer = self.averager.broken = None


def _fetch_gradients(team: Team, store: GradientStore) -> None:
    """Returns when all ranks have theirs: a collective started sooner could stall the answers."""
    make_gradients_plain(store)
    team.gate.union(b"\0", "the last reading of the gradients")
