"""What the stand-ins of gradients and of state have in common.

A stand-in is a tensor of the whole shape that has no memory. Its class sees every operator at the
dispatcher, and gets the data from the ranks that own it only for those that need it.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import _torch

# These reach for the memory without going through the dispatcher.
RAW_METHODS = ("numpy", "data_ptr", "storage", "apply_", "map_", "__dlpack__")
READING_METHODS = ("tolist", "__repr__", "__format__")


class StandIn(Tensor):
    __slots__ = ()
    __torch_function__ = _torch.subclasses.disabled_torch_function

    def plain(self) -> Tensor:
        """The whole tensor, which from now on this one reads and writes."""
        raise NotImplementedError

    def is_lost(self) -> bool:
        """Whether `plain` can only raise."""
        return False

    @classmethod
    def forward(cls, names: Iterable[str], to: Callable[[Any], Any]) -> None:
        """Has some methods run on what ``to`` makes of the stand-in."""
        for name in names:
            setattr(cls, name, _forwarding(name, to))


def _forwarding(name: str, to: Callable[[Any], Any]) -> Callable[..., Any]:
    @_torch.compiler.never_compile
    def method(self: StandIn, *args: Any, **kwargs: Any) -> Any:
        return getattr(to(self), name)(*args, **kwargs)

    return method


# torch 2.13's compiler recurses without end on `stand_in /= n`.
StandIn.forward(
    [f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")],
    lambda tensor: super(StandIn, tensor),
)


@functools.cache
def enable(cls: type[StandIn]) -> object:
    """Tells torch of a class before its first object is made. The cache keeps that in force."""
    _torch.subclasses.allow_foreach(cls)
    return _watch_use_as_data()


@functools.cache
def _watch_use_as_data() -> object:
    return _torch.subclasses.before_use_as_data(_give_memory)


def _give_memory(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, StandIn):
        return tensor
    if tensor.is_lost():  # no tensor fits this, so Module.to() assigns to ``.grad`` instead
        return torch.empty(0, device="meta")
    _torch.subclasses.lend_memory(tensor, whole := tensor.plain())
    return whole


def leaves(value: Any) -> Iterator[Any]:
    """The items of an operator's arguments, out of their lists."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def replaced(value: Any, change: Callable[[Any], Any]) -> Any:
    """An operator's arguments, with each of their `leaves` changed."""
    if type(value) is dict:
        return {key: replaced(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([replaced(item, change) for item in value])
    return change(value)
