"""Reads from a class's code which of it may see a shard, and which must see the whole.

A wrong guess costs memory or time and never the result, as code that sees the whole is the plain
optimizer's, run on stand-ins.
"""

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch.optim import Optimizer


def _torch_classes(*names: str) -> tuple[type, ...]:
    return tuple(getattr(torch.optim, name) for name in names if hasattr(torch.optim, name))


ELEMENTWISE = _torch_classes(
    *"Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD".split()
)
TORCH_CLASSES = ELEMENTWISE + _torch_classes("Adafactor", "Muon", "SparseAdam")


def torch_base(cls: type) -> Any:
    """The class of torch's whose ``step`` makes the update, alone or as ``super().step()``."""
    base = next((each for each in cls.__mro__ if each in TORCH_CLASSES), None)
    if base is None:
        return None
    helpers = {name for name in dir(base) if name.startswith("_") and not name.endswith("__")}
    for each in cls.__mro__[: cls.__mro__.index(base)]:
        if any(inspect.isroutine(vars(each).get(name)) for name in helpers):
            return None  # torch's step would call it
        names = (set(_names(code)) for code in _codes(each))
        if "step" in vars(each) and not any({"super", "step"} <= found for found in names):
            return None
    return base


def state_keys(base: type) -> frozenset[str]:
    """Has every key that one of torch's classes may use in an entry, and some other words."""
    classes = [each for each in base.__mro__ if each in TORCH_CLASSES]
    codes = (inner for each in classes for code in _codes(each) for inner in _nested(code))
    return frozenset(c for code in codes for c in code.co_consts if isinstance(c, str))


def own_methods(cls: type) -> list[str]:
    public = (name for name in dir(cls) if not (name.startswith("_") or hasattr(Optimizer, name)))
    return [name for name in public if inspect.isfunction(inspect.getattr_static(cls, name))]


def writes_with_state(cls: type, name: str) -> bool:
    """Whether a method, or one that it calls, both uses the state and writes to a tensor."""
    names, pending = set(), [name]
    while pending:
        if (found := pending.pop()) not in names:
            names.add(found)
            code = _code(inspect.getattr_static(cls, found, None))
            pending += _names(code) if code else ()
    in_place = (n for n in names if n.endswith("_") and not n.endswith("__"))
    return "state" in names and ("data" in names or any(in_place))


def _code(member: Any) -> CodeType | None:
    return inspect.unwrap(member).__code__ if inspect.isfunction(member) else None


def _codes(cls: type) -> Iterator[CodeType]:
    return filter(None, map(_code, vars(cls).values()))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _names(code: CodeType) -> list[str]:
    return [name for each in _nested(code) for name in each.co_names]
