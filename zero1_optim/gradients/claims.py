"""Which optimizer hears a parameter's hooks, where several hold it.

That changes only at points which all ranks share, never when a garbage collector runs.
"""

from typing import TYPE_CHECKING

import torch.distributed as dist
from torch import Tensor

from .. import _torch
from .._registry import registry
from . import ddp
from .stand_in import make_plain

if TYPE_CHECKING:
    from .averager import Averager


def claim(averager: "Averager") -> None:
    """Takes over the hooks of all its optimizer's parameters."""
    params, hooks = averager.params, averager.hooks
    if averager in registry.averagers and hooks.params.keys() == params.numbers.keys():
        return
    with registry.backward_lock:
        if averager not in registry.averagers:
            registry.averagers.append(averager)
            if len(registry.averagers) == 1 and dist.is_initialized():
                ddp.watch()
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


def make_way(averager: "Averager") -> None:
    """Before a new optimizer claims: one that it replaces must be gone on all ranks or on none."""
    registry.collection_is_due |= bool(registry.averagers)
    numbers = averager.params.numbers.keys()
    # One that loses all of its hooks to the new one does no harm meanwhile.
    held = [other.hooks.params.keys() for other in registry.averagers]
    if any(not (keys <= numbers or keys.isdisjoint(numbers)) for keys in held):
        ddp.collect_garbage_optimizers()


def detach(averager: "Averager") -> None:
    if averager not in registry.averagers:  # a finalizer must not wait for the lock
        return
    with registry.backward_lock:
        registry.averagers.remove(averager)
        for key, param in list(averager.hooks.params.items()):
            heirs = [other for other in registry.averagers if key in other.params.numbers]
            if heirs:
                _hand_over(param, averager, heirs[-1])
            else:
                averager.hooks.remove(key)
        if not registry.averagers:
            ddp.unwatch()


@_torch.never_compile_callback
def drop(averager: "Averager") -> None:
    """Its optimizer is garbage. Safe to call from a finalizer."""
    averager.dropped = True
    if averager in registry.averagers:
        sweep()
    else:
        averager.owner.retire()


def sweep() -> None:
    """Retires the dropped optimizers that nothing needs any more."""
    averagers, lock = registry.averagers, registry.backward_lock
    # A finalizer may run on a worker that the lock's holder is waiting for.
    if any(averager.dropped for averager in averagers) and lock.acquire(blocking=False):
        try:
            for averager in list(averagers):
                if averager.dropped and averager in averagers and not _needed(averager):
                    averager.owner.retire()
        finally:
            lock.release()


def _needed(averager: "Averager") -> bool:
    """Whether a dropped optimizer must go on averaging, for another that has yet to step."""
    return averager.backward is not None or any(
        not other.dropped and not other.params.numbers.keys().isdisjoint(averager.hooks.params)
        for other in registry.averagers
    )


def _hand_over(param: Tensor, holder: "Averager", heir: "Averager") -> None:
    holder.hooks.remove(id(param))
    heir.hooks.add(param)
    heir.origins.pop(id(param), None)
    if id(param) in holder.origins:
        heir.origins[id(param)] = holder.origins[id(param)]
