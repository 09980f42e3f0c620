"""ShardedOptimizer: the torch.optim protocol, in front of an engine."""

import contextlib
import dataclasses
import sys
import weakref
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

from . import _torch
from ._registry import registry
from .comm.gate import Point
from .engine import loss_scale
from .engine.engine import Engine
from .engine.full_state import full_state
from .engine.interruptions import check_not_stepping
from .engine.join import FollowHook
from .engine.methods import find_method
from .engine.summary import summarise
from .gradients import claims
from .layout.options import Options
from .layout.parameters import Parameters
from .update.inner import InnerClass, cloned_class, resolve_options
from .update.wrappers import notice_wrapper

_OPTIONS = {field.name for field in dataclasses.fields(Options)}


class ShardedOptimizer(Optimizer, Joinable):
    """``base_cls(params, **kw)``, with its state and gradients divided among the ranks.

    Every rank of the process group builds it, and starts from the first rank's weights.

    Args:
        base_cls: the optimizer class, such as ``torch.optim.AdamW``.
        params: whatever ``base_cls`` takes.
        process_group: the data-parallel ranks, as a group or a 1-D DeviceMesh. Default: all.
        grad_sync: who averages gradients. ``"reduce_scatter"`` keeps 1/N of them on each rank,
            ``"all_reduce"`` keeps plain tensors, and ``"external"`` leaves them to someone else.
            ``"auto"`` is external under DistributedDataParallel, and else a reduce-scatter.
        partition: ``"elements"`` cuts tensors anywhere, and ``"tensors"`` keeps them whole.
            ``"auto"`` cuts for torch's elementwise optimizers only.
        bucket_cap_mb: the most MiB that travel at once. Default: 25, and more on over 25 ranks.
        master_dtype: keeps weights and state of narrower parameters in this dtype.
        reduce_dtype: the dtype in which gradients travel. Default: their own.
        offload_state: keeps state and master weights in host memory, and updates them there.
        shard_size: shards within this many ranks, or within each ``"node"``, and keeps copies
            between those groups. Default: over all ranks.
        timeout: how long to wait for another rank. Default: as long as the process group.
        **kw: passed to ``base_cls``.
    """

    # Frameworks copy or subclass an optimizer without calling __init__, so all that changes is
    # kept in the engine.
    _engine: Engine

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
    @_torch.never_compile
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
        self = object.__new__(cls)
        self._build(cloned_class(optimizer), Options(**options), optimizer.param_groups)
        engine = self._engine
        engine.load_state_dict(engine.local.format().pack(optimizer.state))  # which fires no hook
        _torch.share_optimizer_hooks(optimizer, self)
        return self

    @_torch.never_compile
    def _build(
        self, inner_class: InnerClass, options: Options, params: ParamsT, connect: bool = True
    ) -> None:
        Joinable.__init__(self)
        Optimizer.__init__(self, params, {})  # checks the groups; the class's defaults follow
        groups = vars(self).pop("param_groups")
        del vars(self)["state"]
        Parameters(groups)  # refuses what cannot be sharded before the class sees it
        self.defaults = resolve_options(inner_class, groups, 0)
        self._engine = Engine(inner_class, options, groups)
        self._engine.start(connect)
        weakref.finalize(self, claims.drop, self._engine.averager).atexit = False

    if not TYPE_CHECKING:  # which would else accept any name

        @_torch.only_inline
        def __getattr__(self, name: str) -> Any:
            """A public method of ``base_cls``, such as ``eval``. All ranks call it."""
            if name == _torch.UNSCALES_ITSELF and hasattr(self, "_engine"):
                return loss_scale.handles_scale(self._engine)
            known = not name.startswith("_") and hasattr(self, "_engine")
            if known and (method := find_method(self._engine, name)):
                return method
            return object.__getattribute__(self, name)  # which raises the usual error

    @property  # type: ignore[override]
    def param_groups(self) -> list[dict[str, Any]]:
        return self._engine.groups if hasattr(self, "_engine") else vars(self)["param_groups"]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        if hasattr(self, "_engine"):
            self._engine.groups[:] = groups
        else:
            vars(self)["param_groups"] = groups

    @property  # type: ignore[override]
    def state(self) -> dict[Any, Any]:
        """For each parameter, the state of the part that this rank owns."""
        state = self._engine.local.expose()
        notice_wrapper(self, state, sys._getframe(1))
        return state

    @state.setter
    def state(self, state: dict[Any, Any]) -> None:
        if not hasattr(self, "_engine"):
            vars(self)["state"] = state
        elif state is not self._engine.local.state:
            self._engine.local.expose().clear()
            self._engine.local.state.update(state)

    @_torch.never_compile
    def step(self, closure: Callable[[], Any] | None = None, **kw: Any) -> Any:
        """Updates this rank's shard and shares it. All ranks call this.

        Keywords go to ``base_cls.step``.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if loss_scale.unscale(self._engine, vars(self)):
            self._engine.step(kw)
        return loss

    @_torch.never_compile
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, which starts from the first rank's weights. All ranks call this."""
        if not hasattr(self, "_engine"):
            super().add_param_group(param_group)
            return
        engine, count = self._engine, len(self.param_groups)

        def append() -> None:
            defaults, self.defaults = self.defaults, {}
            try:
                Optimizer.add_param_group(self, param_group)
            finally:
                self.defaults = defaults
            Parameters(engine.groups)
            resolve_options(engine.inner_class, engine.groups, count)
            # The user may have edited the defaults.
            param_group.update(
                {k: v for k, v in defaults.items() if k not in engine.inner_class.given[-1]}
            )
            engine.inner_class.choose_partition(engine.partition, engine.groups)

        engine.meet(Point.ADD_GROUP)
        try:
            engine.attempt(Point.ADD_GROUP, append)
            engine.lay_out(share_from=len(engine.params))
        except Exception:
            del engine.groups[count:], engine.inner_class.given[count:]
            raise

    @_torch.never_compile
    def state_dict(self) -> dict[str, Any]:
        """The whole state in the plain optimizer's format. Any rank may call this, alone too."""
        for hook in _torch.optimizer_hooks(self, "state_dict_pre"):
            hook(self)
        self._engine.check_open()
        check_not_stepping("state_dict()")
        state_dict = self._engine.local.state_dict()
        for hook in _torch.optimizer_hooks(self, "state_dict_post"):
            state_dict = _replaced(state_dict, hook(self, state_dict))
        return state_dict

    @_torch.never_compile
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keeps this rank's part of a state dict in the plain format. All ranks call this."""
        state_dict = dict(state_dict) if isinstance(state_dict, dict) else state_dict
        for hook in _torch.optimizer_hooks(self, "load_state_dict_pre"):
            state_dict = _replaced(state_dict, hook(self, state_dict))
        self._engine.load_state_dict(state_dict)
        for hook in _torch.optimizer_hooks(self, "load_state_dict_post"):
            hook(self)

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Does nothing, as `state_dict` needs no preparation. It is for callers that expect it."""

    def full_state(
        self, params: torch.Tensor | Iterable[torch.Tensor] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Inside it ``state[p]`` has its full shape, and edits are kept. All ranks enter it.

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

    @_torch.never_compile
    def overlap_gather(self, model: nn.Module) -> None:
        """Lets `step` return early: each parameter is awaited when it is first used."""
        engine = self._engine
        if not isinstance(model, nn.Module):
            raise TypeError(f"overlap_gather takes the model, not a {type(model).__name__}")
        if engine.params.numbers.keys().isdisjoint(map(id, model.parameters())):
            raise ValueError(
                "overlap_gather takes the model whose parameters the optimizer updates"
            )
        engine.overlap.watch(model)

    @_torch.never_compile
    def summary(self) -> str:
        """Prints and returns who owns what, and the mode in force. Any rank may call this."""
        text = summarise(self._engine)
        print(text)
        return text

    @_torch.never_compile
    def close(self) -> None:
        """Removes hooks, threads and buffers, and leaves plain gradients. All ranks call this."""
        # While an error unwinds, the other ranks may never come.
        self._engine.close(orderly=sys.exc_info()[1] is None)

    @_torch.never_compile
    def join_hook(self, **kwargs: Any) -> JoinHook:
        return FollowHook(self, self._engine, kwargs.get("divide_by_initial_world_size", True))

    @property
    def join_device(self) -> torch.device:
        return self._engine.params.devices[0]

    @property
    def join_process_group(self) -> Any:
        return self._engine.options.process_group or dist.group.WORLD

    @_torch.never_compile
    def __getstate__(self) -> dict[str, Any]:
        engine = self._engine
        if engine.options.process_group is not None:
            raise TypeError(
                "a process group cannot be copied or pickled; save state_dict() instead"
            )
        return {
            "version": 3,
            "base": (
                engine.inner_class.cls,
                engine.inner_class.arguments,
                engine.inner_class.attributes,
                engine.inner_class.positional,
            ),
            "options": dataclasses.asdict(engine.options),
            "groups": [
                {**given, "params": g["params"]}
                for given, g in zip(engine.inner_class.given, engine.groups)
            ],
            "state_dict": engine.local.state_dict(),
        }

    @_torch.never_compile
    def __setstate__(self, state: dict[str, Any]) -> None:
        """One rank alone may make a copy, so it meets the others only when it first trains."""
        if hasattr(self, "_engine") and "base" not in state:  # a common way to reset the state
            for name, value in state.items():
                setattr(self, name, value)
            return
        self._build(InnerClass(*state["base"]), Options(**state["options"]), state["groups"], False)
        self._engine.local.install(self._engine.local.stage(state["state_dict"]))


def _replaced(value: Any, replacement: Any) -> Any:
    return value if replacement is None else replacement


class _ForOneClass(ShardedOptimizer):
    _base_cls: type[Optimizer]

    def __init__(self, params: ParamsT, *args: Any, **kw: Any) -> None:
        options = Options(**{name: kw.pop(name) for name in _OPTIONS & kw.keys()})
        self._build(InnerClass(self._base_cls, kw, positional=args), options, params)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (self._base_cls,), self.__getstate__()


def _blank(base_cls: type[Optimizer]) -> ShardedOptimizer:
    return object.__new__(sharded(base_cls))


class ShardedAdamW(_ForOneClass):
    """``ShardedOptimizer(torch.optim.AdamW, params, **kw)``, with AdamW's positional arguments."""

    _base_cls = torch.optim.AdamW


registry.subclasses[torch.optim.AdamW] = ShardedAdamW


def sharded(base_cls: type[Optimizer]) -> type[_ForOneClass]:
    """A subclass of ShardedOptimizer for ``base_cls``, which takes that class's arguments."""
    name = f"Sharded{InnerClass(base_cls, {}).name}"
    if base_cls not in registry.subclasses:
        attributes = {"_base_cls": base_cls, "__module__": __name__}
        registry.subclasses[base_cls] = type(name, (_ForOneClass,), attributes)
    return registry.subclasses[base_cls]
