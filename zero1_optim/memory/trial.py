"""Measures an optimizer class's state by letting it take one step, if possible with no memory."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..update.inner.inner_class import InnerClass


class _AnyValue(TorchFunctionMode):
    """Answers for meta tensors when asked for their value, on which no state's size depends."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        answers = {Tensor.item: 1.0, Tensor.__float__: 1.0, Tensor.__bool__: False}
        if func in answers and args[0].is_meta:
            return answers[func]
        return func(*args, **(kwargs or {}))


def trial_state_bytes(
    inner_class: InnerClass, group: dict[str, Any], sample: Tensor, device: torch.device
) -> int:
    """Lets the class step one tensor like ``sample``, and counts the state that it has made."""

    def step(tensor: Tensor) -> int:
        optimizer = inner_class.construct([{**group, "params": [tensor.requires_grad_()]}])
        grad = torch.ones_like(tensor)
        tensor.grad = grad.to_sparse(1) if inner_class.cls is torch.optim.SparseAdam else grad
        optimizer.step()
        return _tensor_bytes(optimizer.state[tensor])

    with contextlib.suppress(Exception), _AnyValue():
        return step(sample)
    # Fused and custom kernels need real memory. If the class is at fault, it now says so.
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        return step(torch.ones_like(sample, device="cpu" if device.type == "meta" else device))


def _tensor_bytes(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    elif hasattr(value, "__tensor_flatten__"):  # quantised state shows a wider dtype than it holds
        value = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    if isinstance(value, list | tuple):
        return sum(map(_tensor_bytes, value))
    return value.nbytes if isinstance(value, Tensor) else 0
