"""Notices a script's optimizers and DDP wrappers, and shards each optimizer that a wrapper covers.

Either may be built first, and state may be loaded after both. So the moment is the wrapper's first
forward pass with gradients, which all ranks reach, and which comes before the memory peak. It is
earlier if a framework resumes, and with no wrapper it is the first step.

torch has no hook for a new optimizer or before ``load_state_dict`` of every class, so this wraps
those methods, and each optimizer class's ``step``, for the life of the process. That costs a few
dictionary look-ups a step. Each attempt to shard also costs one full garbage collection, so that
all ranks see the same optimizers, whenever their collectors last ran.
"""

import functools
import gc
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from .. import _torch, ddp, resume
from ..flags import read_options, with_flags
from ..layout.notice import notify_plain
from ..layout.parameters import listed
from ..optimizer import ShardedOptimizer
from ..update.inner.inner_class import InnerClass
from . import messages, vote
from .in_place import InPlace, shard_for_script
from .obstacles import sharded_already, wrapped_by
from .report import Report
from .wide_state import WideState

_ATTEMPTS = 3
_SHARDS_ITSELF = "its code, or that of a wrapper around it, divides the work among the ranks"
_UNWRAPPED = (
    "no DistributedDataParallel wrapper covers its parameters (a single process, FSDP and "
    "DeepSpeed are left alone; for a script that all-reduces by hand, see docs/run.rst)"
)
_NOT_CALLED = "the ranks have not all called its DistributedDataParallel wrapper before a step"
_COMPILED = "it has no DistributedDataParallel wrapper, and its step runs inside torch.compile"


@dataclass
class _Plain:
    """What is known of an optimizer that is not sharded."""

    reason: str | None = None  # why it never will be
    attempts: int = 0
    steps: int = 0
    stepping: bool = False
    # One attempt between two steps keeps the ranks' votes in line, whatever passes one runs alone.
    due: bool = True


class Observer(Protocol):
    """Stands around each step of the script's optimizers, as ``compare`` does to record it."""

    shards: bool  # if not, all optimizers stay plain

    def step(self, optimizer: Optimizer, step: Callable[..., Any], args: Any, kw: Any) -> Any: ...


class _InternalOptimizers:
    """Those that a sharded optimizer builds, to step its shard or to try out the user's class."""

    def __init__(self) -> None:
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._building: list[int] = []  # the threads that are inside a constructor for us
        plain_initialize = InnerClass.initialize

        @functools.wraps(plain_initialize)
        def initialize(*args: Any, **kw: Any) -> None:
            self._building.append(threading.get_ident())
            try:
                plain_initialize(*args, **kw)
            finally:
                self._building.remove(threading.get_ident())

        InnerClass.initialize = initialize  # type: ignore[method-assign]

    def claims(self, optimizer: Optimizer) -> bool:
        """Asked when an optimizer is built, and again whenever it loads state."""
        if threading.get_ident() in self._building:
            self._known.add(optimizer)
        return optimizer in self._known


def start(
    flags: dict[str, Any],
    notes: str | None = None,
    require: bool = False,
    observer: Observer | None = None,
) -> None:
    watcher = Watcher(read_options(flags), Report(notes, require), observer)
    _torch.optim.on_new_optimizer(watcher.notice_optimizer)
    messages.install(lambda: not watcher.script_shards)


class Watcher:
    def __init__(self, options: dict[str, Any], report: Report, observer: Observer | None) -> None:
        self._options, self._report, self._observer = options, report, observer
        self._shards = observer is None or observer.shards
        # In the order of building, which is the same on every rank.
        self._plain: weakref.WeakKeyDictionary[Optimizer, _Plain] = weakref.WeakKeyDictionary()
        self._wrappers = ddp.ScriptWrappers(self._before_forward)
        self.script_shards = False  # whether it has built a ShardedOptimizer itself
        self._internal = _InternalOptimizers()
        self._wide_state = WideState()
        if self._shards:
            resume.install()
        if self._shards and "master_dtype" in options:
            self._wide_state.watch_loads(self._may_be_sharded)
        self._follow_sharded_steps()

    def _may_be_sharded(self, optimizer: Optimizer) -> bool:
        known = self._plain.get(optimizer) if type(optimizer).__hash__ is not None else None
        return known is not None and not known.reason

    # Noticing.

    def notice_optimizer(self, optimizer: Optimizer) -> None:
        # torch's base class has no step. It is built only to check parameter groups.
        if type(optimizer).__hash__ is None or type(optimizer) is Optimizer:
            return
        if isinstance(optimizer, ShardedOptimizer):
            self.script_shards |= not isinstance(optimizer, InPlace)
            self._report.built(optimizer)
        elif not self._internal.claims(optimizer):
            self._plain.setdefault(optimizer, _Plain(None if self._shards else "as asked"))
            self._report.built(optimizer)
            self._divert_step(type(optimizer))
            self._divert_load(type(optimizer))

    def _divert_step(self, cls: type[Optimizer]) -> None:
        """Schedulers and Accelerate keep the class's ``step`` from before the object changed.

        See ``patch_track_step_called`` in torch/optim/lr_scheduler.py, and
        ``AcceleratedOptimizer.__init__`` in accelerate/optimizer.py.
        """
        plain_step: Any = cls.step
        if hasattr(plain_step, "diverted"):
            return

        # torch's own classes break the graph anyway: see _use_grad_for_differentiable in
        # torch/optim/optimizer.py. Another may be compiled with fullgraph=True, so it must not.
        may_break_graph = cls.__module__.startswith("torch.optim.") or self._observer is not None

        @torch.compiler.assume_constant_result  # so it runs while the step is traced
        def note_tracing() -> bool:
            for optimizer in [each for each in self._plain if type(each) is cls]:
                self._report_traced(optimizer)
            return True

        @functools.wraps(plain_step)
        def step(optimizer: Optimizer, *args: Any, **kw: Any) -> Any:
            unseen = torch.compiler.is_compiling() and not may_break_graph and note_tracing()
            known = None if unseen else self._before_step(optimizer, [*args, *kw.values()])
            # Not where a subclass's step has come here through super().
            if isinstance(optimizer, InPlace) and optimizer._base_cls.step is step:
                return InPlace.step(optimizer, *args, **kw)
            if known is None:
                return plain_step(optimizer, *args, **kw)
            known.stepping = True
            try:
                return self._take_step(optimizer, plain_step, args, kw)
            finally:
                known.stepping, known.due = False, True

        vars(step).update(vars(plain_step), diverted=True)  # `bare_step` must skip both wrappers
        cls.step = step  # type: ignore[assignment,method-assign]

    def _divert_load(self, cls: type[Optimizer]) -> None:
        owner: Any = next(base for base in cls.__mro__ if "load_state_dict" in vars(base))
        plain_load = owner.load_state_dict
        if hasattr(plain_load, "diverted"):
            return

        @functools.wraps(plain_load)
        def load_state_dict(optimizer: Optimizer, *args: Any, **kw: Any) -> Any:
            if self._may_be_sharded(optimizer) and resume.is_mapped([*args, kw]):
                self._attempt_if_due(optimizer)
                if isinstance(optimizer, InPlace):
                    return optimizer.load_state_dict(*args, **kw)
            return plain_load(optimizer, *args, **kw)

        vars(load_state_dict)["diverted"] = True
        owner.load_state_dict = load_state_dict

    def _follow_sharded_steps(self) -> None:
        sharded_step = ShardedOptimizer.step

        @_torch.compiler.never_compile
        def step(optimizer: Optimizer, *args: Any, **kw: Any) -> Any:
            return self._take_step(optimizer, sharded_step, args, kw)

        functools.update_wrapper(step, sharded_step)
        ShardedOptimizer.step = step  # type: ignore[assignment,method-assign]

    def _take_step(self, optimizer: Optimizer, step: Any, args: Any, kw: Any) -> Any:
        def reported(*args: Any, **kw: Any) -> Any:
            try:
                result = step(optimizer, *args, **kw)
            except Exception as error:
                if isinstance(optimizer, InPlace):
                    messages.reword(error)
                raise
            if self._shards and type(optimizer).__hash__ is not None:
                self._report_step(optimizer)
            return result

        if self._observer is None or wrapped_by(optimizer):
            return reported(*args, **kw)
        return self._observer.step(optimizer, reported, args, kw)

    def _report_traced(self, optimizer: Optimizer) -> None:
        """Its steps will not be seen. If a wrapper covers it, that may yet shard it."""
        if self._covering(optimizer):
            self._report.waiting(optimizer, _NOT_CALLED)
        elif self._averages_by_hand(optimizer):
            self._report.unsharded(optimizer, _COMPILED)
        else:
            self._report_step(optimizer)

    @_torch.compiler.never_compile
    def _report_step(self, optimizer: Optimizer) -> None:
        if isinstance(optimizer, ShardedOptimizer):
            return self._report.check(optimizer)
        known = self._plain[optimizer]
        known.steps += 1
        if known.steps == 1 and sharded_already(optimizer, list(self._plain)):
            known.reason = _SHARDS_ITSELF
        if known.reason:
            self._report.unsharded(optimizer, known.reason)
        elif inner := wrapped_by(optimizer):
            self._report.wrapper(optimizer, inner)
        elif self._group(optimizer) is None:
            self._report.unsharded(optimizer, _UNWRAPPED)
        elif known.steps < _ATTEMPTS:
            self._report.waiting(optimizer, _NOT_CALLED)
        else:
            self._report.unsharded(optimizer, _NOT_CALLED)

    # The moments to shard at.

    @_torch.compiler.never_compile
    def _before_forward(self, wrapper: nn.Module, args: Any) -> None:
        if torch.is_grad_enabled() and self._due(wrapper):
            gc.collect()  # else ranks would differ in the discarded optimizers that they still have
            for optimizer in self._due(wrapper):
                self._attempt(optimizer)

    @_torch.compiler.never_compile
    def _before_step(self, optimizer: Optimizer, arguments: list[Any]) -> _Plain | None:
        """Lightning runs the forward pass in a closure, when the plain step is under way."""
        known = self._plain.get(optimizer) if type(optimizer).__hash__ is not None else None
        if known is None or known.stepping:
            return None
        if any(map(callable, arguments)) or self._averages_by_hand(optimizer):
            self._attempt_if_due(optimizer)
        known.due = False
        if optimizer in self._plain:
            self._wide_state.narrow(optimizer)
        return known

    def _after_reset(self, optimizer: Optimizer) -> None:
        """A backward pass may come next, for which DDP's reduction has been taken over."""
        self._wrappers.join_with(optimizer, [])
        self._plain[optimizer] = _Plain()
        if self._covering(optimizer):
            self._attempt(optimizer)

    def _due(self, wrapper: nn.Module) -> list[Optimizer]:
        return [
            optimizer
            for optimizer, known in list(self._plain.items())
            if known.due and not known.reason and wrapper in self._covering(optimizer)
        ]

    def _covering(self, optimizer: Optimizer) -> list[nn.Module]:
        if wrapped_by(optimizer):  # the one inside is sharded instead
            return []
        return self._wrappers.covering(listed(optimizer.param_groups))

    def _averages_by_hand(self, optimizer: Optimizer) -> bool:
        """The user says so. The optimizer's steps check that the ranks are replicas."""
        external = self._options.get("grad_sync") == "external" and dist.is_initialized()
        return external and not wrapped_by(optimizer) and not self._covering(optimizer)

    def _group(self, optimizer: Optimizer) -> dist.ProcessGroup | None:
        if wrappers := self._covering(optimizer):
            return self._wrappers.group(wrappers[0])
        return dist.group.WORLD if self._averages_by_hand(optimizer) else None

    # Sharding.

    def _attempt_if_due(self, optimizer: Optimizer) -> None:
        known = self._plain[optimizer]
        if known.due and not known.reason and self._group(optimizer) is not None:
            gc.collect()
            if self._group(optimizer) is not None:  # its wrapper may have been a discarded one
                self._attempt(optimizer)

    def _attempt(self, optimizer: Optimizer) -> None:
        known, group = self._plain[optimizer], self._group(optimizer)
        assert group is not None
        known.due, known.attempts = False, known.attempts + 1
        if sharded_already(optimizer, list(self._plain)):
            known.reason = _SHARDS_ITSELF
        elif group.size() == 1 and not self._options.keys() & {"offload_state", "master_dtype"}:
            known.reason = "there is only one rank"
        else:
            known.reason = self._shard(optimizer, group, last=known.attempts == _ATTEMPTS)
            if known.reason:
                notify_plain(type(optimizer).__name__, with_flags(known.reason))
        if known.reason:
            self._report.unsharded(optimizer, known.reason, group)
        elif isinstance(optimizer, InPlace):
            self._report.restart(optimizer)
            self._report.check(optimizer)

    def _shard(self, optimizer: Optimizer, group: dist.ProcessGroup, last: bool) -> str | None:
        """Returns why it never can, which all ranks agree on."""
        wrappers, tensors = self._covering(optimizer), listed(optimizer.param_groups)
        names = {key: name for w in wrappers for key, name in self._wrappers.names(w).items()}
        params = [names[id(p)] for p in tensors if id(p) in names]
        params = params or [str(tuple(tensor.shape)) for tensor in tensors]
        objection = self._wrappers.obstacle(wrappers)
        outcome = vote.vote(group, type(optimizer).__name__, params, objection)
        if outcome == vote.LATE:
            late = "some rank has no such optimizer, or does not train with it at the same time"
            return late if last else None
        if outcome != vote.YES:
            return outcome
        options = dict(self._options)
        if group is not dist.group.WORLD:
            options["process_group"] = group
        try:
            shard_for_script(optimizer, options, self._after_reset)
        except Exception as error:  # the script works without us, so it must go on
            return str(error) or type(error).__name__
        del self._plain[optimizer]
        self._wrappers.join_with(optimizer, wrappers)
        return None
