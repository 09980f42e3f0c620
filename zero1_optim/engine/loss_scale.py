"""GradScaler calls a fused optimizer's step even after an overflow, and leaves the rest to it.

Step hooks run then, and Accelerate and Trainer advance the scheduler. So we are called alike.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from .. import _torch
from ..layout.dtensors import locals_of
from ..layout.parameters import Parameters, listed

_thread = threading.local()


@functools.cache
def watch_scalers() -> None:
    _torch.optim.around_scaler_step(_in_scaler)


@contextlib.contextmanager
def _in_scaler() -> Iterator[None]:
    _thread.in_scaler = True
    try:
        yield
    finally:
        _thread.in_scaler = False


def handles_scale(unscales: bool, params: Parameters) -> bool:
    """Only GradScaler is told so. Lightning would refuse to clip, though we allow it."""
    # GradScaler should go on refusing fp16 gradients, which would underflow when unscaled.
    allowed = unscales and torch.float16 not in params.dtypes
    return allowed and getattr(_thread, "in_scaler", False)


def unscale(params: Parameters, told: dict[str, Any]) -> bool:
    """``told`` has what GradScaler has set on the optimizer. Returns whether to take the step."""
    found_inf, scale = told.get("found_inf"), told.get("grad_scale")
    if found_inf is not None and found_inf:
        return False
    if scale is not None:
        told["grad_scale"] = None  # or a step that turns out to be a plain one would unscale again
        tensors = locals_of({id(param): param for param in listed(params.groups)}.values())
        grads = [p.grad for p in tensors if p.grad is not None]
        with torch.no_grad():
            for device in {grad.device for grad in grads}:
                _torch.kernels.foreach_div_(
                    [g for g in grads if g.device == device], scale.to(device)
                )
    return True
