"""Turns an optimizer object into a sharded one that still passes for what it was.

The script, its schedulers and its framework all hold the object, so it cannot be replaced. Its new
type is no subclass of the old one, whose methods would take a shard for the whole state. But it
reports the old one as ``__class__``, which is what ``isinstance`` and pickle ask.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from .. import _torch
from ..gradients import ddp
from ..optimizer import ShardedOptimizer
from ..update.inner import STANDARD_ATTRIBUTES

_WHOLE_STATE = ("state_dict", "load_state_dict", "add_param_group")


class InPlace(ShardedOptimizer):
    _plain_cls: type[Optimizer]
    _after_step: Callable[["InPlace"], None]
    _shard_again: Callable[[Optimizer], None]

    def __new__(cls, *args: Any, **kw: Any) -> Any:
        """``type(optimizer)(...)`` builds what it did before."""
        return cls._plain_cls(*args, **kw)

    def __init__(self, *args: Any, **kw: Any) -> None:
        """Some scripts reset an optimizer by calling this again."""
        shard_again, cls = self._shard_again, self._plain_cls
        intents = [intent for _, intent in ddp.intents(self._engine.params.numbers)]
        self.close()
        del self._engine, self._built, self._after_step, self._shard_again
        vars(object)["__class__"].__set__(self, cls)
        cls.__init__(self, *args, **kw)
        shard_again(self)
        if ddp.Intent.TAKEN in intents and type(self) is cls:
            warnings.warn(
                "the optimizer was reset after a forward pass and is no longer sharded, so nothing "
                "averages that pass's gradients. Reset it before the forward pass",
                stacklevel=2,
            )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._plain_cls

    def __getattr__(self, name: str) -> Any:
        """The old class's constants and properties. ShardedOptimizer sees to its methods."""
        found = getattr(self._plain_cls, name, None)
        if found is None or name.startswith("_") or inspect.isroutine(found):
            return super().__getattr__(name)  # type: ignore[misc]
        return found.__get__(self) if isinstance(found, property) else found

    @_torch.never_compile
    def step(self, *args: Any, **kw: Any) -> Any:
        result = super().step(*args, **kw)
        self._after_step(self)
        return result

    @_torch.never_compile
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        added = set(map(id, self.param_groups[-1]["params"]))
        if added.difference(*(wrapper.covered for wrapper in ddp.wrappers(added))):
            warnings.warn(
                "add_param_group() was given tensors that no DistributedDataParallel wrapper "
                "averages. As the optimizer is sharded, they now have the first rank's values, and "
                "their gradients are averaged. If each rank should train its own, give them an "
                "optimizer of their own",
                stacklevel=4,
            )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        return self._as_plain().__getstate__()

    @_torch.never_compile
    def _as_plain(self) -> Optimizer:
        plain = self._engine.inner_class.construct([dict(group) for group in self.param_groups])
        plain.defaults = self.defaults
        plain.load_state_dict(self._engine.local.state_dict())
        return plain


def shard_in_place(
    optimizer: Optimizer,
    options: dict[str, Any],
    after_step: Callable[[InPlace], None],
    shard_again: Callable[[Optimizer], None],
) -> None:
    """All ranks call this together. If it raises, the optimizer is as it was."""
    plain_cls = type(optimizer)
    built = ShardedOptimizer.from_optimizer(optimizer, **options)
    # A patched step stays. It calls the old class's, which the watcher has diverted.
    dropped = ("state", "param_groups", _torch.UNSCALES_ITSELF)
    kept = {key: value for key, value in vars(optimizer).items() if key not in dropped}
    names: dict[str, Any] = {"__module__": plain_cls.__module__, "_plain_cls": plain_cls}
    names["zero_grad"] = plain_cls.zero_grad  # which needs no state
    if not built._engine.inner_class.elementwise:
        own = built._engine.inner_class.attributes or {}
        keys = (own.keys() & kept) - STANDARD_ATTRIBUTES
        names.update({key: _of_the_inner_optimizer(key) for key in keys})
    divert_methods(plain_cls)
    optimizer.__class__ = type(plain_cls.__name__, (*_laid_out_like(plain_cls), InPlace), names)
    # The engine stops when `built` is collected.
    ours = {"defaults": kept["defaults"], "_built": built, "_after_step": after_step}
    optimizer.__dict__ = kept | vars(built) | ours | {"_shard_again": shard_again}


def _laid_out_like(cls: type) -> tuple[type, ...]:
    """Python lets ``__class__`` change only if both got their ``__dict__`` on top of one base."""
    base: Any = cls
    while base.__dictoffset__:
        base = base.__base__
    return () if base is object else (type("Layout", (base,), {}),)


def _of_the_inner_optimizer(name: str) -> property:
    """A counter that the class's step advances, or a setting that the script changes for it."""

    def inner(optimizer: Any) -> Optimizer:
        return optimizer._engine.local.updater.inner

    return property(
        lambda self: getattr(inner(self), name),
        lambda self, value: setattr(inner(self), name, value),
    )


def divert_methods(cls: type[Optimizer]) -> None:
    """Lightning's proxies inherit the plain class's methods, which would see only one shard."""
    for name in dir(cls):
        method = inspect.getattr_static(cls, name)
        ours = name in _WHOLE_STATE or not (name.startswith("_") or hasattr(Optimizer, name))
        if ours and inspect.isfunction(method) and not hasattr(method, "diverted"):
            setattr(cls, name, _diverted(name, method))


def _diverted(name: str, plain_method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain_method)
    def method(optimizer: Any, *args: Any, **kw: Any) -> Any:
        if "state" not in vars(optimizer) and hasattr(optimizer, "_built"):
            return getattr(optimizer._built, name)(*args, **kw)
        return plain_method(optimizer, *args, **kw)

    vars(method)["diverted"] = True
    return method
