"""What a gradient's stand-in can do without its data: L2 norms, scaling, zeroing and views.

That is all that clipping by norm, GradScaler and ``zero_grad`` need. The norms were shared when the
backward pass ended, and a scaling changes only a factor, so none of these sends anything. Each
returns NotImplemented for arguments that need the data.
"""

import contextlib
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .stand_in import (
    ShardedGradient,
    all_unfetched,
    aten,
    fetch,
    plain,
    run_on_plain,
    shortcut,
    stand_in,
    unfetched,
)
from .store import Factor, Gradient

_DIVISIONS = {aten.div_.Tensor, aten.div_.Scalar, aten.div.Tensor, *_torch.kernels.FOREACH_DIV_}


def _ready(tensors: Iterable[Any]) -> list[Gradient | None]:
    return [None if g is None or g.unfinished else g for g in all_unfetched(tensors)]


def _as_factor(value: Any, divide: bool) -> Factor | None:
    """A real scalar as a factor, in a copy that the caller cannot change."""
    if isinstance(value, Tensor):
        if type(value) is not Tensor or value.numel() != 1 or value.is_complex():
            return None
        if not value.is_cpu:
            value = value.detach().reshape(()).to(torch.float64, copy=True)
            return value.reciprocal() if divide else value
        value = value.item()
    if isinstance(value, complex) or (divide and value == 0):
        return None
    return 1 / value if divide else float(value)


def _scale(tensors: Sequence[Tensor], factor: Factor) -> list[Tensor]:
    """Scales what it can, and returns the other tensors."""
    products: dict[int, tuple[Factor, Factor]] = {}  # gradients that shared a factor still do
    rest = []
    for tensor, gradient in zip(tensors, _ready(tensors)):
        if gradient is None:
            rest.append(tensor)
            continue
        old = gradient.factor
        if id(old) not in products:
            if gradient.store.normed:
                gradient.store.note_clipping()
            products[id(old)] = old, old * factor
        gradient.factor = products[id(old)][1]
    return rest


def _norms(gradients: Sequence[Gradient], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    tables: dict[tuple[Any, ...], Any] = {}
    norms = []
    for gradient, dtype in zip(gradients, dtypes):
        store = gradient.store
        store.normed, device = True, store.layout.params.devices[gradient.param]
        if gradient.zero:
            norms.append(torch.zeros((), dtype=dtype.to_real(), device=device))
            continue
        key = store, device, dtype, id(gradient.factor)
        if key not in tables:
            factor: Any = gradient.factor
            tables[key] = (store.norms(device) * abs(factor)).to(dtype.to_real())
            if 2 * len(gradients) > len(tables[key]) and len(tables) == 1:
                tables[key] = tables[key].unbind()  # cheaper than as many selections
        norms.append(tables[key][gradient.param])
    return norms


@shortcut(aten.detach.default, aten.alias.default)
def _alias(func: Any, tensor: ShardedGradient) -> Any:
    watched = unfetched(tensor) or tensor.gradient.store.clipped_at is not None
    return stand_in(tensor.gradient, tensor, is_alias=True) if watched else NotImplemented


@shortcut(aten.view.default)
def _view(func: Any, tensor: ShardedGradient, shape: Sequence[int]) -> Any:
    if not (unfetched(tensor) and tensor.is_contiguous()):
        return NotImplemented
    resolved = torch.empty(tensor.shape, device="meta").view(shape).shape
    return stand_in(tensor.gradient, tensor, resolved, is_alias=True)


@shortcut(_torch.kernels.TO_COPY)
def _moved(func: Any, tensor: ShardedGradient, **form: Any) -> Any:
    """Lightning moves the model to the CPU after an error, which one of ours would then hide.

    So a gradient that cannot be had moves without its data, and raises when it is read.
    """
    gradient = unfetched(tensor)
    if gradient is None or _torch.autograd.running_task() != -1:
        return NotImplemented
    if not gradient.unfinished:
        if sys.exc_info()[1] is None:
            return NotImplemented
        with contextlib.suppress(RuntimeError):  # a peer may have exited with the same error
            fetch([tensor])
            return NotImplemented
    lost = Gradient(gradient.store, gradient.param)
    lost.unfinished = True
    return stand_in(lost, tensor, dtype=form.get("dtype"), device=form.get("device"))


@shortcut(aten.linalg_vector_norm.default, aten.norm.Scalar, aten.norm.ScalarOpt_dim)
def _norm(
    func: Any,
    tensor: Tensor,
    ord: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Any:
    (gradient,) = _ready([tensor])
    if gradient is None or ord not in (2, None) or dim or keepdim:
        return NotImplemented
    return _norms([gradient], [dtype or tensor.dtype])[0]


@shortcut(_torch.kernels.FOREACH_NORM)
def _foreach_norm(func: Any, tensors: list[Tensor], ord: Any = 2, dtype: Any = None) -> Any:
    if ord != 2:
        return NotImplemented
    gradients = _ready(tensors)
    known = [(g, dtype or t.dtype) for g, t in zip(gradients, tensors) if g is not None]
    norms = iter(_norms([g for g, _ in known], [d for _, d in known]))
    return [
        torch.linalg.vector_norm(plain(t), dtype=dtype) if g is None else next(norms)
        for g, t in zip(gradients, tensors)
    ]


@shortcut(aten.mul_.Tensor, aten.mul_.Scalar, aten.div_.Tensor, aten.div_.Scalar)
def _scale_(func: Any, tensor: Tensor, other: Any) -> Any:
    factor = _as_factor(other, func in _DIVISIONS)
    return NotImplemented if factor is None or _scale([tensor], factor) else tensor


@shortcut(aten.mul.Tensor, aten.div.Tensor)
def _scaled(func: Any, tensor: Tensor, other: Any) -> Any:
    (gradient,), factor = _ready([tensor]), _as_factor(other, func in _DIVISIONS)
    promotes = isinstance(other, Tensor) and (other.dim() > 0 or tensor.dim() == 0)
    if gradient is None or gradient.zero or factor is None or promotes:
        return NotImplemented
    return stand_in(gradient.times(factor), tensor)


@shortcut(*_torch.kernels.FOREACH_MUL_, *_torch.kernels.FOREACH_DIV_)
def _foreach_scale_(func: Any, tensors: list[Tensor], other: Any) -> Any:
    factor = _as_factor(other, func in _DIVISIONS)
    if factor is None:
        return NotImplemented
    rest = _scale(tensors, factor)
    return run_on_plain(func, (rest, other), {}) if rest else None


@shortcut(aten.zero_.default, aten.fill_.Scalar)
def _zero_(func: Any, tensor: Tensor, value: Any = 0) -> Any:
    gradient = unfetched(tensor)
    if gradient is None or value != 0:
        return NotImplemented
    gradient.zero, gradient.unfinished, gradient.ahead = True, False, None
    params, number = gradient.store.layout.params, gradient.param
    if (tensor.dtype, tensor.device) != (params.dtypes[number], params.devices[number]):  # `_moved`
        gradient.fill(torch.zeros(params.shapes[number], dtype=tensor.dtype, device=tensor.device))
    return tensor


@shortcut(_torch.kernels.FOREACH_ZERO_)
def _foreach_zero_(func: Any, tensors: list[Tensor]) -> None:
    for tensor in tensors:
        if _zero_(func, tensor) is NotImplemented:
            plain(tensor).zero_()


@shortcut(_torch.kernels.UNSCALE_)
def _unscale_(func: Any, tensors: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> Any:
    gradients = list(filter(None, _ready(tensors)))
    factor = _as_factor(inverse_scale, divide=False)
    if not gradients or factor is None:
        return NotImplemented
    norms = torch.stack(_norms(gradients, [torch.float64] * len(gradients)))
    found_inf.masked_fill_(~norms.isfinite().all(), 1)
    for gradient in gradients:  # to unscale is not to clip
        gradient.store.normed = False
    rest = _scale(tensors, factor)
    return run_on_plain(func, (rest, found_inf, inverse_scale), {}) if rest else None
