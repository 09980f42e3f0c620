"""Optimizer state as nested values. A class may keep its tensors in lists, dicts or objects."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._stand_in import StandIn
from ..comm import codec

State = dict[Any, Any]  # an optimizer's, or one parameter's entry in it


class Deferred(NamedTuple):
    """Stands for a value in state that has been read, so that one at a time takes memory."""

    read: Callable[[], Any]


def map_value(
    value: Any, change: Callable[[Tensor], Tensor], other: Callable[[Any], Any] = lambda v: v
) -> Any:
    """A copy with each tensor changed, at any depth. What is opaque goes to ``other``."""
    if type(value) in (Tensor, torch.nn.Parameter) or isinstance(value, StandIn):
        return change(value)
    if type(value) is dict:
        return {key: map_value(item, change, other) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_value(item, change, other) for item in value)
    if type(value) is not Deferred:
        with contextlib.suppress(TypeError):
            return codec.map_tensors(value, change)
    return other(value)


def extras(state: State) -> State:
    """What a class keeps in ``state`` beside the parameters' entries."""
    return {key: value for key, value in state.items() if not isinstance(key, Tensor)}
