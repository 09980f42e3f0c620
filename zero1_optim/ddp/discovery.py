"""The wrappers of this process, and what they mean for some parameters.

An optimizer asks about its parameters, by id(), and gets the answer of the wrappers that hold any
of them. Each question costs a set comparison for each wrapper.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Sequence

from torch import Tensor, nn

from .. import _torch
from .wrapper import Wrapper

_wrappers = weakref.WeakKeyDictionary[nn.Module, Wrapper]()
_made = 0


def add(ddp: nn.Module, wrapper: Wrapper) -> None:
    global _made
    _wrappers[ddp] = wrapper
    _made += 1


def wrapper_of(ddp: nn.Module) -> Wrapper | None:
    return _wrappers.get(ddp)


def wrappers_made() -> int:
    return _made


def wrappers(params: Iterable[int]) -> list[Wrapper]:
    known = list(_wrappers.values())
    return [wrapper for wrapper in known if wrapper.holds_any(params) and wrapper.ddp() is not None]


def is_wrapped(params: Iterable[int]) -> bool:
    return bool(wrappers(params))


# Which parameters are replicas.


def may_leave_out(params: set[int]) -> bool:
    found = wrappers(params)
    return bool(found and params.difference(*(wrapper.inside for wrapper in found)))


def replicas(params: Collection[int], ranks: Sequence[int]) -> set[int] | None:
    """Those of an optimizer's parameters that are equal on its ranks. None if no wrapper says.

    Beside wrapped ones, any other is each rank's own, as it is with the plain optimizer. If DDP
    ignores them all, and the optimizer has other ranks, the user has named the replicas.
    """
    known = list(_wrappers.items())
    if any(not any(key in w.inside or key in w.ignored for _, w in known) for key in params):
        for _, wrapper in known:
            wrapper.refresh()
    found = wrappers(params)
    if inside := set[int]().union(*(w.inside.intersection(params) for w in found)):
        return inside
    ignored = [wrapper.ignored for wrapper in found if set(wrapper.ranks) == set(ranks)]
    return set(params).difference(*ignored) if ignored else None


def not_synced(params: list[Tensor]) -> list[Tensor]:
    """Those that no wrapper has copied from the first rank, as a layer that was added to one."""
    found = wrappers(set(map(id, params)))
    covered = set[int]().union(*(wrapper.covered for wrapper in found))
    inside = set[int]().union(*(wrapper.inside for wrapper in found))
    return [p for p in params if id(p) not in (covered if p.requires_grad else inside)]


def trains_locally(params: Iterable[int]) -> bool:
    """As under post-local SGD, whose hook stops averaging."""
    return any(_torch.ddp.trains_locally(wrapper.ddp()) for wrapper in wrappers(params))


# Who averages them.


def is_covered(params: Collection[int]) -> bool:
    """Whether some wrapper would average any of them."""
    return any(not wrapper.covered.isdisjoint(params) for wrapper in wrappers(params))


def obstacle(params: Collection[int]) -> str | None:
    """Why a wrapper must go on averaging them."""
    averaging = (w for w in wrappers(params) if not w.covered.isdisjoint(params))
    return next(filter(None, map(Wrapper.obstacle, averaging)), None)


def listen(params: Iterable[int]) -> None:
    """An optimizer has hooked them."""
    for wrapper in wrappers(params):
        wrapper.listen()


def hand_back(params: Iterable[int]) -> None:
    """An optimizer has let go of them."""
    for wrapper in wrappers(params):
        wrapper.hand_back()


def note_step(params: Iterable[int]) -> None:
    for wrapper in wrappers(params):
        wrapper.note_step(params)


def when_freed(params: Iterable[int], action: Callable[[], None]) -> None:
    for wrapper in wrappers(params):
        weakref.finalize(wrapper.ddp(), action).atexit = False
