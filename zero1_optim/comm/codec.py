"""Nested values as JSON plus raw tensors, so that nothing which arrives can run code.

An object or a tensor subclass travels as the name of its class and its attributes. It is rebuilt
without importing anything or calling any method, and only if the user has allowed its class: by
training with an optimizer from the same package, or with ``torch.serialization.add_safe_globals``.
Any other value must pass ``torch.load(weights_only=True)``.
"""

import base64
import contextlib
import enum
import io
import json
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _torch
from .._stand_in import StandIn

_SEQUENCES = {"list": list, "tuple": tuple, "Size": torch.Size}
_SCALARS = (bool, int, float, str)
_DEEPEST = 50

allowed_packages: set[str] = set()  # those of the optimizers that this process has built

Supply = Callable[[torch.dtype, list[int]], Tensor]  # gives the next tensor


def encode(value: Any, tensors: list[Tensor], where: str = "the value", depth: int = 0) -> Any:
    """Returns JSON data that describes ``value``, and appends its tensors to ``tensors``."""
    if value is None or type(value) in _SCALARS:
        return value
    if depth > _DEEPEST:
        raise TypeError(f"{where[:80]}... refers to itself; keep no cycles in optimizer state")

    def inner(item: Any, suffix: str = "") -> Any:
        return encode(item, tensors, where + suffix, depth + 1)

    cls = type(value)
    if cls in (Tensor, torch.nn.Parameter) or issubclass(cls, StandIn):
        value = value.to_dense() if value.is_sparse else value
        tensors.append(
            value.detach() if value.requires_grad or cls is torch.nn.Parameter else value
        )
        return ["tensor", str(value.dtype), list(value.shape)]
    if isinstance(value, torch.dtype):
        return ["dtype", str(value)]
    if isinstance(value, dict):
        return ["dict", [[inner(k), inner(v, f"[{k!r}]")] for k, v in value.items()]]
    if cls in _SEQUENCES.values():
        return [cls.__name__, [inner(item, f"[{at}]") for at, item in enumerate(value)]]
    if cls is deque:
        return ["deque", list(map(inner, value)), value.maxlen]
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return ["numpy", value.item(), value.dtype.name]
    if _find(cls.__module__, cls.__qualname__) is cls:
        name = [cls.__module__, cls.__qualname__]
        if isinstance(value, enum.Enum):
            return ["enum", name, value.name]
        if not isinstance(value, Tensor):
            return ["object", name, inner(vars(value))]
        if _has_no_data(cls):
            return ["wrapper", name, inner(vars(value)), str(value.dtype), list(value.shape)]
        with _torch.subclasses.without_torch_function():
            return ["subclass", name, inner(vars(value)), inner(value.as_subclass(Tensor))]
    if isinstance(value, _SCALARS):
        return json.loads(json.dumps(value))  # without its class
    try:
        from_text(text := to_text(value))
    except Exception as error:
        raise TypeError(
            f"{where} is a {cls.__module__}.{cls.__qualname__}, which cannot travel between ranks "
            "or be read back safely. Allow its class with torch.serialization.add_safe_globals on "
            "every rank, or keep tensors, numbers, strings, lists and dicts instead"
        ) from error
    return ["weights_only", text]


def encodable(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """The entries that can travel."""
    kept = {}
    for key, value in mapping.items():
        with contextlib.suppress(TypeError):
            encode(value, [])
            kept[key] = value
    return kept


def decode(data: Any, tensors: list[Tensor]) -> Any:
    """Rebuilds a value with empty host tensors, which are appended to ``tensors`` to be filled."""

    def supply(dtype: torch.dtype, shape: list[int]) -> Tensor:
        tensors.append(torch.empty(shape, dtype=dtype, device="cpu"))
        return tensors[-1]

    return build(data, supply)


def rebuild(data: Any, tensors: list[Tensor]) -> Any:
    """The value again, from all that `encode` made of it."""
    remaining = iter(tensors)
    return build(data, lambda dtype, shape: next(remaining))


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy of a value in which every plain tensor has been changed, at any depth."""
    tensors: list[Tensor] = []
    data = encode(value, tensors)
    return rebuild(data, list(map(change, tensors)))


def to_text(value: Any) -> str:
    """For a small value. Only what ``weights_only=True`` allows comes back."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return base64.b64encode(buffer.getvalue()).decode()


def from_text(text: str) -> Any:
    return torch.load(io.BytesIO(base64.b64decode(text)), map_location="cpu", weights_only=True)


def build(data: Any, supply: Supply) -> Any:
    """The value again, over the tensors that ``supply`` gives in turn."""
    if not isinstance(data, list):
        return data
    kind, body, *rest = data
    if kind == "tensor":
        return supply(_dtype(body), rest[0])
    if kind == "dtype":
        return _dtype(body)
    if kind == "dict":
        return {build(key, supply): build(item, supply) for key, item in body}
    if kind == "numpy":
        if np.dtype(rest[0]).kind not in "biuf":
            raise TypeError(f"{rest[0]!r} is no kind of number")
        return np.dtype(rest[0]).type(body)
    if kind == "weights_only":
        return from_text(body)
    if kind in ("enum", "object", "wrapper", "subclass"):
        return _instance(kind, body, rest, supply)
    items = [build(item, supply) for item in body]
    return deque(items, *rest) if kind == "deque" else _SEQUENCES[kind](items)


def _instance(kind: str, name: list[str], rest: list[Any], supply: Supply) -> Any:
    cls = _find(*name)
    if cls is None:
        raise TypeError(
            f"the optimizer's state holds a {'.'.join(name)}, which is not allowed here; import "
            "that class, and pass it to torch.serialization.add_safe_globals"
        )
    if kind == "enum":
        return cls.__members__[rest[0]]
    if type(attributes := build(rest[0], supply)) is not dict:  # or its methods would be called
        raise TypeError(f"the attributes of a {'.'.join(name)} are not a dict")
    if kind == "object":
        value = object.__new__(cls)
    elif kind == "subclass":
        memory = build(rest[1], supply)
        value = Tensor.as_subclass(memory.plain() if isinstance(memory, StandIn) else memory, cls)
    else:
        devices = (v.device for v in attributes.values() if isinstance(v, Tensor))
        device, dtype = next(devices, "cpu"), _dtype(rest[1])
        value = _torch.subclasses.make_wrapper_subclass(cls, rest[2], dtype=dtype, device=device)
    vars(value).update(attributes)
    return value


def _find(module: str, qualname: str) -> Any:
    """The class, if it is loaded and allowed, and its attributes are all there is to it."""
    cls: Any = sys.modules.get(module)
    for name in qualname.split("."):
        cls = getattr(cls, "__dict__", {}).get(name)
    if not isinstance(cls, type):
        return None
    chosen = cls.__module__.partition(".")[0] in allowed_packages
    if not (chosen or cls in torch.serialization.get_safe_globals()) or hasattr(cls, "__del__"):
        return None
    if issubclass(cls, enum.Enum):
        return None if issubclass(cls, enum.Flag) else cls
    if issubclass(cls, Tensor):
        return None if any(vars(base).get("__slots__") for base in cls.__mro__) else cls
    special = "__new__ __slots__ __reduce__ __reduce_ex__ __getstate__ __setstate__".split()
    plain = not any(vars(base).get(name) for base in cls.__mro__[:-1] for name in special)
    return cls if plain and cls.__dictoffset__ else None


def _has_no_data(cls: type[Tensor]) -> bool:
    """Such a subclass keeps its data in attributes, as quantised state does."""
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name.removeprefix("torch.")), torch.dtype):
        raise TypeError(f"{name!r} is no dtype")
    return dtype
