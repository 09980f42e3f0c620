"""Everything behind one ShardedOptimizer: its layout, its state, and its ties to the other ranks.

Frameworks build an optimizer first, and then make the process group, move the model and load it.
So `prepare` runs before every joint operation, and connects or lays out again as needed.
"""

import multiprocessing
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import _torch, agreement
from .base import Base, copy_scalar_attributes
from .comm.gate import Meeting, Point
from .comm.team import Team, all_arrive, enlist
from .comm.transport import Transports
from .gradients import ddp
from .gradients.averager import Averager
from .gradients.backward import Backward
from .gradients.round import Reducer
from .gradients.store import GradientStore
from .gradients.tensor import ShardedGradient, plain
from .launch import launched_ranks
from .options import Options
from .overlap import Overlap
from .parameters import Groups, Layout, Parameters
from .plan import whole_plan
from .shard import Plain, Shard, State
from .state import Loaded, PlainFormat, StateService, reshard, with_strides_of
from .stepper import Stepper, step_alone
from .weights import Weights

_ARRIVAL_SECONDS = 10.0

_unconnected: list["Engine"] = []  # built before there was a process group, oldest first
_forward_hook: list[Any] = []


class Engine:
    def __init__(self, base: Base, options: Options, groups: Groups) -> None:
        self.base, self.options, self.groups = base, options, groups
        self.state: State = defaultdict(dict)
        self.partition = base.choose_partition(options.partition, groups)
        self.params = Parameters(groups)
        self.layout = Layout(self.params, whole_plan([p.numel() for p in self.params.tensors]), 0)
        self.updater: Shard | Plain | None = None
        self.team: Team | None = None
        self.number = 0
        self.closed = False
        self.notify_join: Callable[[], None] = _nothing
        self.averager = Averager(self, options)
        self.overlap = Overlap()
        self._group: Callable[[], Any] = _nothing
        self._alone_for_good = False
        self._launcher_checked = False
        self._transports: Transports | None = None
        self._stepper: Stepper | None = None
        self._service = StateService(self._read_own)

    # Life cycle.

    def start(self, connect: bool) -> None:
        self.averager.claim()
        try:
            if connect and dist.is_initialized():
                _connect_waiting(share_weights=True)
                self._connect(share_weights=True)
            else:
                self._lay_out()
                if connect:
                    _unconnected.append(self)
                    _await_first_forward()
        except BaseException:
            self.retire()
            raise

    def has_peers(self) -> bool:
        if dist.is_initialized():
            return not self._alone_for_good
        if self.team is None and not self._launcher_checked:
            ranks = launched_ranks(os.environ)
            if ranks > 1:
                raise RuntimeError(
                    f"the launcher started {ranks} ranks but there is no process group, so each "
                    "would train alone; call zero1_optim.init_distributed() or "
                    "torch.distributed.init_process_group() before training"
                )
            self._launcher_checked = True
        return self.team is not None

    def prepare(self) -> None:
        """Makes the engine match the world around it. All ranks call this before a joint act."""
        self.check_open()
        Backward.settle()
        self.overlap.settle()
        if self.team is None and not self._alone_for_good and dist.is_initialized():
            _connect_waiting(share_weights=False)  # a forward pass may have used the weights
            if self.team is None and not self._alone_for_good:
                self._connect(share_weights=False)
        if self.team is None:
            if self.options.master_dtype is not None and self.params.changed():
                self._lay_out()
            return
        if self._needs_repair() and Backward.current is not None:
            Backward.current.await_peers(self.team)  # meetings go in order
        if self._needs_repair():
            self.team.gate.request_repair(self.number)

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError("this ShardedOptimizer has been closed; build a new one")

    def meet(self, point: Point) -> None:
        self.prepare()
        if self.team is not None:
            self.team.gate.meet(point, self.number)
        elif self.params.changed():  # which a plain step has no need to know
            self._lay_out()

    def close(self, orderly: bool) -> None:
        if self.closed:
            return
        team = self.team
        orderly = orderly and team is not None and team.watch.failure is None
        try:
            if orderly:
                self.meet(Point.CLOSE)
                self._make_gradients_plain()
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
        self.overlap.close()
        if self in _unconnected:
            _unconnected.remove(self)
            _await_first_forward()
        for param in self._sharded_gradients():
            grad: Any = param.grad
            param.grad = grad.gradient.full
        if self.team is None:
            self.release()
        else:
            self.team.drop(self.number)

    def release(self) -> None:
        if self.team is not None:
            for name in ("state", "step"):
                self.team.side.services.pop(f"{name}/{self.number}", None)
        if self.averager.reducer is not None:
            self.averager.reducer.store.close()
        if self._transports is not None:
            self._transports.close()
        if self.closed:
            self.state = defaultdict(dict)
            self.updater = self._stepper = self.averager.reducer = self.averager.broken = None

    def _connect(self, share_weights: bool) -> None:
        group = self.options.process_group or dist.group.WORLD
        assert group is not None
        self._group = weakref.ref(group)
        if group.size() == 1:
            self._alone_for_good = True
            self.averager.detach()
            self._lay_out()
            return
        timeout: timedelta = self.options.timeout or _torch.group_timeout(group)
        team, self.number = enlist(group, self, timeout)
        self.team, self._transports = team, Transports(team, self.number, timeout)
        sparse = self.partition == "tensors"
        self._stepper = Stepper(self.number, self.averager, self._service, self.overlap, sparse)
        team.side.services[f"state/{self.number}"] = self._service.serve
        team.side.services[f"step/{self.number}"] = self._stepper.lead
        team.gate.meet(Point.BUILD, self.number)
        self._lay_out()
        if share_weights:
            self._share_weights(range(len(self.params)))

    @property
    def group(self) -> dist.ProcessGroup:
        return self._group()

    # Layout.

    def _needs_repair(self) -> bool:
        return self.averager.broken is not None or self.params.changed() or self.layout_pending

    @property
    def layout_pending(self) -> bool:
        return self.team is not None and self.averager.reducer is None

    def repair(self) -> None:
        assert self.team is not None
        averager = self.averager
        mine = [averager.broken, averager.round, self.params.changed() or self.layout_pending]
        broken, running, stale = self.team.gate.union(bytes(map(bool, mine)), Point.REPAIR.value)
        if broken and running:
            raise self.team.watch.fail(
                "a backward pass raised on some ranks after their first gradient, while others "
                "went on or never got that far, so their gradients cannot be paired up; restart "
                "from a checkpoint"
            )
        if broken:
            with self.team.watch.together(Point.REPAIR.value):
                averager.drain()
        if stale:
            self._lay_out()

    def add_group(self) -> None:
        """Takes in the group that has just been appended."""
        known = len(self.params)
        self._lay_out()
        if self.team is not None and self.averager.reducer is not None:
            self._share_weights(range(known, len(self.params)))

    def _lay_out(self) -> None:
        """Plans for the parameters as they are now, and moves the state to its new owners."""
        params, team = Parameters(self.groups), self.team
        if team is not None:
            params.check_separate()
            modules = agreement.live_modules()
            ddp.adopt(modules)
            params.names = agreement.find_names(params, modules)
            first = self._stepper is None or self._stepper.steps == 0
            agreement.check_setup(team, self.base, self.options, params, params.names, first)
            layout = Layout.make(
                params, self.options, self.partition, team.link.rank, team.link.size
            )
        else:
            layout = Layout(params, whole_plan([p.numel() for p in params.tensors]), 0)
        plain_ = team is None and all(self.options.update_dtype(d) == d for d in params.dtypes)
        if plain_ and isinstance(self.updater, Plain):
            self.params, self.layout = params, layout
        else:
            loaded = self._migrate(layout)
            with self._service.changing():
                self._switch(layout, loaded, plain_)
        if not self._alone_for_good:
            self.averager.claim()

    def _migrate(self, layout: Layout) -> Loaded | None:
        """This rank's part of the current state, under a new layout."""
        if self.updater is None:
            return None
        old, new = self.params, layout.params
        kept = {old.numbers[key]: n for key, n in new.numbers.items() if key in old.numbers}
        kept = {was: now for was, now in kept.items() if old.shapes[was] == new.shapes[now]}
        same_dtype = {now for was, now in kept.items() if old.dtypes[was] == new.dtypes[now]}
        targets = {was: layout.parts[now] for was, now in kept.items() if now in layout.parts}
        if self.averager.reducer is None:  # the old layout has one owner, and that is this rank
            parts = reshard(self.layout.plan, lambda _, ps: self._read_own(ps), targets, old.shapes)
        else:
            self._make_gradients_plain()
            parts = reshard(self.layout.plan, self._read, targets, old.shapes)
        form = self.format()
        header = form.pack(self._extras())
        renumbered = ((kept[was], part) for was, part in parts)
        loaded = form.unpack(header, new, form.match(header, new), renumbered, same_dtype)
        if self.team is not None:
            self.team.gate.union(b"\0", Point.REPAIR.value)  # until no rank needs the old parts
        return loaded

    def _switch(self, layout: Layout, loaded: Loaded | None, plain_: bool) -> None:
        self.params, self.layout = layout.params, layout
        if loaded is not None:
            self._replace_state(loaded.state, plain_)
        if plain_:
            self.updater = Plain(self.groups, self.base, self.state)
        else:
            self.updater = Shard(layout, self.base, self.options, self.state)
        if loaded is not None:
            copy_scalar_attributes(loaded.carrier, self.updater.inner)
        if self._transports is not None:
            for device in dict.fromkeys(layout.params.devices):
                if device.type != "meta":
                    self._transports.connect(
                        self.group, device, self.options.grad_sync == "all_reduce"
                    )
            old = self.averager.reducer
            store = GradientStore(layout, self.options, self._transports, f"gradient/{self.number}")
            self.averager.reducer = Reducer(store, self.options, self._transports)
            if old is not None:
                self.averager.reducer.divide_by_all = old.divide_by_all
                old.store.close()
        self._state_changed()

    def _share_weights(self, params: Container[int]) -> None:
        """Copies the first rank's weights to all, as DDP does when it is built."""
        assert self.team is not None and self._transports is not None
        weights = Weights(self.params, 2 * self.options.bucket_bytes)
        with self.team.watch.together(Point.BUILD.value), torch.no_grad():
            for bucket in self.layout.plan.buckets:
                device = self.params.devices[bucket.spans[0].param]
                if device.type != "meta" and any(span.param in params for span in bucket.spans):
                    weights.share(bucket._replace(owner=0), self._transports.broadcaster(device))
            weights.finish_all()

    def _sharded_gradients(self) -> list[Tensor]:
        store = self.averager.reducer.store if self.averager.reducer else None
        grads: list[tuple[Tensor, Any]] = [(p, p.grad) for p in self.params.tensors]
        return [p for p, g in grads if type(g) is ShardedGradient and g.gradient.store is store]

    def _make_gradients_plain(self) -> None:
        assert self.averager.reducer is not None
        store = self.averager.reducer.store
        store.fetch(gradient for gradient in store.alive() if not gradient.unfinished)
        for param in self._sharded_gradients():
            grad: Any = param.grad
            if not grad.gradient.unfinished:
                param.grad = plain(grad)

    # Steps.

    def step(self) -> None:
        if self.team is None and not self._alone_for_good:
            self.has_peers()
        self.prepare()
        if isinstance(self.updater, Plain):
            self.updater.step()
            return
        assert self.updater is not None
        if self._stepper is None:
            with torch.no_grad():
                step_alone(self.layout, self.updater)
            return
        if Backward.current is not None:
            raise RuntimeError(
                "step() was called during a backward pass, before the gradients are averaged; "
                "call it after backward() has returned"
            )
        self.averager.claim()
        self.averager.check_finished()
        self.notify_join()
        self._stepper.step(self.updater)

    def finish_round(self) -> None:
        assert self.team is not None
        self.averager.finish_round(self.team.watch.following)

    def begin_following(self) -> None:
        """The shard is about to hold the other ranks' gradients, of which DDP gives this one none."""
        self.overlap.settle()
        for param in self._sharded_gradients():
            param.grad = None

    def follow_step(self, meeting: Meeting) -> None:
        assert self._stepper is not None and isinstance(self.updater, Shard)
        self._stepper.follow(self.updater, meeting)

    # State.

    def format(self) -> PlainFormat:
        assert self.updater is not None
        return PlainFormat(self.base, self.options, self.groups, self.updater.inner)

    def header(self) -> dict[str, Any]:
        """The plain state dict without any parameter's state."""
        return self.format().pack(self._extras())

    def state_dict(self) -> dict[str, Any]:
        self.check_open()
        if self.averager.reducer is None:
            return self.format().pack(self.state)
        params = self.params
        whole = whole_plan(self.layout.plan.numels).parts(0)
        parts = reshard(self.layout.plan, self._read, whole, params.shapes)
        state = {params.tensors[n]: with_strides_of(params.tensors[n], s) for n, s in parts}
        return self.format().pack(state | self._extras())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.meet(Point.LOAD_STATE)
        self.install(self.attempt(Point.LOAD_STATE, lambda: self.stage(state_dict)))

    def stage(self, state_dict: Mapping[str, Any]) -> Loaded:
        """Checks a plain state dict, and copies this rank's part of it."""
        form = self.format()
        keys = form.match(state_dict, self.params)

        def read(rank: int, params: list[int]) -> dict[int, State]:
            return {param: state_dict["state"].get(keys[param], {}) for param in params}

        plan = whole_plan(self.layout.plan.numels)
        parts = reshard(plan, read, self.layout.parts, self.params.shapes)
        return form.unpack(state_dict, self.params, keys, parts)

    def attempt(self, point: Point, action: Callable[[], Any]) -> Any:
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
            raise RuntimeError(
                f"{point.value} failed on {self.team.watch.name(problem[:1])}: {problem[1]}"
            )
        return result

    def install(self, loaded: Loaded) -> None:
        """Replaces the state and the hyperparameters. All ranks call this together."""
        assert self.updater is not None
        with self._service.changing():
            self._replace_state(loaded.state, isinstance(self.updater, Plain))
            for group, values in zip(self.groups, loaded.groups):
                kept = {key: group[key] for key in ("params", "param_names") if key in group}
                group.clear()  # in place: schedulers and wrappers hold these dicts
                group.update(kept | values)
            copy_scalar_attributes(loaded.carrier, self.updater.inner)
            self._state_changed()

    def _replace_state(self, state: State, plain_: bool) -> None:
        self.state.clear()
        for key, value in state.items():
            self.state[key] = (
                with_strides_of(key, value) if plain_ and isinstance(key, Tensor) else value
            )

    def _state_changed(self) -> None:
        if self.team is not None:
            self.team.side.copier.mark(set(self.params.devices))
            # torch.distributed.checkpoint takes a step on ranks whose state is empty.
            if any(self.team.gate.union(bytes([bool(self.state)]), "a change of state")):
                self.state.setdefault(self.params.tensors[0], {})

    def _extras(self) -> State:
        return {key: value for key, value in self.state.items() if not isinstance(key, Tensor)}

    def _read_own(self, params: Iterable[int]) -> dict[int, State]:
        return {param: dict(self.state.get(self.params.tensors[param], {})) for param in params}

    def _read(self, rank: int, params: list[int]) -> Mapping[int, State]:
        assert self.team is not None
        if rank == self.layout.rank:
            with self._service.serve(rank, params, self._service.version, 0) as own:
                return own
        watch = self.team.watch
        fields = {
            "params": params,
            "version": self._service.version,
            "seconds": watch.timeout_seconds,
        }
        return watch.ask(rank, f"state/{self.number}", "its optimizer state", **fields)


def _nothing() -> None:
    pass


def _connect_waiting(share_weights: bool) -> None:
    while _unconnected:
        engine = _unconnected.pop(0)
        if engine.averager.hooks.params:  # else a newer optimizer has replaced it
            engine._connect(share_weights)
    _await_first_forward()


def _await_first_forward() -> None:
    """With a late process group, the last chance to share weights is before the first forward."""
    one_of_several = launched_ranks(os.environ) > 1 or multiprocessing.parent_process() is not None
    if _unconnected and one_of_several and not _forward_hook:
        _forward_hook.append(nn.modules.module.register_module_forward_pre_hook(_before_forward))
    elif not _unconnected and _forward_hook:
        _forward_hook.pop().remove()


def _before_forward(module: nn.Module, args: Any) -> None:
    if torch.compiler.is_compiling() or not (_forward_hook and torch.is_grad_enabled()):
        return
    if dist.is_initialized():
        _forward_hook.pop().remove()
        # One rank alone may run a forward pass. Then the weights are only compared, in step().
        if all_arrive(dist.group.WORLD, _ARRIVAL_SECONDS):
            _connect_waiting(share_weights=True)
