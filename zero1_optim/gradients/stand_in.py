"""``p.grad`` after a reduce-scatter: a tensor that stands for an average which no rank holds.

No operation on it is a collective, since one rank alone may read a gradient. L2 norms, scaling and
zeroing need no data. Any other read fetches a copy. A write, or a view that cannot be followed,
makes the gradient a plain tensor on this rank.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._stand_in import RAW_METHODS, READING_METHODS, StandIn, leaves, replaced
from ..layout.dtensors import locals_of
from .store import Gradient, GradientStore

aten = torch.ops.aten

_CLAMPS = {aten.clamp_, aten.clamp_min_, aten.clamp_max_, *_torch.kernels.FOREACH_CLAMPS_}
_SHORTCUTS: dict[Any, Callable[..., Any]] = {}


class ShardedGradient(StandIn):
    __slots__ = ("gradient", "is_alias")
    gradient: Gradient
    is_alias: bool  # whether it was made from another, as by detach()

    @classmethod
    @_torch.compiler.never_compile_callback
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if len(types) > 1 and any(map(_torch.dtensors.is_dtensor_class, types)):
            return NotImplemented  # which comes back here with its local tensors
        kwargs = kwargs or {}
        shortcut = _SHORTCUTS.get(func)
        result = NotImplemented
        if shortcut is not None:
            with torch.inference_mode(False), torch.no_grad():  # an alias needs a version counter
                result = shortcut(func, *args, **kwargs)
        return run_on_plain(func, args, kwargs) if result is NotImplemented else result

    def plain(self) -> Tensor:
        return plain(self)

    def is_lost(self) -> bool:
        return self.gradient.unfinished and self.gradient.full is None

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    @_torch.compiler.never_compile
    def data(self, tensor: Tensor) -> None:
        """Module.to() comes through here too, so the dtype and the device may change."""
        gradient = self.gradient
        if isinstance(tensor, ShardedGradient) and tensor.gradient is gradient:
            return
        gradient.store.spares.pop(gradient.param, None)
        self.gradient = Gradient(gradient.store, gradient.param)  # aliases keep the old one
        self.is_alias = False
        self.gradient.fill(plain(tensor).detach())
        param = gradient.store.holder(gradient.param)
        same = (tensor.dtype, tensor.device, tensor.shape) == (self.dtype, self.device, self.shape)
        if param is not None and param.grad is self and not same:
            param.grad = self.gradient.full

    @_torch.compiler.never_compile
    def untyped_storage(self) -> torch.UntypedStorage:
        """The compiler asks this of every parameter's gradient, and needs none of the data."""
        return Tensor.untyped_storage(
            self if _torch.compiler.compiler_is_at_work() else plain(self)
        )


ShardedGradient.forward([*RAW_METHODS, "__deepcopy__", "__reduce_ex__"], ShardedGradient.plain)
ShardedGradient.forward(READING_METHODS, lambda tensor: value_of(tensor))


def stand_in(
    gradient: Gradient,
    like: Tensor,
    shape: Sequence[int] | None = None,
    is_alias: bool = False,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
) -> Any:
    strides = None
    if shape is None and not like.is_contiguous():
        strides = torch.empty_like(like, device="meta").stride()
    tensor = _torch.subclasses.make_wrapper_subclass(
        ShardedGradient,
        like.shape if shape is None else shape,
        strides=strides,
        dtype=dtype or like.dtype,
        device=device or like.device,
    )
    _torch.subclasses.forbid_data_pointer(tensor)  # else C++ would get a null pointer
    tensor.gradient, tensor.is_alias = gradient, is_alias
    return tensor


def recycle(store: GradientStore) -> None:
    """Blanks the last round's stand-ins that only ``store.spares`` holds, and forgets the others.

    Making them anew would cost a model of small tensors a tenth of its backward pass.
    """
    spares, tensors = store.spares, store.layout.params.locals
    spares[-1] = stand_in(Gradient(store, -1), torch.empty(0))
    spares[-1].gradient.unfinished = True  # never fetched, though a traceback may keep it
    *references, unheld = _references(list(spares.values()))  # it depends on the interpreter
    del spares[-1]
    for param, found in zip(list(spares), references):
        if found == unheld and tensors[param].is_contiguous():
            spares[param].gradient.unfinished = True
        else:
            del spares[param]


def _references(tensors: list[Any]) -> list[tuple[int, int, int]]:
    gradients = [tensor.gradient for tensor in tensors]
    in_python = [list(map(sys.getrefcount, objects)) for objects in (tensors, gradients)]
    return list(zip(*in_python, map(_torch.memory.use_count, tensors)))


def unfetched(tensor: Any) -> Gradient | None:
    """What ``tensor`` stands for, if that is still spread over the ranks."""
    if type(tensor) is ShardedGradient and tensor.gradient.full is None:
        return tensor.gradient
    return None


def all_unfetched(tensors: Iterable[Any]) -> list[Gradient | None]:
    """`unfetched` for each, without a call for each."""
    return [
        t.gradient if type(t) is ShardedGradient and t.gradient.full is None else None
        for t in tensors
    ]


def fetch(tensors: Iterable[Any]) -> None:
    by_store: dict[GradientStore, list[Gradient]] = defaultdict(list)
    for gradient in filter(None, all_unfetched(tensors)):
        by_store[gradient.store].append(gradient)
    for store, gradients in by_store.items():
        store.fetch(gradients)


def plain(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, ShardedGradient):  # the loop may assign any tensor as a gradient
        return tensor.plain() if isinstance(tensor, StandIn) else tensor
    fetch([tensor])
    full = tensor.gradient.alias if tensor.is_alias else tensor.gradient.full
    assert full is not None
    return full if full.shape == tensor.shape else full.view(tensor.shape)


def value_of(tensor: ShardedGradient) -> Tensor:
    """For reading only. Unlike `plain`, it leaves the gradient sharded."""
    return _for_reading([tensor])[id(tensor)]


def make_plain(params: list[Tensor]) -> None:
    sharded = [p for p in locals_of(params) if type(p.grad) is ShardedGradient]
    fetch(p.grad for p in sharded)
    for param in sharded:
        assert param.grad is not None
        param.grad = plain(param.grad)


def make_gradients_plain(store: GradientStore) -> None:
    """Fetches everything that still depends on a store which is about to go."""
    store.spares.clear()
    store.fetch(gradient for gradient in store.alive() if not gradient.unfinished)
    for param, grad in _attached(store):
        if not grad.gradient.unfinished:
            param.grad = plain(grad)


def abandon_gradients(store: GradientStore, keep_sharded: bool = False) -> None:
    """Leaves in ``p.grad`` what has been fetched, and else None."""
    store.spares.clear()
    for param, grad in _attached(store):
        if not keep_sharded or grad.gradient.unfinished or grad.gradient.full is not None:
            param.grad = grad.gradient.full


def _attached(store: GradientStore) -> Iterator[tuple[Tensor, ShardedGradient]]:
    for param in store.layout.params.locals:
        if type(grad := param.grad) is ShardedGradient and grad.gradient.store is store:
            yield param, grad


def run_on_plain(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.Tag.inplace_view in func.tags and isinstance(args[0], ShardedGradient):
        raise RuntimeError(
            f"{func} cannot reshape a sharded gradient in place; clone() it first, or pass "
            'grad_sync="external" under DistributedDataParallel, or else "all_reduce"'
        )
    sharded = [t for t in leaves([args, list(kwargs.values())]) if type(t) is ShardedGradient]
    if func.namespace == "c10d" or (func is aten.copy_.default and args[0] is sharded[0]):
        sharded[0].gradient.store.check_not_averaging(func.namespace == "c10d")
    elif func.overloadpacket in _CLAMPS:
        sharded[0].gradient.store.note_clipping()
    # Collectives and other libraries' operators do not declare what they write.
    own = func.namespace == "aten"
    fetch(leaves(_torch.subclasses.aliased_arguments(func, args, kwargs)) if own else sharded)
    plains = _for_reading(sharded)
    args, kwargs = replaced((args, kwargs), lambda value: plains.get(id(value), value))
    result = func(*args, **kwargs)
    # An in-place operation returns its argument.
    return next((tensor for tensor in sharded if plains[id(tensor)] is result), result)


def _for_reading(tensors: list[Any]) -> dict[int, Tensor]:
    """The value of each, by its id()."""
    by_store: dict[GradientStore, list[Any]] = defaultdict(list)
    plains = {}
    for tensor in tensors:
        if unfetched(tensor):
            by_store[tensor.gradient.store].append(tensor)
        else:
            plains[id(tensor)] = plain(tensor)
    for store, found in by_store.items():
        for tensor, value in zip(found, store.values([tensor.gradient for tensor in found])):
            plains[id(tensor)] = value if value.shape == tensor.shape else value.view(tensor.shape)
    return plains


def shortcut(*funcs: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a function that runs some operators without data, or returns NotImplemented."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _SHORTCUTS.update(dict.fromkeys(funcs, function))
        return function

    return register
