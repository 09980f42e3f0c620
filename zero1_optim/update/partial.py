"""The classes of state tensors between steps, once the user has asked for ``optimizer.state``.

A `Watched` tensor reports each use, which tells when the last edit can have been made. A `Partial`
one holds only this rank's part of a parameter. Elementwise work and moves between devices are right
as they are. An index or a reduction means something else than for the plain optimizer, and warns.
"""

import copy
import sys
import traceback
import warnings
from typing import Any

from torch import Tensor, strided

from .. import _torch
from .._registry import registry

_BY_POSITION = {  # without leading and trailing underscores
    *"getitem setitem iter index_put index_fill index_copy index_add index_select".split(),
    *"scatter scatter_add gather put take roll flip sort argsort cumsum topk tolist numpy".split(),
    *"array equal allclose foreach_norm foreach_max".split(),
}


class Watched(Tensor):
    @classmethod
    @_torch.never_compile
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        with _torch.without_torch_function():
            if name == "deepcopy":  # the memo goes by id(), and `copy` keeps the alias alive
                return copy.deepcopy(args[0].as_subclass(Tensor), args[1])
            if name in ("reduce_ex", "repr", "format"):  # what is saved is a plain tensor
                return func(args[0].as_subclass(Tensor), *args[1:], **(kwargs or {}))
            given = [t for arg in args for t in (arg if isinstance(arg, list | tuple) else [arg])]
            targets: list[Tensor] = [*filter(_is_tracked, (*given, (kwargs or {}).get("out", 0)))]
            versions = list(map(_torch.version, targets))
            # Unlike .data, this shares the version counter, so that a write is seen.
            result = args[0].detach() if func == _DATA else func(*args, **(kwargs or {}))
            written = [t for t, old in zip(targets, versions) if _torch.version(t) != old]
            for exposure in list(registry.exposures):
                exposure.note_writes(written)
            held = next((arg for arg in given if type(arg) is cls), None)
            first = result[0] if isinstance(result, list | tuple) and result else result
            made = held is not None and type(first) is Tensor and not name.startswith("new")
            batched = name.startswith("foreach")  # whose results pair up with the first list
            source = given[0] if batched else held
            shrunk = made and source is not None and first.numel() < source.numel()
            everything = name in ("getitem", "setitem") and _is_everything(args[1], held)
            if (shrunk or name in _BY_POSITION) and not everything:
                if cls is Partial:
                    _warn(name)
            elif made and (batched or first is result):
                old = set(map(id, given))
                for new in (t for t in (result if batched else [result]) if id(t) not in old):
                    if cls is Partial or _torch.share_memory(new, held):
                        new.__class__ = cls
        return result


class Partial(Watched):
    pass


_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


def _is_tracked(value: Any) -> bool:
    """Whether it is marked, and has a storage and a version counter."""
    return isinstance(value, Watched) and value.layout is strided and not value.is_inference()


def _is_everything(index: Any, part: Tensor | None) -> bool:
    """A mask that was made from the part itself, as in ``v[v.isnan()] = 0``, is elementwise."""
    whole = index is Ellipsis or (isinstance(index, slice) and index == slice(None))
    return whole or type(index) is Partial


def _warn(name: str) -> None:
    if not registry.warned_of_partial_state:
        registry.warned_of_partial_state = True
        stack = traceback.walk_stack(sys._getframe())
        modules = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in stack)
        users = (n for n, top in enumerate(modules, 1) if top not in ("torch", "zero1_optim"))
        warnings.warn(
            f"{name} was applied to a tensor from optimizer.state that holds only this rank's part "
            "of the parameter, flattened, so the result is not the plain optimizer's. Index and "
            "reduce state inside `with optimizer.full_state():`, on all ranks",
            stacklevel=next(users, 1),
        )


def unmarked(entry: Any) -> Any:
    """A copy of an entry, over the same memory, with plain tensors."""
    with _torch.without_torch_function():
        return {k: v.as_subclass(Tensor) if isinstance(v, Watched) else v for k, v in entry.items()}
