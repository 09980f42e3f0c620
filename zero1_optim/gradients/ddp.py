"""Finds DistributedDataParallel wrappers, and learns before each backward what they will do."""

import enum
import gc
import warnings
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .. import _torch
from .._registry import registry
from ..comm.gate import Point
from ..comm.team import in_order
from . import modules
from .backward import Backward

# We keep this flag an int. DDP's forward() sets a bool, so one that skips our hooks leaves a trace.
_TRACE = "require_forward_param_sync"
_BACKWARD_IS_DUE = 2  # its value where the last optimizer went between forward and backward


class Intent(enum.Enum):
    """What the next backward pass does with a wrapper's gradients."""

    UNKNOWN = enum.auto()  # a forward went around our hooks, or this is its second backward
    LOCAL = enum.auto()  # under no_sync
    BARE = enum.auto()  # no forward went through the wrapper, so they stay local too
    DDP = enum.auto()  # the wrapper averages them
    TAKEN = enum.auto()  # it would have, but we do


class _Off(int):
    """Our value of ``require_backward_grad_sync``, which can be told from the user's False."""


class Wrapper:
    def __init__(self, ddp: nn.Module) -> None:
        self.ddp: Callable[[], Any] = weakref.ref(ddp)
        self.announced = Intent.UNKNOWN  # by a forward pass, since the last backward pass
        self.graphs = 0  # of its forward passes outside no_sync, that no backward pass has freed
        self.pending: frozenset[int] = frozenset()  # what those may still reach, by id()
        self.in_forward = False
        self.warned = False
        self._found_customised = False
        self.idle = False  # in a forward pass for which DDP needs no reducer
        self.own_passes = 0  # backward passes that its present reducer has averaged
        self.handles = [
            ddp.register_forward_pre_hook(_before_forward),
            ddp.register_forward_hook(_after_forward, always_call=True),
        ]
        flag = vars(ddp).get(_TRACE, True)
        vars(ddp)[_TRACE] = True if flag == _BACKWARD_IS_DUE else int(flag)

    def note_forwards(self) -> None:
        ddp = self.ddp()
        if getattr(ddp, _TRACE, None) is True:
            vars(ddp)[_TRACE] = 1
            self.note_forward(True)

    def note_forward(self, synchronized: bool) -> None:
        if synchronized:
            self.pending = self.covered
        if self.announced in (Intent.UNKNOWN, Intent.LOCAL):  # no_sync does not undo a forward
            self.announced = Intent.UNKNOWN if synchronized else Intent.LOCAL

    def intent(self, params: Iterable[int]) -> Intent:
        """A pass through the bare module is local under DDP, as for per-sample gradients."""
        self.note_forwards()
        bare = self.announced is Intent.UNKNOWN and self.pending.isdisjoint(params)
        return Intent.BARE if bare else self.announced

    @cached_property
    def covered(self) -> frozenset[int]:
        return frozenset(map(id, _torch.ddp_parameters(self.ddp())))

    @cached_property
    def ignored(self) -> frozenset[int]:
        return frozenset(map(id, _torch.ddp_ignored_parameters(self.ddp()))) - self.covered

    @cached_property
    def sparse(self) -> bool:
        kinds = nn.Embedding, nn.EmbeddingBag
        tables = (m for m in self.ddp().module.modules() if isinstance(m, kinds))
        return any(table.sparse and id(table.weight) in self.covered for table in tables)

    @cached_property
    def ranks(self) -> list[int]:
        return dist.get_process_group_ranks(self.ddp().process_group)

    @property
    def joining(self) -> bool:
        ddp = self.ddp()
        return ddp is not None and _torch.join_config(ddp).enable

    @property
    def _customised(self) -> bool:
        ddp = self.ddp()
        if not (self._found_customised or isinstance(ddp.reducer, _Absent)):
            self._found_customised = _torch.ddp_reduces_in_its_own_way(ddp)
        return self._found_customised

    def holds_any(self, keys: Iterable[int]) -> bool:
        return not (self.covered.isdisjoint(keys) and self.ignored.isdisjoint(keys))

    def obstacle(self, taking: set[int]) -> str | None:
        """Why the reduction must stay with DDP, given the parameters that optimizers would take."""
        if not self.covered <= taking:
            return "it also averages parameters that no such optimizer holds"
        if self.sparse:
            return "it has a layer with sparse gradients"
        if self._customised:
            return "it has a communication hook, a static graph or a delayed reduction"
        return "it is under Join" if self.joining else None

    def leave_forward(self) -> None:
        ddp = self.ddp()
        self.in_forward = self.idle = False
        if ddp is not None and isinstance(ddp.require_backward_grad_sync, _Off):
            ddp.require_backward_grad_sync = True
            ddp.require_forward_param_sync = True  # it goes on sharing its buffers
        self.note_forwards()

    def backward_ended(self, reached: set[int], kept_graph: bool) -> None:
        if self.intent(reached) not in (Intent.LOCAL, Intent.BARE):
            self.graphs = max(self.graphs, 1) - (not kept_graph)
            if not self.graphs:  # DDP waits for the rest, as of another head, unless it is unused
                unused = getattr(self.ddp(), "find_unused_parameters", True)
                self.pending = frozenset() if unused else self.pending - reached
        self.own_passes += self.announced is Intent.DDP
        # Lightning's manual optimization runs several backward passes inside one forward.
        if self.announced is not Intent.LOCAL and not self.in_forward:
            self.announced = Intent.UNKNOWN

    def free_buckets(self) -> None:
        ddp = self.ddp()
        if not isinstance(ddp.reducer, _Absent):
            _torch.ddp_drop_reducer(ddp, _Absent(self, "reducer"), _Absent(self, "logger"))
            self.own_passes = 0

    @_torch.never_compile
    def restore_buckets(self) -> None:
        ddp = self.ddp()
        if not isinstance(ddp.reducer, _Absent):
            return
        trainable = {param: param.requires_grad for param in ddp.module.parameters()}
        try:
            for param in trainable:  # as they were when DDP was built
                param.requires_grad = id(param) in self.covered
            with torch.inference_mode(False), torch.enable_grad():
                _torch.ddp_make_reducer(ddp)
        finally:
            for param, was in trainable.items():
                param.requires_grad = was


class _Absent:
    """Stands for DDP's reducer or logger while we average, and their buckets would be wasted.

    Whatever needs them brings them back: a forward pass that we do not take over, Join, or a new
    communication hook. So the wrapper works as before, also after the optimizer has gone.
    """

    def __init__(self, wrapper: Wrapper, name: str) -> None:
        self._wrapper, self._name = wrapper, name

    @_torch.never_compile_callback
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if self._wrapper.idle and name == _torch.DDP_REBUILD:
            return bool  # whose call says that nothing was rebuilt
        self._wrapper.restore_buckets()
        return getattr(getattr(self._wrapper.ddp(), self._name), name)


@_torch.never_compile_callback
def _built(ddp: nn.Module) -> None:
    modules.note(ddp)
    if registry.averagers and ddp not in registry.wrappers:
        _notice(ddp)
        registry.collection_is_due = True


_torch.on_ddp_reducer_made(_built)


def withheld(wrappers: list[tuple[Wrapper, Intent]]) -> set[int]:
    """The parameters, by id(), that DDP averages itself in this pass, or leaves local."""

    def covered(*intents: Intent) -> set[int]:
        return set().union(*(w.covered for w, intent in wrappers if intent in intents))

    # A module that was wrapped anew may still be in its old wrapper.
    local = covered(Intent.LOCAL, Intent.BARE)
    return covered(Intent.DDP) | (local and local - covered(Intent.TAKEN, Intent.UNKNOWN))


def taken_over() -> set[int]:
    """The parameters, by id(), whose optimizers were asked to average in DDP's place."""
    modes = ("reduce_scatter", "all_reduce")
    return set().union(
        *(a.hooks.params for a in registry.averagers if a.options.grad_sync in modes)
    )


def collect_garbage_optimizers() -> None:
    """One in a reference cycle would go on averaging until each rank happened to collect it.

    A collection is slow, so one serves all the optimizers and wrappers built since the last.
    """
    due, registry.collection_is_due = registry.collection_is_due, False
    if due and any(averager.reducer is not None for averager in registry.averagers):
        gc.collect()


def _meet_before_rebuild(wrapper: Wrapper) -> None:
    """DDP is about to wait for a broadcast in a call that blocks other threads' use of CUDA.

    A peer that is still reading this rank's state, as after the first step, would get no answer.
    """
    Backward.settle()
    covering = [a for a in registry.averagers if not wrapper.covered.isdisjoint(a.hooks.params)]
    reducers = [a.reducer for a in covering if a.reducer and not a.params.on_cpu]
    for team in in_order({reducer.channel.team for reducer in reducers}):
        team.gate.meet(Point.DDP_REBUILD)


def watch() -> None:
    """Hooks the wrappers that exist. `_built` does so for later ones."""
    for module in modules.live_modules():
        if "_forward_pre_hooks" in vars(module):
            _notice(module)


def unwatch() -> None:
    for ddp, wrapper in list(registry.wrappers.items()):
        wrapper.leave_forward()
        if wrapper.announced in (Intent.DDP, Intent.TAKEN) and vars(ddp)[_TRACE]:
            vars(ddp)[_TRACE] = _BACKWARD_IS_DUE
        for handle in wrapper.handles:
            handle.remove()
    registry.wrappers.clear()


def wrappers(params: Iterable[int]) -> list[Wrapper]:
    """The wrappers that hold any of these parameters, by id()."""
    return [
        wrapper
        for ddp, wrapper in list(registry.wrappers.items())
        if hasattr(ddp, "reducer") and wrapper.holds_any(params)
    ]


def intents(params: Iterable[int]) -> list[tuple[Wrapper, Intent]]:
    return [(wrapper, wrapper.intent(params)) for wrapper in wrappers(params)]


def note_step(params: Iterable[int]) -> None:
    """A graph that one backward pass has used is not expected to outlast the step."""
    for wrapper in list(registry.wrappers.values()):
        if wrapper.pending and wrapper.announced not in (Intent.DDP, Intent.TAKEN):
            wrapper.pending = wrapper.pending.difference(params)


def _notice(module: nn.Module) -> None:
    if isinstance(module, DistributedDataParallel) and module not in registry.wrappers:
        registry.wrappers[module] = Wrapper(module)


# The hooks hold no state, so a copy of a wrapper that carries them is harmless.


@_torch.never_compile
def _before_forward(ddp: Any, args: Any) -> None:
    collect_garbage_optimizers()
    wrapper = registry.wrappers.get(ddp)
    if wrapper is None:
        return
    # Ctrl-C skips the hook after forward, and a copy has our hooks twice.
    if wrapper.in_forward and wrapper.announced is Intent.TAKEN:
        wrapper.announced = Intent.UNKNOWN
    wrapper.leave_forward()
    if not torch.is_grad_enabled():
        if _torch.in_autograd_function():  # a reentrant checkpoint repeats it during backward
            wrapper.note_forward(ddp.require_backward_grad_sync)
        return
    wrapper.in_forward = True
    taking = taken_over()
    wanted = not wrapper.covered.isdisjoint(taking)
    obstacle = wrapper.obstacle(taking) if wanted else None
    wrapper.idle = wanted and not obstacle and wrapper.announced is not Intent.DDP
    if wrapper.idle and ddp.require_backward_grad_sync:
        wrapper.free_buckets()
    elif wrapper.own_passes == _torch.ddp_rebuilds_after(ddp) and not wrapper.joining:
        _meet_before_rebuild(wrapper)
    wrapper.note_forward(ddp.require_backward_grad_sync)
    if not ddp.require_backward_grad_sync:
        return
    wrapper.graphs = 1 + wrapper.graphs * (wrapper.announced in (Intent.DDP, Intent.TAKEN))
    if obstacle and not wrapper.warned:
        wrapper.warned = True
        warnings.warn(
            f"DistributedDataParallel keeps averaging the gradients, despite grad_sync: {obstacle}",
            stacklevel=2,
        )
    if wrapper.idle:
        wrapper.announced = Intent.TAKEN
        ddp.require_backward_grad_sync = _Off()  # as under no_sync: its reducer stays idle
    else:
        wrapper.announced = Intent.DDP


@_torch.never_compile
def _after_forward(ddp: Any, args: Any, output: Any) -> None:
    if (wrapper := registry.wrappers.get(ddp)) is not None:
        wrapper.leave_forward()
