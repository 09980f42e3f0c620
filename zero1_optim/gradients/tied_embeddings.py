"""A speed-up: spares a tied embedding two of the three full-size gradients that autograd makes.

Autograd keeps the output layer's gradient, writes the looked-up rows into a second tensor of zeros,
and adds the two into a third. Here the lookup's node gets no gradient, and its rows are added to
the first tensor, which gives the same sum. Wherever someone could see the difference, autograd is
left to itself. The gain is in docs/performance.rst. ``ZERO1_OPTIM_DISABLE=tied_embeddings`` turns
it off. Autograd is also left alone where:

* the weight or its nodes have someone else's hooks, or ``create_graph`` is set;
* the embedding is its optimizer's only parameter, so that our first hook comes too late;
* the lookup is sparse, compiled or inside a checkpoint, or has more tokens than half the rows;
* the weight has under 32 KiB for each node of the graph, which does not repay the search;
* there is one process, or the torch version is 2.6.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from ..layout.options import enabled

BYTES_PER_NODE = 1 << 15  # a smaller embedding does not repay the search through the graph


class _Rows(NamedTuple):
    indices: Tensor
    values: Tensor
    stream: torch.Stream | None


class TiedEmbeddings:
    """Hooks the tied embeddings of one backward pass after another, for as long as it finds any."""

    def __init__(self) -> None:
        self._searching = enabled("tied_embeddings")
        self._hooks = contextlib.ExitStack()

    def begin(self, params: Container[int], own_hooks: Container[Any]) -> None:
        """``params`` go by id(). ``own_hooks`` on their nodes do not look at the gradient."""
        if not self._searching or torch.is_grad_enabled():  # as it is under create_graph
            return
        senders = _count_senders(_torch.autograd.root_nodes())
        self._searching = not senders
        lookups: dict[Any, list[Any]] = {}
        for node in filter(_torch.autograd.is_lookup, senders):
            lookups.setdefault(node.next_functions[0][0], []).append(node)
        for node, found in lookups.items():
            weight: Any = getattr(node, "variable", None)
            tied = id(weight) in params and weight.requires_grad and senders[node] > len(found)
            if tied and weight.nbytes >= BYTES_PER_NODE * len(senders):
                self._searching = True
                _Tie(node, own_hooks).attach(found, self._hooks)

    def end(self) -> None:
        self._hooks.close()


def _count_senders(roots: list[Any]) -> Counter[Any]:
    """For each node of a graph, how many gradients it receives."""
    senders = Counter(roots)
    pending = list(senders)
    for node in pending:
        for receiver, _ in node.next_functions:
            if receiver is not None:
                if receiver not in senders:
                    pending.append(receiver)
                senders[receiver] += 1
    return senders


class _Tie:
    """One weight in one pass. ``node`` accumulates its gradient."""

    def __init__(self, node: Any, own_hooks: Container[Any]) -> None:
        self._node, self._weight, self._own_hooks = node, node.variable, own_hooks
        # A pass that raises leaves its hooks on the graph.
        self._task = _torch.autograd.running_task()
        self._rows: list[_Rows] = []

    def attach(self, lookups: list[Any], hooks: contextlib.ExitStack) -> None:
        for lookup in lookups:
            hooks.enter_context(lookup.register_prehook(functools.partial(self.take, lookup)))
        hooks.enter_context(self._weight.register_hook(self._detach))
        hooks.enter_context(self._node.register_prehook(self._complete))

    # The three hooks, in the order in which they run.

    @_torch.compiler.never_compile_callback
    def take(self, lookup: Any, grads: tuple[Tensor | None]) -> tuple[None] | None:
        grad, weight = grads[0], self._weight
        if (
            type(grad) is not Tensor
            or 2 * grad.numel() > weight.numel()
            or _torch.autograd.running_task() != self._task
            or self._watched()
            or _torch.autograd.gradient_hook_count(weight)
            > 1  # `_complete` may run these a second time
            or _torch.autograd.node_hooks(lookup.register_hook)
            or (saved := _torch.autograd.saved_by_lookup(lookup)) is None
        ):
            return None
        indices, padding, by_frequency = saved
        indices, count = indices.reshape(-1).long(), indices.numel()
        # Equal indices get one slot, where torch's own kernel sums them; the others stay zero.
        # Unlike unique(), this needs no word from the device.
        positions = torch.arange(count, device=indices.device)
        slots = indices.new_empty(len(weight)).scatter_(0, indices, positions)[indices]
        values = torch.ops.aten.embedding_dense_backward(
            grad.reshape(count, weight.shape[1]), slots, count, -1, by_frequency
        )
        if 0 <= padding < len(weight):
            values.masked_fill_((indices == padding).unsqueeze(1), 0)
        self._rows.append(_Rows(indices, values, _stream(values)))
        return (None,)

    @_torch.compiler.never_compile_callback
    def _detach(self, grad: Tensor | None) -> Tensor | None:
        """Makes autograd drop its tensor, so that whoever else has the memory can be counted."""
        if grad is None or not self._pending():
            return None
        return self._add_rows(grad.to_dense().clone()) if self._watched() else grad.detach()

    @_torch.compiler.never_compile_callback
    def _complete(self, grads: tuple[Tensor | None]) -> tuple[Tensor] | None:
        if not self._pending():
            return None
        if grads[0] is None:  # the output layer sent nothing, which a hook may not replace
            dtype = getattr(self._weight, "grad_dtype", None)
            self._node(self._add_rows(torch.zeros_like(self._weight, dtype=dtype)))
            return None
        total = grads[0].to_dense()
        return (self._add_rows(total if _torch.memory.has_memory_alone(total) else total.clone()),)

    def _pending(self) -> bool:
        return bool(self._rows) and _torch.autograd.running_task() == self._task

    def _watched(self) -> bool:
        """Whether a hook of someone else's would see a gradient that lacks the rows."""
        hooks = _torch.autograd.tensor_hooks(self._weight) + _torch.autograd.node_hooks(
            self._node.register_prehook
        )
        mine = self._detach, self._complete
        return any(hook not in mine and hook not in self._own_hooks for hook in hooks)

    def _add_rows(self, total: Tensor) -> Tensor:
        while self._rows:
            indices, values, stream = self._rows.pop(0)
            if stream is not None and stream != (current := _stream(total)):
                current.wait_stream(stream)
                indices.record_stream(current)
                values.record_stream(current)
            total.index_add_(0, indices, values.to(total.dtype))
        return total


def _stream(tensor: Tensor) -> Any:
    return None if tensor.is_cpu else torch.accelerator.current_stream(tensor.device)
