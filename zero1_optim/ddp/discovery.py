"""Finds the wrappers of an optimizer's parameters, and which of those are replicas.

Wrappers that exist when the first optimizer is built are found among the process's modules. From
then on, DDP reports each that is built and each forward pass.
"""

from collections.abc import Callable, Collection, Iterable, Sequence

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .. import _torch
from .._registry import registry
from ..layout import modules
from .wrapper import Intent, Wrapper


def watch(
    before_new: Callable[[nn.Module], None], before_forward: Callable[[Wrapper], None]
) -> None:
    """The first call takes effect, for the life of the process."""
    if "ddp" in registry.watching:
        return
    registry.watching.add("ddp")

    @_torch.never_compile
    def notice(ddp: nn.Module) -> None:
        if ddp not in registry.wrappers and hasattr(ddp, "reducer"):
            before_new(ddp)
            registry.wrappers[ddp] = Wrapper(ddp)
            registry.wrappers_made += 1
            for overwritten in list(registry.overwritten):
                overwritten.note_wrapper()

    @_torch.never_compile
    def forward(ddp: nn.Module) -> None:
        notice(ddp)  # gc.freeze() hides one from the search
        if (wrapper := registry.wrappers.get(ddp)) is not None:
            before_forward(wrapper)

    _torch.on_ddp_reducer_made(notice)
    _torch.on_ddp_forward(forward)
    for module in modules.live_modules():
        if isinstance(module, DistributedDataParallel) and "_modules" in vars(module):
            notice(module)


def wrappers(params: Iterable[int]) -> list[Wrapper]:
    """The wrappers that hold any of these parameters, by id()."""
    known = list(registry.wrappers.values())
    return [wrapper for wrapper in known if wrapper.holds_any(params) and wrapper.ddp() is not None]


def intents(params: Iterable[int]) -> list[tuple[Wrapper, Intent]]:
    return [(wrapper, wrapper.intent(params)) for wrapper in wrappers(params)]


def may_leave_out(params: set[int]) -> bool:
    found = wrappers(params)
    return bool(found and params.difference(*(wrapper.inside for wrapper in found)))


def replicas(params: Collection[int], ranks: Sequence[int]) -> set[int] | None:
    """Those of an optimizer's parameters that are equal on its ranks. None if no wrapper says.

    Beside wrapped ones, any other is each rank's own, as it is with the plain optimizer. If DDP
    ignores them all, and the optimizer has other ranks, the user has named the replicas.
    """
    known = list(registry.wrappers.items())
    if any(not any(key in w.inside or key in w.ignored for _, w in known) for key in params):
        for _, wrapper in known:
            wrapper.refresh()
    found = wrappers(params)
    if inside := set[int]().union(*(w.inside.intersection(params) for w in found)):
        return inside
    ignored = [wrapper.ignored for wrapper in found if set(wrapper.ranks) == set(ranks)]
    return set(params).difference(*ignored) if ignored else None
