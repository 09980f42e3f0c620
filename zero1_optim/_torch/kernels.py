"""Kernels over lists of tensors, and the operators that a stand-in answers without data."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .names import private

foreach_mul, foreach_mul_ = private("_foreach_mul"), private("_foreach_mul_")
foreach_div_: Any = private("_foreach_div_")
foreach_copy_: Any = private("_foreach_copy_")
foreach_norm: Any = private("_foreach_norm")
foreach_lerp_: Any = private("_foreach_lerp_")
flatten: Callable[[list[Tensor]], Tensor] = private("_utils._flatten_dense_tensors")
unflatten: Callable[[Tensor, list[Tensor]], list[Tensor]] = private(
    "_utils._unflatten_dense_tensors"
)
FOREACH_NORM = private("ops.aten._foreach_norm.Scalar")
FOREACH_MUL_ = (
    private("ops.aten._foreach_mul_.Scalar"),
    private("ops.aten._foreach_mul_.Tensor"),
)
FOREACH_DIV_ = (
    private("ops.aten._foreach_div_.Scalar"),
    private("ops.aten._foreach_div_.Tensor"),
)
FOREACH_CLAMPS_ = (
    private("ops.aten._foreach_clamp_min_"),
    private("ops.aten._foreach_clamp_max_"),
)
FOREACH_ZERO_ = private("ops.aten._foreach_zero_.default")
TO_COPY = private("ops.aten._to_copy.default")
UNSCALE_ = private("ops.aten._amp_foreach_non_finite_check_and_unscale_.default")
