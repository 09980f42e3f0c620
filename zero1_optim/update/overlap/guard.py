"""Hides a parameter's memory until its first use, which waits for it.

Its class is swapped for one that sees Python's calls. Its data is swapped for a tensor without
memory that has an extra dispatch key, which sees TorchScript and C++ too. A raw pointer that is
taken in C++ raises. Hiding a parameter and putting it back take some 20 µs of the host's time.
"""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ... import _torch
from ..._sections import section
from ..._stand_in import leaves

REMEDY = (
    "A parameter was used through a raw pointer while it was still arriving from the last step(). "
    "Set ZERO1_OPTIM_DISABLE=overlap, or call model.state_dict() first, which waits for all"
)

_ATTRIBUTES = "grad shape dtype device ndim layout requires_grad is_leaf is_cuda is_cpu is_sparse"
_METHODS = "size dim numel is_floating_point is_complex element_size get_device __hash__ __len__"
_READS_NO_DATA = {
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    Tensor.grad.__set__,  # type: ignore[union-attr]
}
_LOCK = threading.RLock()  # a thread may save the model beside training

# By id(), each hidden parameter with its data, and what waits for that.
arriving: dict[int, tuple[Tensor, Tensor, Callable[[], None]]] = {}


class _Arriving(nn.Parameter):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """For ``copy.deepcopy``, which asks for the type before it reads the data."""
        return nn.Parameter(*args, **kwargs)

    @classmethod
    @_torch.compiler.never_compile_callback
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _READS_NO_DATA and reveal(leaves([args, list(kwargs.values())])):
            return func(*args, **kwargs)
        with _torch.subclasses.without_torch_function():
            return func(*args, **kwargs)

    def as_subclass(self, cls: Any) -> Any:
        reveal([self])
        return self.as_subclass(cls)


def hide(param: Tensor, blank: Tensor, wait: Callable[[], None]) -> None:
    """``blank`` is from `blank_like`."""
    with _LOCK:
        arriving[id(param)] = param, param.data, wait
        _torch.guard.set_data_unguarded(param, blank)
        param.__class__ = _Arriving


def reveal(values: Iterable[Any]) -> bool:
    """Waits for those that are hidden parameters. Returns whether there were any."""
    hidden = [value for value in values if type(value) is _Arriving]
    for param in hidden:
        with _LOCK, section("a wait for parameters"):
            if id(param) in arriving:
                _, data, wait = arriving[id(param)]
                with _torch.autograd.phase("await_parameter"):
                    wait()
                with _torch.subclasses.without_torch_function():
                    _torch.guard.set_data_unguarded(param, data)
                param.__class__ = nn.Parameter  # type: ignore[assignment]
                del arriving[id(param)]
    return bool(hidden)


def reveal_all() -> None:
    reveal([param for param, *_ in list(arriving.values())])


@functools.cache
def _install() -> object:
    """The cache keeps the kernels registered."""
    _torch.subclasses.before_new_parameter(lambda data: reveal([data]))
    _torch.guard.before_cuda_graph_replay(reveal_all)
    return _torch.guard.guard_operators(_before_operator)


def blank_like(param: Tensor) -> Tensor:
    _install()
    with torch.inference_mode(False):
        return _torch.guard.guarded_blank(param)


@_torch.compiler.never_compile_callback
def _before_operator(arguments: list[Any]) -> None:
    tensors = [value for value in leaves(arguments) if isinstance(value, Tensor)]
    reveal(tensors)
    if any(map(_torch.guard.is_guarded, tensors)):  # C++ has copied one without an operator
        raise RuntimeError(REMEDY)
