"""Tensor subclasses without memory, and the places where torch goes around their dispatch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .compiler import never_compile_callback, only_inline
from .names import optional, private, require

require("""
_C._DisableTorchDispatch _C._swap_tensor_impl ops.aten._has_compatible_shallow_copy_type.default
""")

make_wrapper_subclass: Any = private("Tensor._make_wrapper_subclass")
forbid_data_pointer: Callable[[Tensor], None] = private("_C._set_throw_on_mutable_data_ptr")
disabled_torch_function: Any = private("_C._disabled_torch_function_impl")
without_torch_function: Any = private("_C.DisableTorchFunctionSubclass")
# torch/_weights_only_unpickler.py allows it.
rebuild_on_device = private("_utils._rebuild_device_tensor_from_cpu_tensor")


def allow_foreach(cls: type) -> None:
    """Lets ``clip_grad_norm_`` pass all gradients of this class in one call.

    It does so only for the types that torch/utils/_foreach_utils.py lists.
    """
    optional("utils._foreach_utils._foreach_supported_types", []).append(cls)  # else one by one


def before_use_as_data(prepare: Callable[[Tensor], Tensor]) -> Any:
    """Calls ``prepare(y)`` at ``x.data = y``, which copies y's pointer without dispatching.

    Its one operator is a check of the types (``VariableHooks::set_data`` in
    torch/csrc/autograd/variable.cpp). ``prepare`` returns the tensor whose type ``x`` must fit. It
    is called for subclasses with ``__torch_dispatch__``, for as long as our result is kept.
    """
    check = torch.ops.aten._has_compatible_shallow_copy_type.default

    @never_compile_callback
    def kernel(target: Tensor, source: Tensor) -> bool:
        return check.decompose(target, prepare(source))

    library = torch.library.Library("aten", "IMPL")
    library.impl(check, kernel, "PythonTLSSnapshot")
    return library


def lend_memory(wrapper: Tensor, tensor: Tensor) -> None:
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        Tensor.set_(wrapper, tensor)  # type: ignore[call-overload]  # not a subclass's own


def before_new_parameter(callback: Callable[[Any], object]) -> None:
    """``Parameter(p)`` raises unless ``p.detach()`` has p's type, or that is exactly Parameter.

    See ``Parameter.__new__`` in torch/nn/parameter.py.
    """
    new = nn.Parameter.__new__

    @only_inline
    @functools.wraps(new)
    def reporting(cls: Any, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        callback(data)
        return new(cls, data, *args, **kwargs)

    nn.Parameter.__new__ = staticmethod(reporting)  # type: ignore[assignment,method-assign]


def is_about_data_pointer(error: RuntimeError) -> bool:
    return "Cannot access data pointer" in str(error)


def swap(one: Tensor, other: Tensor) -> None:
    """As ``torch.utils.swap_tensors``, which refuses a tensor with views or weak references."""
    one.__class__, other.__class__ = other.__class__, one.__class__
    one.__dict__, other.__dict__ = other.__dict__, one.__dict__
    torch._C._swap_tensor_impl(one, other)


def aliased_arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Those that an operator writes, or returns a view of."""
    declared = func._schema.arguments
    given = dict(zip((argument.name for argument in declared), args)) | kwargs
    return [given.get(argument.name) for argument in declared if argument.alias_info is not None]
