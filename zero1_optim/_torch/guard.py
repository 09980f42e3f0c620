"""A dispatch key that makes every operator on a tensor call us first, from C++ too."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .compiler import never_compile_callback
from .names import require
from .subclasses import disabled_torch_function, forbid_data_pointer, make_wrapper_subclass

require("""
_C.DispatchKeySet _C._SetExcludeDispatchKeyGuard _C._dispatch_keys _C._parse_dispatch_key
""")

# The highest dispatch key that no feature of torch uses. See c10/core/DispatchKey.h.
_GUARD = "TESTING_ONLY_GenericWrapper"
_swapping = threading.local()


@functools.cache
def _guard_key() -> Any:
    return torch._C._parse_dispatch_key(_GUARD)


class _Blank(Tensor):
    __torch_function__ = disabled_torch_function
    __torch_dispatch__: Any = NotImplemented


def guarded_blank(like: Tensor) -> Tensor:
    """A tensor without memory, any operator on which goes through `guard_operators`."""
    keys = torch._C.DispatchKeySet(_guard_key())
    form = {"dtype": like.dtype, "device": like.device, "_extra_dispatch_keys": keys}
    wrapper = make_wrapper_subclass(_Blank, like.shape, like.stride(), **form)
    forbid_data_pointer(wrapper)
    set_data_unguarded(blank := like.new_empty(0).detach(), wrapper)
    return blank


def set_data_unguarded(tensor: Tensor, data: Tensor) -> None:
    """``.data =`` copies the dispatch keys with the storage. See c10/core/TensorImpl.cpp."""
    _swapping.now = True
    try:  # inside a __torch_dispatch__ the key is switched off
        with torch._C._SetExcludeDispatchKeyGuard(_guard_key(), False):
            tensor.data = data
    finally:
        _swapping.now = False


def is_guarded(tensor: Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(_guard_key())


def guard_operators(before: Callable[[list[Any]], None]) -> Any:
    """``before`` must rid the arguments of the key. It holds for as long as the result is kept."""

    @never_compile_callback
    def fallback(operator: Any, *args: Any, **kwargs: Any) -> Any:
        before([args, list(kwargs.values())])
        return operator(*args, **kwargs)

    @never_compile_callback
    def may_assign(target: Tensor, source: Tensor) -> bool:
        return getattr(_swapping, "now", False) or fallback(check, target, source)

    # This is all that ``.data =`` dispatches.
    check = torch.ops.aten._has_compatible_shallow_copy_type.default
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(fallback, _GUARD)
    aten.impl(check, may_assign, _GUARD)
    return everything, aten


def before_cuda_graph_replay(callback: Callable[[], None]) -> None:
    """A replay launches kernels with the pointers that were captured, and dispatches nothing."""
    replay = torch.cuda.CUDAGraph.replay

    @functools.wraps(replay)
    def reporting(graph: Any) -> None:
        callback()
        replay(graph)

    torch.cuda.CUDAGraph.replay = reporting  # type: ignore[method-assign,assignment]
