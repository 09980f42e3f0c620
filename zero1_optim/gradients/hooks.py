"""Autograd hooks on parameters. Where optimizers overlap, only one at a time hears a parameter."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .. import _torch


class Listener(Protocol):
    def before_accumulate(self, param: Tensor, gradients: Any) -> None: ...

    def after_accumulate(self, param: Tensor) -> None: ...


class Hooks:
    def __init__(self, listener: Listener) -> None:
        self.params: dict[int, Tensor] = {}  # by id()
        self._listener = listener
        self._after: dict[int, RemovableHandle] = {}
        self._before: dict[int, RemovableHandle] = {}
        self._nodes: dict[int, Any] = {}  # autograd's, which accumulate into p.grad
        self._identities: dict[int, int] = {}

    def __contains__(self, hook: Any) -> bool:
        return getattr(hook, "func", None) == self._listener.before_accumulate

    def add(self, param: Tensor) -> None:
        self.params[id(param)] = param
        if param.is_floating_point() or param.is_complex():
            with _unfrozen(param):
                hook = self._listener.after_accumulate
                self._after[id(param)] = param.register_post_accumulate_grad_hook(hook)
        self._identities[id(param)] = _torch.identity(param)

    def add_before(self, param: Tensor) -> None:
        """Hooks the node that accumulates into ``p.grad``.

        A hook on the tensor would also fire for torch.autograd.grad, which accumulates nothing.
        """
        self._remove_before(id(param))
        node = self._nodes[id(param)] = _node(param)
        hook = functools.partial(self._listener.before_accumulate, param)
        self._before[id(param)] = node.register_prehook(hook)

    def hold_nodes(self, sample: Tensor) -> None:
        """Spares each forward pass making them. A cast or a move replaces them all."""
        if len(self._nodes) < len(self._after) or self._nodes[id(sample)] is not _node(sample):
            self._nodes = {key: _node(self.params[key]) for key in self._after}

    def reached(self, keys: Sequence[int]) -> bytes:
        """For each parameter, whether the running pass will reach it.

        What lies inside a reentrant checkpoint cannot be seen from outside it.
        """
        keys = [key for key in keys if key in self._after]
        if keys:
            self.hold_nodes(self.params[keys[0]])
        return bytes(map(_torch.will_run, map(self._nodes.__getitem__, keys)))

    def remove(self, key: int) -> None:
        del self.params[key], self._identities[key]
        self._remove_before(key)
        self._nodes.pop(key, None)
        if key in self._after:
            self._after.pop(key).remove()

    def swapped(self) -> Tensor | None:
        """A parameter that has lost its hooks to ``swap_tensors``."""
        if list(map(_torch.identity, self.params.values())) == list(self._identities.values()):
            return None
        return next(p for k, p in self.params.items() if _torch.identity(p) != self._identities[k])

    def _remove_before(self, key: int) -> None:
        if key in self._before:
            self._before.pop(key).remove()


def _node(param: Tensor) -> Any:
    with torch.inference_mode(False), torch.enable_grad(), _unfrozen(param):
        return torch.autograd.graph.get_gradient_edge(param).node


@contextlib.contextmanager
def _unfrozen(param: Tensor) -> Iterator[None]:
    """torch hooks no frozen tensor, but it may be unfrozen later."""
    trainable = param.requires_grad
    param.requires_grad_(True)
    try:
        yield
    finally:
        param.requires_grad_(trainable)
