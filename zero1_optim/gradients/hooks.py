"""Autograd hooks on parameters.

Each parameter has one that runs after its gradient is accumulated, for as long as an optimizer
claims it. A parameter whose ``p.grad`` is a stand-in gets another for one pass, which runs before.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .. import _torch
from ..layout import dtensors


class Listener(Protocol):
    def before_accumulate(self, param: Tensor, gradients: Any) -> None: ...

    def after_accumulate(self, param: Tensor) -> None: ...


class Hooks:
    def __init__(self, listener: Listener) -> None:
        self.params: dict[int, Tensor] = {}  # by id()
        self.listener = listener
        self._after: dict[int, RemovableHandle] = {}
        self._before: list[tuple[Any, RemovableHandle]] = []  # a node dies with its last holder
        self._identities: dict[int, int] = {}

    def __contains__(self, hook: Any) -> bool:
        return getattr(hook, "func", None) == self.listener.before_accumulate

    def add(self, param: Tensor) -> None:
        self.params[id(param)] = param
        if param.is_floating_point() or param.is_complex():
            with _unfrozen(param):
                hook = (
                    self._after_accumulate_dtensor
                    if _torch.dtensors.is_dtensor(param)
                    else self.listener.after_accumulate
                )
                self._after[id(param)] = param.register_post_accumulate_grad_hook(hook)
        self._identities[id(param)] = _torch.memory.identity(param)

    @_torch.compiler.never_compile_callback
    def _after_accumulate_dtensor(self, param: Tensor) -> None:
        """Here all ranks of the mesh are at one point, whenever their buckets are sent."""
        dtensors.reduce_partial_gradient(param)
        self.listener.after_accumulate(param)

    def add_before(self, params: list[Tensor]) -> None:
        """Hooks the nodes that accumulate into ``p.grad``, until `end_pass`.

        A hook on the tensor would also fire for torch.autograd.grad, which accumulates nothing.
        """
        params = [param for param in params if param.requires_grad]
        for param, node in zip(params, _nodes(params)):
            hook = functools.partial(self.listener.before_accumulate, param)
            self._before.append((node, node.register_prehook(hook)))

    def end_pass(self) -> None:
        """A node that outlived its pass would keep its parameter from changing shape."""
        while self._before:
            self._before.pop()[1].remove()

    def reached(self, keys: Sequence[int]) -> bytes:
        """For each parameter, whether the running pass will reach it.

        What lies inside a reentrant checkpoint cannot be seen from outside it.
        """
        params = list(map(self.params.__getitem__, keys))
        runs = map(
            _torch.autograd.will_run, _nodes([param for param in params if param.requires_grad])
        )
        return bytes([param.requires_grad and next(runs) for param in params])

    def remove(self, key: int) -> None:
        del self.params[key], self._identities[key]
        if key in self._after:
            self._after.pop(key).remove()

    def swapped(self) -> Tensor | None:
        """A parameter that has lost its hooks to ``swap_tensors``."""
        now = list(map(_torch.memory.identity, self.params.values()))
        if now == (then := list(self._identities.values())):
            return None
        return next(p for p, one, other in zip(self.params.values(), now, then) if one != other)


def is_watched(param: Tensor, node: Any) -> bool:
    """Whether a hook of the user's runs when this node has accumulated into ``p.grad``."""
    return _torch.autograd.gradient_hook_count(param) > 1 or bool(
        _torch.autograd.node_hooks(node.register_hook)
    )


def watched(params: list[Tensor]) -> set[int]:
    """By id()."""
    params = [param for param in params if param.requires_grad]
    return {id(param) for param, node in zip(params, _nodes(params)) if is_watched(param, node)}


def _nodes(params: list[Any]) -> list[Any]:
    with torch.inference_mode(False), torch.enable_grad():
        return [param.view_as(param).grad_fn.next_functions[0][0] for param in params]


@contextlib.contextmanager
def _unfrozen(param: Tensor) -> Iterator[None]:
    """torch hooks no frozen tensor, but it may be unfrozen later."""
    trainable = param.requires_grad
    param.requires_grad_(True)
    try:
        yield
    finally:
        param.requires_grad_(trainable)
