"""Lets ``step()`` return while parameters are still arriving.

A parameter that is under way has its class swapped for one that waits at its first use, by
whatever route the tensor was reached. Module hooks cover kernels that go around torch's functions.
Other tensors over the same memory, made before the step, are not guarded.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from . import _torch
from ._registry import registry
from ._stand_in import leaves
from .comm.gather import Gather
from .layout.parameters import Parameters

_ATTRIBUTES = "grad shape dtype device ndim layout requires_grad is_leaf is_cuda is_cpu is_sparse"
_READS_NO_DATA = {
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()),
    Tensor.grad.__set__,  # type: ignore[union-attr]
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__hash__),
}


class _Arriving(nn.Parameter):
    @classmethod
    @_torch.never_compile
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _READS_NO_DATA:
            with _torch.without_torch_function():
                return func(*args, **kwargs)
        if _await(leaves([args, list(kwargs.values())])):
            return func(*args, **kwargs)
        with _torch.without_torch_function():
            return func(*args, **kwargs)


def _await(values: Iterable[Any]) -> bool:
    arriving = [value for value in values if type(value) is _Arriving]
    for param in arriving:
        if (
            id(param) in registry.arriving
        ):  # a copy of a parameter has the class, and nothing to wait for
            with _torch.phase("await_parameter"):
                registry.arriving[id(param)]()
            registry.arriving.pop(id(param), None)
        param.__class__ = nn.Parameter  # type: ignore[assignment]
    return bool(arriving)


@_torch.never_compile
def _before_forward(module: nn.Module, args: Any) -> None:
    _await(module.parameters() if _torch.is_compiled(module) else _torch.own_parameters(module))


def _current_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).current_stream(device)


class Overlap:
    def __init__(self) -> None:
        self._handles: dict[int, RemovableHandle] = {}
        self._guarded: list[Tensor] = []
        self._gather: Gather | None = None

    @property
    def enabled(self) -> bool:
        return bool(self._handles)

    def watch(self, module: nn.Module) -> None:
        opaque = _torch.is_compiled(module)  # compiled code takes all of its parameters at once
        if id(module) not in self._handles:
            hook = module.register_forward_pre_hook(_before_forward, prepend=True)
            self._handles[id(module)] = hook
        for child in () if opaque else module.children():
            self.watch(child)

    def leave_under_way(self, params: Parameters, gather: Gather) -> None:
        self._gather = gather
        streams = {d: _current_stream(d) for d in set(params.devices) if d.type != "cpu"}

        def wait(number: int) -> None:
            """Lands on the step's stream, so that a first use on another one orders both."""
            device = params.devices[number]
            if device not in streams or streams[device] == (current := _current_stream(device)):
                return gather.finish(number)
            with torch.get_device_module(device).stream(streams[device]):
                gather.finish(number)
            current.wait_stream(streams[device])

        for number in gather.arriving():
            param = params.tensors[number]
            if type(param) is nn.Parameter:
                registry.arriving[id(param)] = functools.partial(wait, number)
                param.__class__ = _Arriving
                self._guarded.append(param)
            else:
                gather.finish(number)

    def settle(self) -> None:
        """Waits for every parameter."""
        if self._gather is not None:
            _await(self._guarded)
            self._gather.finish_all()
            self._gather, self._guarded = None, []

    def close(self) -> bool:
        """Returns whether parameters are under way. They keep their guard, which removes itself."""
        arriving = self._gather is not None
        for handle in self._handles.values():
            handle.remove()
        self._handles.clear()
        self._gather, self._guarded = None, []
        return arriving
