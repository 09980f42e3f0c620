"""``p.grad[0, :5]``: some elements of a gradient that is still spread over the ranks.

A real view needs memory, so the gradient would turn plain on the one rank that logs it. That rank
would then round its norms otherwise than its peers, and a loop that edits weights by a norm would
drive the replicas apart. So indexing is only noted, and is repeated on a fetched copy at each read.
A write, or a view of another kind, still makes the gradient plain.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._stand_in import RAW_METHODS, READING_METHODS, StandIn, leaves, replaced
from .stand_in import ShardedGradient, aten, plain, shortcut, stand_in, unfetched, value_of

_INDEXING = aten.select.int, aten.slice.Tensor
_FOLLOWED = {*_INDEXING, aten.detach.default, aten.alias.default}


class GradientSlice(StandIn):
    __slots__ = ("source", "cut")
    source: ShardedGradient
    cut: Callable[[Tensor], Tensor]

    @classmethod
    @_torch.compiler.never_compile_callback
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FOLLOWED:
            source, cut, rest = args[0].source, args[0].cut, args[1:]
            return _slice(source, lambda whole: func(cut(whole), *rest, **kwargs))
        ours = [t for t in leaves([args, list(kwargs.values())]) if type(t) is cls]
        # Collectives and other libraries' operators do not declare what they write.
        own = func.namespace == "aten"
        written = _torch.subclasses.aliased_arguments(func, args, kwargs) if own else ours
        plains = {id(t): t.plain() for t in leaves(written) if type(t) is cls}
        plains |= {id(t): t.value() for t in ours if id(t) not in plains}
        args, kwargs = replaced((args, kwargs), lambda value: plains.get(id(value), value))
        result = func(*args, **kwargs)
        return next((tensor for tensor in ours if plains[id(tensor)] is result), result)

    def plain(self) -> Tensor:
        return self.cut(plain(self.source))

    def value(self) -> Tensor:
        return self.cut(value_of(self.source))


GradientSlice.forward([*RAW_METHODS, "untyped_storage", "__reduce_ex__"], GradientSlice.plain)
GradientSlice.forward([*READING_METHODS, "__deepcopy__"], GradientSlice.value)


@shortcut(*_INDEXING)
def _index(func: Any, tensor: ShardedGradient, *args: Any, **kwargs: Any) -> Any:
    if (gradient := unfetched(tensor)) is None or gradient.unfinished:
        return NotImplemented
    source = stand_in(gradient, tensor, is_alias=True)
    return _slice(source, lambda whole: func(whole, *args, **kwargs))


def _slice(source: ShardedGradient, cut: Callable[[Tensor], Tensor]) -> GradientSlice:
    with torch.inference_mode(False):
        like = cut(torch.empty_strided(source.shape, source.stride(), device="meta"))
        geometry = like.shape, like.stride(), like.storage_offset()
        tensor = _torch.subclasses.make_wrapper_subclass(
            GradientSlice, *geometry, dtype=source.dtype, device=source.device
        )
    _torch.subclasses.forbid_data_pointer(tensor)
    tensor.source, tensor.cut = source, cut
    return tensor
