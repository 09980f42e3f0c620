"""The type of a sharded optimizer, which is made of one of ours and the user's class.

A wrapper around a second object would have to copy groups, state and attributes between the two,
and would miss some. So there is one object, whose code sees the whole model through stand-ins. Only
the update is narrowed to the rank's shard: the ``step`` of torch's class where there is one, even
if a subclass reaches it through ``super()``, and else the class's own.
"""

import types
from collections.abc import Callable
from typing import Any, Protocol

from torch.optim import Optimizer

from ..update.inner.subclasses import torch_base
from .methods import joint_methods

_made: dict[tuple[type, type, bool], type] = {}


class Front(Protocol):
    """What our half of such a type provides."""

    def _step_shard(self, closure: Callable[[], Any] | None = None, **kw: Any) -> Any: ...

    def _load_shard(self, state_dict: dict[str, Any]) -> None: ...


class _Narrowing:
    """Stands between a class of torch's and its subclasses, where their ``super()`` calls end."""

    def step(self: Front, closure: Callable[[], Any] | None = None, **kw: Any) -> Any:
        return self._step_shard(closure, **kw)

    def load_state_dict(self: Front, state_dict: dict[str, Any]) -> None:
        self._load_shard(state_dict)


def parts_of(combined: type) -> tuple[type, Any]:
    return vars(combined).get("_made_of", (combined, None))


def composed(front: type, cls: type[Optimizer], was_plain: bool = False) -> Any:
    """The type of an object that is both one of our ``front`` classes and a ``cls``."""
    if issubclass(front, cls) and getattr(front, "_base_cls", None) is cls:
        return front
    front, _ = parts_of(front)
    # Python changes an object's class only to one whose first base has the same layout.
    anchored = was_plain and any(vars(base).get("__slots__") == () for base in cls.__mro__)
    if (front, cls, anchored) not in _made:
        bases: tuple[type, ...] = (front, cls)
        if (base := torch_base(cls)) is not None:
            narrowing = types.new_class(f"Narrowed{base.__name__}", (_Narrowing, base))
            bases = (front, narrowing) if cls is base else (*bases, narrowing)
        if anchored:
            bases = (types.new_class(cls.__name__, (cls,)), *bases)
        prefix = vars(front).get("_name_prefix")
        name = prefix + cls.__name__ if prefix else front.__name__
        names = {"_made_of": (front, cls), "_base_cls": cls, "__module__": front.__module__}
        ours = {n: m for n, m in joint_methods(cls).items() if not hasattr(front, n)}
        made = types.new_class(name, bases, exec_body=lambda body: body.update(names, **ours))
        _made[front, cls, anchored] = made
    return _made[front, cls, anchored]
