"""Tensor parallelism: a DTensor parameter is sharded, averaged and updated as its local tensor.

The DTensor stays the key of its state and carries the hooks. Whatever touches memory or gradients
goes through `local`. So ``p.grad`` remains a DTensor, and stock clipping sums over its mesh.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _torch


class _Local(Tensor):
    """A DTensor parameter's memory on this rank, whose ``grad`` is that of the DTensor."""

    __torch_function__ = _torch.subclasses.disabled_torch_function
    dtensor: Any

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        reduce_partial_gradient(self.dtensor)
        return (
            None if self.dtensor.grad is None else _torch.dtensors.local_tensor(self.dtensor.grad)
        )

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        self.dtensor.grad = (
            None if grad is None else _torch.dtensors.dtensor_like(self.dtensor, grad)
        )


def reduce_partial_gradient(param: Any) -> None:
    """Sequence parallelism leaves partial sums, which the plain optimizer would add up in step."""
    if param.grad is not None and param.grad.placements != param.placements:
        with torch.no_grad():
            param.grad = param.grad.redistribute(placements=param.placements)


def local(param: Tensor) -> Tensor:
    if not _torch.dtensors.is_dtensor_class(type(param)):
        return param
    proxy = _torch.dtensors.local_tensor(param).detach()
    proxy.__class__ = _Local
    proxy.dtensor = param  # type: ignore[attr-defined]
    return proxy


def locals_of(params: Iterable[Tensor]) -> list[Tensor]:
    """`local` for each, without a call for an ordinary parameter."""
    return [param if type(param) is nn.Parameter else local(param) for param in params]


def local_value(value: Any) -> Any:
    """A value of the state or of the model, as this rank holds it."""
    return _torch.dtensors.local_tensor(value) if _torch.dtensors.is_dtensor(value) else value


def undistributed(entry: Any) -> Any:
    if not isinstance(entry, Mapping) or not any(map(_torch.dtensors.is_dtensor, entry.values())):
        return entry
    return {key: local_value(value) for key, value in entry.items()}
