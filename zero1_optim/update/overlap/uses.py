"""Which parameters a forward pass uses in ways that the guard can see.

The autograd graph tells without disturbing the pass. A parameter that goes into one of torch's own
operators is safe. A custom function may take its pointer, and compiled code would be compiled anew
for a hidden one. A module that is compiled by itself can wait for its parameters before it runs.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ... import _torch


class Uses:
    """Its sets hold id()s."""

    def __init__(self) -> None:
        self.passes = 0
        self._seen: set[int] = set()
        self._opaque: set[int] = set()

    def note(self, model: nn.Module, outputs: list[Tensor]) -> None:
        nodes: list[Any] = list({output.grad_fn for output in outputs} - {None})
        known, opaque = set(nodes), set()
        self.passes += bool(nodes)
        for node in nodes:
            for receiver, _ in node.next_functions:
                if hasattr(receiver, "variable"):
                    self._seen.add(id(receiver.variable))
                    if not _torch.autograd.is_builtin_node(node):
                        opaque.add(id(receiver.variable))
                elif receiver is not None and receiver not in known:
                    known.add(receiver)
                    nodes.append(receiver)
        guarded = (id(p) for module, _ in compiled_modules(model) for p in module.parameters())
        self._opaque |= opaque.difference(guarded)
        # In evaluation it zeroes padded outputs, unless a parameter has a __torch_function__.
        for module in model.modules():
            if isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor:
                self._opaque.update(map(id, module.parameters()))

    def is_guardable(self, param: Tensor) -> bool:
        return id(param) in self._seen and id(param) not in self._opaque


def compiled_modules(module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The outermost ones, each with the attribute that holds its compiled function."""
    if (name := _torch.compiler.compiled_attribute(module)) is not None:
        yield module, name
    else:
        for child in module.children():
            yield from compiled_modules(child)
