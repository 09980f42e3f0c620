"""Running an optimizer's constructor over many groups, or over a model too large for its state."""

import contextlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...layout.parameters import Groups, listed

_REPEATED = "some parameters appear in more than one parameter group"


def append_group(optimizer: Any, group: dict[str, Any]) -> None:
    """torch's method without its search of all earlier groups, which makes many calls quadratic."""
    groups = optimizer.param_groups
    checker: Any = SimpleNamespace(defaults=optimizer.defaults, param_groups=groups[:1])
    Optimizer.add_param_group(checker, group)
    groups.append(group)


def check_disjoint(groups: Groups) -> None:
    if len(set(map(id, listed(groups)))) < sum(len(set(map(id, g["params"]))) for g in groups):
        raise ValueError(_REPEATED)


def check_last_is_new(groups: Groups) -> None:
    earlier = itertools.chain.from_iterable(map(operator.itemgetter("params"), groups[:-1]))
    if not set(map(id, groups[-1]["params"])).isdisjoint(map(id, earlier)):
        raise ValueError(_REPEATED)


@contextlib.contextmanager
def adding_quickly(optimizer: Optimizer, cls: type[Optimizer]) -> Iterator[None]:
    """Surrounds the constructor of ``cls``. The caller sees to `check_disjoint`."""
    if cls.add_param_group is Optimizer.add_param_group:
        vars(optimizer)["add_param_group"] = lambda group: append_group(optimizer, group)
    try:
        yield
    finally:
        vars(optimizer).pop("add_param_group", None)


def as_groups(params: Any) -> Groups:
    """What an optimizer takes, checked by torch, as the dicts that it would have."""
    checker = object.__new__(Optimizer)
    with adding_quickly(checker, Optimizer):
        checker.__init__(params, {})  # type: ignore[misc]
    check_disjoint(checker.param_groups)
    return checker.param_groups


class Forgetful(defaultdict[Any, Any]):
    """The ``state`` of a constructor whose entries will be made again, for the shard alone.

    It frees each entry's memory when the next is begun.
    """

    def __init__(self) -> None:
        super().__init__(dict)
        self._latest: Any = None

    def __setitem__(self, key: Any, entry: Any) -> None:
        for name, value in self._latest.items() if isinstance(self._latest, dict) else ():
            if type(value) is Tensor and value.dim() and not value.is_sparse:
                self._latest[name] = value.new_zeros(()).expand(value.shape)
        self._latest = entry
        super().__setitem__(key, entry)
