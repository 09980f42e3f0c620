"""ShardedOptimizer: the ``torch.optim`` protocol, in front of an engine.

Its type is made of ours and the user's (`engine.composed_class`). So the constructor, the
attributes and the methods are the plain optimizer's, and all see the whole model.
"""

import contextlib
import dataclasses
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from . import _torch, ddp
from .comm.control import Operation
from .engine import loss_scale
from .engine.composed_class import composed, parts_of
from .engine.engine import Engine, watch_wrappers
from .engine.full_state import full_state
from .engine.interruptions import check_not_stepping
from .engine.summary import summarise
from .gradients import claims
from .layout.options import Options
from .layout.parameters import Groups, Parameters, hyperparameters, listed
from .state import state_dicts
from .state.averages import STATE_DICT_KEY
from .update.inner.attributes import own_attributes, standard_attributes
from .update.inner.construction import Forgetful, append_group, as_groups, check_last_is_new
from .update.inner.inner_class import InnerClass, check_constructor, cloned_class

_OPTIONS = {field.name for field in dataclasses.fields(Options)}


@Joinable.register  # as a base, its ABC would clash with that of some users' classes
class ShardedOptimizer(Optimizer):
    """``base_cls(params, **kw)``, with its state and gradients divided among the ranks.

    Every rank of the process group builds it. Without a DistributedDataParallel wrapper, all start
    from the first rank's weights. What cannot be sharded stays plain, with a `NotShardedWarning`.

    Args:
        base_cls: the optimizer class, such as ``torch.optim.AdamW``.
        params: whatever ``base_cls`` takes.
        process_group: the data-parallel ranks, as a group or a 1-D DeviceMesh. Default: all.
        grad_sync: who averages gradients. ``"reduce_scatter"`` keeps 1/N of them on each rank,
            ``"all_reduce"`` keeps plain tensors, and ``"external"`` leaves them to someone else.
            ``"auto"`` is a reduce-scatter, unless DistributedDataParallel has to keep averaging.
        partition: ``"elements"`` cuts tensors anywhere, and ``"tensors"`` keeps them whole.
            ``"auto"`` cuts where the class is known to allow it. A group may have its own.
        bucket_cap_mb: the most MiB that travel at once. Default: 25 to 256, by the model's size.
        master_dtype: keeps weights and state of narrower parameters in this dtype.
        reduce_dtype: the dtype in which gradients travel. Default: their own.
        offload_state: keeps state and master weights in host memory between steps.
        shard_size: shards within this many ranks, or within each ``"node"``, and keeps copies
            between those groups. Default: over all ranks.
        timeout: how long to wait for another rank. Default: as long as the process group.
        **kw: passed to ``base_cls``.
    """

    # Frameworks copy or subclass an optimizer without calling __init__, so all that changes is
    # kept in the engine.
    _engine: Engine

    @_torch.compiler.never_compile
    def __init__(
        self,
        base_cls: type[Optimizer],
        params: ParamsT,
        *,
        process_group: "dist.ProcessGroup | DeviceMesh | None" = None,
        grad_sync: str = "auto",
        partition: str = "auto",
        bucket_cap_mb: float | None = None,
        master_dtype: torch.dtype | None = None,
        reduce_dtype: torch.dtype | None = None,
        offload_state: bool = False,
        shard_size: int | str | None = None,
        timeout: timedelta | None = None,
        **kw: Any,
    ) -> None:
        options = Options(
            process_group,
            grad_sync,
            partition,
            bucket_cap_mb,
            master_dtype,
            reduce_dtype,
            timeout,
            offload_state,
            shard_size,
        )
        self._build(InnerClass(base_cls, kw), options, params)

    @classmethod
    @_torch.compiler.never_compile
    def from_optimizer(cls, optimizer: Optimizer, **options: Any) -> "ShardedOptimizer":
        """Shards an optimizer that exists, with its groups, state and hooks, to use in its place.

        ``options`` are the keyword arguments of ShardedOptimizer itself.
        """
        if isinstance(optimizer, ShardedOptimizer) or not isinstance(optimizer, Optimizer):
            raise TypeError(f"from_optimizer takes a plain torch optimizer, not {type(optimizer)}")
        unknown = options.keys() - _OPTIONS
        if unknown:
            raise TypeError(
                f"from_optimizer has no option {', '.join(sorted(unknown))}; hyperparameters come "
                "from the optimizer"
            )
        inner_class = cloned_class(optimizer)
        self = object.__new__(composed(cls, inner_class.cls))
        # With the hooks' tables themselves, so that the handles which remove hooks go on working.
        standard = standard_attributes() & vars(optimizer).keys()
        vars(self).update({name: vars(optimizer)[name] for name in standard})
        vars(self).update(own_attributes(optimizer), defaults=dict(optimizer.defaults))
        vars(self).update(state=defaultdict(dict), param_groups=list(optimizer.param_groups))
        self._start(inner_class, Options(**options))
        engine = self._engine
        engine.load_state_dict(engine.local.format().pack(optimizer.state))  # which fires no hook
        return self

    @_torch.compiler.never_compile
    def _build(
        self, inner_class: InnerClass, options: Options, params: ParamsT, connect: bool = True
    ) -> None:
        _torch.names.check_supported()
        if hasattr(self, "_engine"):  # some loops reset an optimizer by calling __init__ again
            self.close()
            del self._engine
        self.__class__ = composed(type(self), inner_class.cls)
        groups = as_groups(params)
        Parameters(groups)  # refuses what cannot be sharded before the class sees it
        for group in groups:
            inner_class.note_group(hyperparameters(group), group)
        resolved = (
            groups if inner_class.base else check_constructor(inner_class, groups).param_groups
        )
        watch_wrappers()
        forgetting = (
            inner_class.remakes_state
            and options.shards_at_once(listed(groups), connect)
            and not inner_class.obstacle(resolved)
            and not ddp.may_leave_out(set(map(id, listed(groups))))
        )
        vars(self)["state"] = Forgetful() if forgetting else None
        inner_class.initialize(self, groups)
        if forgetting:
            vars(self)["state"] = defaultdict(dict)
        self._start(inner_class, options, connect)

    def _start(
        self,
        inner_class: InnerClass,
        options: Options,
        connect: bool = True,
        share_weights: bool = True,
    ) -> None:
        """Puts an engine behind an object that is a whole plain optimizer."""
        groups, state = vars(self)["param_groups"], vars(self)["state"]
        for group in groups[len(inner_class.given) :]:
            inner_class.note_group(hyperparameters(group), group)
        inner_class.note_object(self)
        engine = Engine(inner_class, options, groups, state)
        engine.start(connect, share_weights)
        ddp.make_joinable(self)
        self._engine = engine
        del vars(self)["param_groups"], vars(self)["state"]
        weakref.finalize(self, claims.drop, engine.averager).atexit = False

    if not TYPE_CHECKING:  # which would else accept any name

        @_torch.compiler.only_inline
        def __getattr__(self, name: str) -> Any:
            if name == _torch.optim.UNSCALES_ITSELF and hasattr(self, "_engine"):
                engine = self._engine
                return loss_scale.handles_scale(engine.inner_class.unscales, engine.params)
            if name != "_engine" and hasattr(super(), "__getattr__"):
                return super().__getattr__(name)
            return object.__getattribute__(self, name)  # which raises the usual error

    @property  # type: ignore[override]
    def param_groups(self) -> list[dict[str, Any]]:
        return self._engine.groups if hasattr(self, "_engine") else self._early("param_groups")

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        if hasattr(self, "_engine"):
            self._engine.groups = groups
        else:
            vars(self)["param_groups"] = groups

    @property  # type: ignore[override]
    def state(self) -> dict[Any, Any]:
        """As the plain optimizer's. Its tensors fetch from the other ranks what a read needs."""
        return self._engine.local.state() if hasattr(self, "_engine") else self._early("state")

    @state.setter
    def state(self, state: dict[Any, Any]) -> None:
        if hasattr(self, "_engine"):
            self._engine.local.view.set(state)
        elif type(vars(self).get("state")) is not Forgetful:
            vars(self)["state"] = state

    def _early(self, name: str) -> Any:
        """While the class's constructor runs."""
        if vars(self).get(name) is None:
            raise AttributeError(name)
        return vars(self)[name]

    @_torch.optim.with_step_hooks
    @_torch.compiler.never_compile
    def step(self, *args: Any, **kw: Any) -> Any:  # type: ignore[override]
        """``step(closure=None, **kw)`` updates this rank's shard and shares it. All ranks call it.

        Keywords go to ``base_cls.step``.
        """
        engine = self._engine
        engine.local.averages.check_not_swapped("step()")
        if self._runs_as_it_is():  # with its closure, which it may call often
            engine.keep_up_unsharded()
            with engine.averaging(self):
                return _torch.optim.bare_step_of(super())(self, *args, **kw)
        if engine.inner_class.base is None:
            return self._step_shard(*args, **kw)
        # A subclass's own code runs first. In place of torch's step it then reaches `_step_shard`.
        return _torch.optim.bare_step_of(super())(self, *args, **kw)

    def _runs_as_it_is(self) -> bool:
        engine = self._engine
        return bool(engine.unsharded and not engine.inner_class.base and not engine.local.updater)

    def _step_shard(self, closure: Callable[[], Any] | None = None, **kw: Any) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._engine.step(self, kw)
        return loss

    @_torch.compiler.never_compile
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, as the constructor would. All ranks call this."""
        add = super().add_param_group
        if not hasattr(self, "_engine"):
            return add(param_group)
        engine, groups = self._engine, self.param_groups
        inner_class, count = engine.inner_class, len(groups)

        def append() -> Groups:
            given = hyperparameters(param_group) if isinstance(param_group, dict) else {}
            if inner_class.cls.add_param_group is Optimizer.add_param_group:
                append_group(self, param_group)
                check_last_is_new(groups)
            else:
                add(param_group)
            added = self.param_groups[count:]
            for group in added:
                inner_class.note_group(given, group)
            return added

        noted = len(inner_class.given)
        try:
            engine.add_group(append)
        except Exception:
            del self.param_groups[count:], inner_class.given[noted:]
            raise

    @_torch.compiler.never_compile
    def state_dict(self, *args: Any, **kw: Any) -> dict[str, Any]:
        """The plain optimizer's. Any rank may call this, alone too."""
        self._engine.check_open()
        check_not_stepping("state_dict()")
        state_dict = self._engine.local.lend(super().state_dict(*args, **kw))
        if averages := self._engine.local.averages.lend():
            state_dict[STATE_DICT_KEY] = averages
        return state_dict

    @_torch.compiler.never_compile
    def load_state_dict(self, state_dict: dict[str, Any], *args: Any, **kw: Any) -> Any:
        """Keeps this rank's part of a state dict in the plain format. All ranks call this."""
        averages, saved = self._engine.local.averages, []
        averages.check_not_swapped("load_state_dict()")
        if isinstance(state_dict, dict) and STATE_DICT_KEY in state_dict:
            state_dict = dict(state_dict)
            averages.check(saved := state_dict.pop(STATE_DICT_KEY))
        own = self._engine.inner_class.base is None and not self._runs_as_it_is()
        load: Any = self._load_shard if own else super().load_state_dict
        result = load(state_dict, *args, **kw)
        averages.install(averages.stage(saved))
        return result

    def _load_shard(self, state_dict: dict[str, Any]) -> None:
        state_dict = dict(state_dict) if isinstance(state_dict, dict) else state_dict
        for hook in _torch.optim.optimizer_hooks(self, "load_state_dict_pre"):
            state_dict = _replaced(state_dict, hook(self, state_dict))
        self._engine.load_state_dict(state_dict)
        if self._overrides("__setstate__"):
            self.__setstate__({"state": self.state, "param_groups": self.param_groups})
        for hook in _torch.optim.optimizer_hooks(self, "load_state_dict_post"):
            hook(self)

    def _overrides(self, name: str) -> bool:
        """Whether a subclass of one of torch's classes has code of its own for a method."""
        cls, base = self._engine.inner_class.cls, self._engine.inner_class.base
        return base is not None and getattr(cls, name) is not getattr(base, name)

    def local_state(self) -> dict[torch.Tensor, dict[Any, Any]]:
        """For each parameter, the plain tensors that this rank holds of its state."""
        return self._engine.local.held()

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Does nothing, as `state_dict` needs no preparation. It is for callers that expect it."""

    def full_state(
        self, params: torch.Tensor | Iterable[torch.Tensor] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Inside it ``state[p]`` holds plain tensors, which are fetched once. All ranks enter it.

        Args:
            params: the parameters whose state is gathered. Default: all.
        """
        return full_state(self._engine, params)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this context accumulate whole gradients, and send nothing."""
        self._engine.averager.no_sync += 1
        try:
            yield
        finally:
            self._engine.averager.no_sync -= 1

    @_torch.compiler.never_compile
    def overlap_gather(self, model: nn.Module) -> None:
        """Lets `step` return early where it would not by default, as without a wrapper."""
        engine = self._engine
        if not isinstance(model, nn.Module):
            raise TypeError(f"overlap_gather takes the model, not a {type(model).__name__}")
        if set(map(id, listed(engine.groups))).isdisjoint(map(id, model.parameters())):
            raise ValueError(
                "overlap_gather takes the model whose parameters the optimizer updates"
            )
        engine.overlap.ask_for(model)

    @_torch.compiler.never_compile
    def summary(self) -> str:
        """Prints and returns who owns what, and the mode in force. Any rank may call this."""
        text = summarise(self._engine)
        print(text)
        return text

    @_torch.compiler.never_compile
    def close(self) -> None:
        """Removes hooks, threads and buffers, and leaves plain gradients. All ranks call this."""
        # While an error unwinds, the other ranks may never come.
        if orderly := sys.exc_info()[1] is None:
            self._engine.local.averages.check_not_swapped("close()")
        self._engine.close(orderly)

    @_torch.compiler.never_compile
    def join_hook(self, **kwargs: Any) -> JoinHook:
        engine, by_all = self._engine, kwargs.get("divide_by_initial_world_size", True)
        engine.prepare()
        return ddp.FollowHook(engine.channel, lambda: engine.params, by_all)

    @property
    def join_device(self) -> torch.device:
        return listed(self.param_groups)[0].device

    @property
    def join_process_group(self) -> Any:
        return self._engine.options.process_group or dist.group.WORLD

    @_torch.compiler.never_compile
    def __getstate__(self) -> dict[str, Any]:
        engine = self._engine
        if engine.options.process_group is not None:
            raise TypeError(
                "a process group cannot be copied or pickled; save state_dict() instead"
            )
        inner_class, local = engine.inner_class, engine.local
        state_dict = local.lend(local.format(own_hooks=True).pack(self.state))
        return {
            "version": 3,
            "base": (
                inner_class.cls,
                inner_class.arguments,
                inner_class.attributes,
                inner_class.positional,
            ),
            "options": dataclasses.asdict(engine.options),
            "groups": [
                {**given, "params": g["params"]}
                for given, g in zip(inner_class.given, engine.groups)
            ],
            "state_dict": state_dict,
            STATE_DICT_KEY: local.averages.lend(),
        }

    @_torch.compiler.never_compile
    def __setstate__(self, state: dict[str, Any]) -> None:
        """One rank alone may make a copy, so it connects only when it first trains."""
        if "base" in state:
            options = Options(**state["options"])
            self._build(InnerClass(*state["base"]), options, state["groups"], connect=False)
            local = self._engine.local
            local.install(state_dicts.stage(local, state["state_dict"], own_hooks=True))
            local.averages.install(local.averages.stage(state.get(STATE_DICT_KEY, [])))
            return
        names = state.keys() & {"state", "param_groups"}  # a common way to reset them
        for name in names:
            setattr(self, name, state[name])
        super().__setstate__(state)
        for name in names if hasattr(self, "_engine") else ():
            vars(self).pop(name, None)

    @_torch.compiler.never_compile
    def __reduce_ex__(self, protocol: Any) -> Any:
        front, cls = parts_of(type(self))
        make = (_blank, (cls,)) if front is _ForOneClass else (_new, (front,))
        return *make, self.__getstate__()


def _replaced(value: Any, replacement: Any) -> Any:
    return value if replacement is None else replacement


class _ForOneClass(ShardedOptimizer):
    _name_prefix = "Sharded"
    _base_cls: type[Optimizer]

    @_torch.compiler.never_compile
    def __init__(self, params: ParamsT, *args: Any, **kw: Any) -> None:
        options = Options(**{name: kw.pop(name) for name in _OPTIONS & kw.keys()})
        self._build(InnerClass(self._base_cls, kw, positional=args), options, params)


@_torch.compiler.only_inline
def _blank(base_cls: type[Optimizer]) -> ShardedOptimizer:
    return object.__new__(sharded(base_cls))


@_torch.compiler.only_inline
def _new(front: type[ShardedOptimizer]) -> ShardedOptimizer:
    return object.__new__(front)


def sharded(base_cls: type[Optimizer]) -> type[_ForOneClass]:
    """A subclass of ShardedOptimizer and of ``base_cls``, which takes that class's arguments."""
    return composed(_ForOneClass, InnerClass(base_cls, {}).cls)


def shard_in_place(optimizer: Any, options: Options, front: type = _ForOneClass) -> None:
    """Shards the object itself, which others may hold. If that raises, it is as it was."""
    inner_class, attributes = cloned_class(optimizer), dict(vars(optimizer))
    set_class = vars(object)["__class__"].__set__  # `front` may hide the attribute
    set_class(optimizer, composed(front, inner_class.cls, was_plain=True))
    try:
        optimizer._start(inner_class, options, share_weights=False)
        optimizer._engine.fold(Operation.BUILD)
    except BaseException:
        if hasattr(optimizer, "_engine"):
            optimizer._engine.retire()
        set_class(optimizer, inner_class.cls)
        optimizer.__dict__ = attributes
        raise


if TYPE_CHECKING:

    class ShardedAdamW(_ForOneClass): ...

else:
    ShardedAdamW = sharded(torch.optim.AdamW)
    ShardedAdamW.__doc__ = "``ShardedOptimizer(torch.optim.AdamW, ...)``, with AdamW's arguments."
