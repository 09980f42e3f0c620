"""Notices a script's optimizers and DDP wrappers, and shards each optimizer that a wrapper covers.

Either may be built first, and state may be loaded after both. So the moment is the wrapper's first
forward pass with gradients, which all ranks reach, and which comes before the memory peak.
"""

import functools
import gc
import sys
import traceback
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .. import _torch
from ..flags import read_options
from ..layout.parameters import listed
from ..optimizer import ShardedOptimizer
from . import vote
from .in_place import InPlace, shard_for_script
from .obstacles import obstacle, sharded_already, wrapped_by
from .report import Report
from .wide_state import WideState

_ATTEMPTS = 3
_OUR_BUILDERS = (
    "zero1_optim.update.",
    "zero1_optim.memory.",
    "zero1_optim.optimizer",
    InPlace.__module__,
)


@dataclass
class _Plain:
    """What is known of an optimizer that is not sharded."""

    reason: str | None = None  # why it never will be
    attempts: int = 0
    # One attempt between two steps keeps the ranks' votes in line, whatever passes one runs alone.
    due: bool = True


def start(flags: dict[str, Any], unreported: str | None) -> None:
    watcher = Watcher(read_options(flags), Report(unreported))
    _torch.on_new_optimizer(watcher.notice_optimizer)
    nn.modules.module.register_module_module_registration_hook(watcher.notice_module)
    _add_to_later_joins(watcher.sharded)
    _torch.ddp_pickle_without_hooks_of("zero1_optim.")


class Watcher:
    def __init__(self, options: dict[str, Any], report: Report) -> None:
        self._options, self._report = options, report
        # These are in the order of building, which is the same on every rank.
        self._plain: weakref.WeakKeyDictionary[Optimizer, _Plain] = weakref.WeakKeyDictionary()
        self._wrappers: weakref.WeakKeyDictionary[DistributedDataParallel, dict[int, str]]
        self._wrappers = weakref.WeakKeyDictionary()
        self.sharded: weakref.WeakKeyDictionary[Optimizer, list[weakref.ref[nn.Module]]]
        self.sharded = weakref.WeakKeyDictionary()
        self._wide_state = WideState()
        if "master_dtype" in options:
            self._wide_state.watch_loads(self._may_be_sharded)

    def _may_be_sharded(self, optimizer: Optimizer) -> bool:
        known = self._plain.get(optimizer) if type(optimizer).__hash__ is not None else None
        return known is not None and not known.reason

    # Noticing.

    def notice_optimizer(self, optimizer: Optimizer) -> None:
        frames = traceback.walk_stack(sys._getframe())
        if isinstance(optimizer, ShardedOptimizer):
            self._report.nothing("the script builds a ShardedOptimizer itself")
        elif any(f.f_globals.get("__name__", "").startswith(_OUR_BUILDERS) for f, _ in frames):
            return
        elif type(optimizer).__hash__ is not None:
            self._plain.setdefault(optimizer, _Plain())
            self._divert_step(type(optimizer))

    @_torch.only_inline  # a forward pass may make modules
    def notice_module(self, module: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(module, DistributedDataParallel) and module not in self._wrappers:
            self._wrappers[module] = {}
            module.register_forward_pre_hook(self._before_forward)

    def _divert_step(self, cls: type[Optimizer]) -> None:
        """Schedulers and Accelerate keep the class's ``step`` from before the object changed."""
        plain_step: Any = cls.step
        if hasattr(plain_step, "diverted"):
            return

        @functools.wraps(plain_step)
        def step(optimizer: Optimizer, *args: Any, **kw: Any) -> Any:
            compiling = torch.compiler.is_compiling()
            known = None if compiling else self._before_step(optimizer, [*args, *kw.values()])
            # Not where a subclass's step has come here through super().
            if isinstance(optimizer, InPlace) and optimizer._base_cls.step is step:
                return InPlace.step(optimizer, *args, **kw)
            try:
                return plain_step(optimizer, *args, **kw)
            finally:
                if known is not None:
                    self._after_plain_step(optimizer, known)

        vars(step).update(vars(plain_step), diverted=True)  # `bare_step` must skip both wrappers
        cls.step = step  # type: ignore[assignment,method-assign]

    # The moments to shard at.

    @_torch.never_compile
    def _before_forward(self, wrapper: DistributedDataParallel, args: Any) -> None:
        if wrapper in self._wrappers and torch.is_grad_enabled() and self._due(wrapper):
            gc.collect()  # else ranks would differ in the discarded optimizers that they still have
            for optimizer in self._due(wrapper):
                self._attempt(optimizer)

    def _before_step(self, optimizer: Optimizer, arguments: list[Any]) -> _Plain | None:
        """Lightning runs the forward pass in a closure, when the plain step is under way."""
        known = self._plain.get(optimizer)
        if known is None:
            return None
        if known.due and not known.reason and any(map(callable, arguments)):
            if self._covering(optimizer):
                gc.collect()
                self._attempt(optimizer)
        known.due = False
        if optimizer in self._plain:
            self._wide_state.narrow(optimizer)
        return known

    def _after_reset(self, optimizer: Optimizer) -> None:
        """A backward pass may come next, for which DDP's reduction has been taken over."""
        del self.sharded[optimizer]
        self._plain[optimizer] = _Plain()
        if self._covering(optimizer):
            self._attempt(optimizer)

    def _after_plain_step(self, optimizer: Optimizer, known: _Plain) -> None:
        known.due = True
        name = type(optimizer).__name__
        if known.reason:
            self._report.nothing(f"{name} stays plain, as {known.reason}")
        elif not self._covering(optimizer):
            self._report.nothing(
                f"no DistributedDataParallel wrapper covers the parameters of {name} (a single "
                "process, FSDP and DeepSpeed are left alone)"
            )

    def _due(self, wrapper: DistributedDataParallel) -> list[Optimizer]:
        return [
            optimizer
            for optimizer, known in list(self._plain.items())
            if known.due and not known.reason and wrapper in self._covering(optimizer)
        ]

    def _covering(self, optimizer: Optimizer) -> list[DistributedDataParallel]:
        if not self._wrappers or wrapped_by(optimizer):  # the one inside is sharded instead
            return []
        ids = list(map(id, listed(optimizer.param_groups)))
        return [w for w in list(self._wrappers) if not self._names(w).keys().isdisjoint(ids)]

    def _names(self, wrapper: DistributedDataParallel) -> dict[int, str]:
        """Of the parameters that it keeps equal on all ranks, by id()."""
        names = self._wrappers[wrapper]
        if not names and hasattr(wrapper, "reducer"):
            ignored = set(map(id, _torch.ddp_ignored_parameters(wrapper)))
            named = wrapper.module.named_parameters()
            names.update({id(p): name for name, p in named if id(p) not in ignored})
        return names

    # Sharding.

    def _attempt(self, optimizer: Optimizer) -> None:
        known, name = self._plain[optimizer], type(optimizer).__name__
        wrappers = self._covering(optimizer)
        group = wrappers[0].process_group
        known.due, known.attempts = False, known.attempts + 1
        if sharded_already(optimizer, list(self._plain)):
            known.reason = "it is sharded already"
        elif group.size() == 1 and not self._options.keys() & {"offload_state", "master_dtype"}:
            known.reason = "there is only one rank"
        else:
            known.reason = self._shard(optimizer, wrappers, last=known.attempts == _ATTEMPTS)
            if known.reason:
                self._report.stays_plain(name, known.reason, group)

    def _shard(
        self, optimizer: Optimizer, wrappers: list[DistributedDataParallel], last: bool
    ) -> str | None:
        """Returns why it never can, which all ranks agree on."""
        group = wrappers[0].process_group
        names = {key: name for w in wrappers for key, name in self._names(w).items()}
        params = [names[id(p)] for p in listed(optimizer.param_groups) if id(p) in names]
        objection = obstacle(wrappers)
        outcome = vote.vote(group, type(optimizer).__name__, params, objection)
        if outcome == vote.LATE:
            late = "some rank has no such optimizer, or does not train with it at the same time"
            return late if last else None
        if outcome != vote.YES:
            return outcome
        options = dict(self._options)
        if group is not torch.distributed.group.WORLD:
            options["process_group"] = group
        try:
            shard_for_script(optimizer, options, self._report.stepped, self._after_reset)
        except Exception as error:  # the script works without us, so it must go on
            return str(error) or type(error).__name__
        del self._plain[optimizer]
        self.sharded[optimizer] = list(map(weakref.ref, wrappers))
        assert isinstance(optimizer, InPlace)
        self._report.sharded(optimizer)
        return None


def _add_to_later_joins(sharded: Mapping[Any, list[Any]]) -> None:
    """A rank that has run out of inputs must go on updating its shard for the others."""
    plain_init = Join.__init__

    @functools.wraps(plain_init)
    def init(join: Join, joinables: list[Any], *args: Any, **kw: Any) -> None:
        ours = [o for o, wrappers in sharded.items() if any(w() in joinables for w in wrappers)]
        plain_init(join, [*joinables, *ours], *args, **kw)

    Join.__init__ = init  # type: ignore[assignment,method-assign]
