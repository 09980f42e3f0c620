"""Keeps a resumed script's fp32 state until its optimizer is sharded with ``--master-dtype``.

The script loads into the plain optimizer, which rounds all state to the parameters' dtype. That
loses the master weights, and in fp16 most second moments: see
``_process_value_according_to_param_policy`` in torch/optim/optimizer.py. So the saved tensors are
put back after the load, and until it is sharded each rank holds that whole state in fp32.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..layout.parameters import listed


class WideState:
    def __init__(self) -> None:
        self._widened: weakref.WeakKeyDictionary[Optimizer, list[tuple[Tensor, str]]]
        self._widened = weakref.WeakKeyDictionary()

    def watch_loads(self, may_be_sharded: Callable[[Optimizer], bool]) -> None:
        plain_load = Optimizer.load_state_dict

        @functools.wraps(plain_load)
        def load_state_dict(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
            plain_load(optimizer, state_dict)
            if may_be_sharded(optimizer):
                self._widen(optimizer, state_dict)

        Optimizer.load_state_dict = load_state_dict  # type: ignore[assignment,method-assign]

    def _widen(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        widened = self._widened[optimizer] = []
        saved_groups = state_dict.get("param_groups", ())  # a hook may take another form
        for param, number in zip(listed(optimizer.param_groups), listed(saved_groups)):
            entry = optimizer.state.get(param, {})
            for key, saved in state_dict["state"].get(number, {}).items():
                if _was_rounded(saved, entry.get(key), param.dtype):
                    entry[key] = saved.to(entry[key].device)
                    widened.append((param, key))

    def narrow(self, optimizer: Optimizer) -> None:
        """Before a step of the plain optimizer, which needs the dtypes that it chose."""
        for param, key in self._widened.pop(optimizer, ()):
            if key in optimizer.state.get(param, ()):
                optimizer.state[param][key] = optimizer.state[param][key].to(param.dtype)


def _was_rounded(saved: Any, loaded: Any, dtype: torch.dtype) -> bool:
    if not (isinstance(saved, Tensor) and isinstance(loaded, Tensor) and loaded.dtype == dtype):
        return False
    wider = saved.is_floating_point() and saved.element_size() > loaded.element_size()
    return wider and saved.shape == loaded.shape
