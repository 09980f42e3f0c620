"""What a rank must know of a state value that others own: all of it but its tensors' data.

The metadata of a value is JSON text. It has the codec's description of the whole value, and for
each tensor in it either its number, if it is a scalar in host memory, or whether it is on the host.
"""

import json
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._stand_in import StandIn
from ..comm import codec
from .reshard import unwrapped

Metadata = str
EntryMetadata = dict[Any, Metadata]  # of one entry, by its keys


class Unavailable:
    """In the place of a value that its owner cannot send."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()

    def __reduce__(self) -> NoReturn:
        self.refuse()

    def refuse(self) -> NoReturn:
        raise TypeError(self.reason)


def is_scalar(tensor: Tensor) -> bool:
    """Whether its value is part of the metadata, and so known on every rank."""
    plain = not isinstance(tensor, StandIn) and not tensor.is_complex()
    return plain and not tensor.dim() and tensor.is_cpu


def take_apart(value: Any, where: str = "a value of optimizer.state") -> tuple[Any, list[Tensor]]:
    """The codec's description and the tensors. If the codec refuses, its reason and no tensors."""
    tensors: list[Tensor] = []
    try:
        return codec.encode(value, tensors, where), tensors
    except TypeError as error:
        return ["unavailable", str(error)], []


def is_unavailable(data: Any) -> bool:
    return isinstance(data, list) and data[0] == "unavailable"


def of_part(value: Any, whole: torch.Size | None, offloaded: bool, where: str) -> Metadata:
    """``whole`` is the parameter's shape, if the rank holds only some of it."""
    data, tensors = take_apart(unwrapped(value), where)
    if whole is not None and isinstance(value, Tensor) and value.dim():
        data = [*data[:2], list(whole)]
    return json.dumps(
        [data, [[t.item()] if is_scalar(t) else t.is_cpu and not offloaded for t in tensors]]
    )


def build(data: Any, supply: Callable[[torch.dtype, list[int]], Tensor]) -> Any:
    """The value again, over the tensors that ``supply`` gives in turn."""
    if is_unavailable(data):
        return Unavailable(data[1])
    try:
        return codec.build(data, supply)
    except TypeError as error:
        return Unavailable(str(error))
