"""Which optimizer hears a parameter's hooks, where several hold it.

That changes only at points which all ranks share, never when a garbage collector runs.
"""

import gc
import weakref
from typing import TYPE_CHECKING

from torch import Tensor, nn

from .. import _torch
from .._registry import registry
from ..ddp import discovery
from .forward import before_forward
from .stand_in import make_plain

if TYPE_CHECKING:
    from .averager import Averager


def watch_ddp() -> None:
    discovery.watch(_before_new_wrapper, before_forward)


def claim(averager: "Averager") -> None:
    """Takes over the hooks of all its optimizer's parameters."""
    params, hooks = averager.params, averager.hooks
    if averager in registry.averagers and hooks.params.keys() == params.numbers.keys():
        return
    with registry.backward_lock:
        if averager not in registry.averagers:
            registry.averagers.append(averager)
        for key in hooks.params.keys() - params.numbers.keys():
            hooks.remove(key)
        claim_more(averager, params.tensors)
    sweep()


def claim_more(averager: "Averager", params: list[Tensor]) -> None:
    with registry.backward_lock:
        new = [p for p in params if id(p) not in averager.hooks.params]
        make_plain(new)
        for param in new:
            holders = [
                other for other in list(registry.averagers) if id(param) in other.hooks.params
            ]
            if holders:
                _hand_over(param, holders[0], averager)
            else:
                averager.hooks.add(param)
        for wrapper in discovery.wrappers(set(map(id, new))):
            wrapper.listen()


def make_way(averager: "Averager") -> None:
    """Before a new optimizer claims: one that it replaces must be gone on all ranks or on none."""
    registry.collection_is_due |= bool(registry.averagers)
    numbers = averager.params.numbers.keys()
    # One that loses all of its hooks to the new one does no harm meanwhile.
    held = [other.hooks.params.keys() for other in registry.averagers]
    if any(not (keys <= numbers or keys.isdisjoint(numbers)) for keys in held):
        collect_garbage_optimizers()


def collect_garbage_optimizers() -> None:
    """Without a wrapper, one in a reference cycle would average until each rank collected it.

    A collection is slow, so one serves all the optimizers built since the last.
    """
    due, registry.collection_is_due = registry.collection_is_due, False
    connected = (a for a in registry.averagers if a.reducer is not None)
    if due and any(a.hooks.params and not discovery.wrappers(a.hooks.params) for a in connected):
        gc.collect()


def _before_new_wrapper(ddp: nn.Module) -> None:
    keys = set(map(id, ddp.parameters()))
    if any(not keys.isdisjoint(averager.hooks.params) for averager in registry.averagers):
        registry.collection_is_due = True
        collect_garbage_optimizers()


def detach(averager: "Averager") -> None:
    if averager not in registry.averagers:  # a finalizer must not wait for the lock
        return
    with registry.backward_lock:
        registry.averagers.remove(averager)
        wrappers = discovery.wrappers(averager.hooks.params)
        for key, param in list(averager.hooks.params.items()):
            heirs = [other for other in registry.averagers if key in other.params.numbers]
            if heirs:
                _hand_over(param, averager, heirs[-1])
            else:
                averager.hooks.remove(key)
        for wrapper in wrappers:
            wrapper.hand_back()


@_torch.never_compile_callback
def drop(averager: "Averager") -> None:
    """Its optimizer is garbage. Safe to call from a finalizer."""
    averager.dropped = True
    averager.owner.let_go()
    if averager in registry.averagers:
        for wrapper in discovery.wrappers(averager.hooks.params):
            weakref.finalize(wrapper.ddp(), sweep).atexit = False
        sweep()
    else:
        averager.owner.retire(keep_gradients=True)


@_torch.never_compile_callback
def sweep() -> None:
    """Ends the averaging of optimizers that are dropped or unsharded, once nothing needs it."""
    averagers, lock = registry.averagers, registry.backward_lock
    # A finalizer may run on a worker that the lock's holder is waiting for.
    if any(a.dropped or a.resigned for a in averagers) and lock.acquire(blocking=False):
        try:
            for averager in list(averagers):
                if averager.dropped and averager in averagers and not _needed(averager):
                    averager.owner.retire(keep_gradients=True)
                elif averager.resigned and averager.backward is None and not averager.stepped_early:
                    detach(averager)
        finally:
            lock.release()


def _needed(averager: "Averager") -> bool:
    """Whether a dropped optimizer must go on averaging.

    Ranks collect it at different times. So it stands in for a wrapper until the end of a backward
    pass has shown that all have, and for another optimizer until that one steps.
    """
    keys, waiting = averager.hooks.params, averager.reducer and not averager.dropped_everywhere
    if averager.backward is not None or (waiting and discovery.wrappers(keys)):
        return True
    return any(
        not other.dropped and not other.params.numbers.keys().isdisjoint(keys)
        for other in registry.averagers
    )


def _hand_over(param: Tensor, holder: "Averager", heir: "Averager") -> None:
    holder.hooks.remove(id(param))
    heir.hooks.add(param)
    heir.origins.pop(id(param), None)
    if id(param) in holder.origins:
        heir.origins[id(param)] = holder.origins[id(param)]
