"""The attributes of the optimizer object, for a ``step`` that is written from scratch.

That step runs on another object of the class, which was built over the shard. For each call it
borrows the attributes, and gives back what it has set. It keeps its own only where its constructor
has made something from the shard's parameters, such as a list of them.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

# What ours adds, and what GradScaler sets for one step.
_OURS = {"_engine", "_join_config", "_shard_again", "grad_scale", "found_inf"}
_KEPT = "_attributes_of_the_shard"


@functools.cache
def standard_attributes() -> frozenset[str]:
    """Those that every optimizer has."""
    return frozenset(vars(Optimizer([{"params": []}], {})))


def own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Without methods that were replaced on the object, as a scheduler does with ``step``."""
    others = standard_attributes() | _OURS
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in others and not hasattr(Optimizer, name)
    }


class Attributes:
    def __init__(self, optimizer: Optimizer, constructed: bool) -> None:
        self._optimizer = weakref.ref(optimizer)
        made = own_attributes(optimizer) if constructed else {}
        self._made = {name: id(v) for name, v in made.items() if not _is_scalar(v)}
        self._initial = {name: copy.deepcopy(v) for name, v in made.items() if _is_data(v)}

    @contextlib.contextmanager
    def lent_to(self, inner: Optimizer) -> Iterator[None]:
        """Between calls ``inner`` holds none of them, as one may refer back to the optimizer."""
        outer, theirs = self._optimizer(), vars(inner)
        if outer is None:
            yield
            return
        if _KEPT not in theirs:
            theirs[_KEPT] = {name for name in self._made if self._differs(name, theirs)}
        lent = {
            name: value
            for name, value in own_attributes(outer).items()
            if not (name in theirs[_KEPT] and id(value) == self._made[name])
        }
        theirs.update(lent, defaults=outer.defaults)
        try:
            yield
        finally:
            for name, value in own_attributes(inner).items():
                if name in lent or (_is_data(value) and name not in (_KEPT, *theirs[_KEPT])):
                    vars(outer)[name] = theirs.pop(name)

    def _differs(self, name: str, theirs: dict[str, Any]) -> bool:
        same = name in self._initial and _is_data(theirs.get(name))
        return name in theirs and not (same and theirs[name] == self._initial[name])


def _is_scalar(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str)


def _is_data(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_data, value.items()))
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_data, value))
    return _is_scalar(value)
