"""Which optimizer hears a parameter's hooks, where several hold it.

That changes only at points which all ranks share, never when a garbage collector runs.
"""

import gc

from torch import Tensor

from .. import _torch, ddp
from .averager import Averager, hooked, lock
from .stand_in import make_plain

_collection_is_due = False  # a new optimizer may have replaced an old one


def claim(averager: Averager) -> None:
    """Takes over the hooks of all its optimizer's parameters."""
    params, hooks = averager.params, averager.hooks
    if averager in hooked and hooks.params.keys() == params.numbers.keys():
        return
    with lock:
        if averager not in hooked:
            hooked.append(averager)
        for key in hooks.params.keys() - params.numbers.keys():
            hooks.remove(key)
        claim_more(averager, params.tensors)
    sweep()


def claim_more(averager: Averager, params: list[Tensor]) -> None:
    with lock:
        new = [p for p in params if id(p) not in averager.hooks.params]
        make_plain(new)
        for param in new:
            holders = [other for other in list(hooked) if id(param) in other.hooks.params]
            if holders:
                _hand_over(param, holders[0], averager)
            else:
                averager.hooks.add(param)
        ddp.listen(set(map(id, new)))


def make_way(averager: Averager) -> None:
    """Before a new optimizer claims: one that it replaces must be gone on all ranks or on none."""
    global _collection_is_due
    _collection_is_due |= bool(hooked)
    numbers = averager.params.numbers.keys()
    # One that loses all of its hooks to the new one does no harm meanwhile.
    held = [other.hooks.params.keys() for other in hooked]
    if any(not (keys <= numbers or keys.isdisjoint(numbers)) for keys in held):
        collect_garbage_optimizers()


def collect_garbage_optimizers() -> None:
    """Without a wrapper, one in a reference cycle would average until each rank collected it.

    A collection is slow, so one serves all the optimizers built since the last.
    """
    global _collection_is_due
    due, _collection_is_due = _collection_is_due, False
    connected = (a for a in hooked if a.reducer is not None)
    if due and any(a.hooks.params and not ddp.is_wrapped(a.hooks.params) for a in connected):
        gc.collect()


def make_way_for_wrapper(params: set[int]) -> None:
    global _collection_is_due
    if any(not params.isdisjoint(averager.hooks.params) for averager in hooked):
        _collection_is_due = True
        collect_garbage_optimizers()


def detach(averager: Averager) -> None:
    if averager not in hooked:  # a finalizer must not wait for the lock
        return
    with lock:
        hooked.remove(averager)
        params = dict(averager.hooks.params)
        for key, param in params.items():
            heirs = [other for other in hooked if key in other.params.numbers]
            if heirs:
                _hand_over(param, averager, heirs[-1])
            else:
                averager.hooks.remove(key)
        ddp.hand_back(params)


@_torch.compiler.never_compile_callback
def drop(averager: Averager) -> None:
    """Its optimizer is garbage. Safe to call from a finalizer."""
    averager.dropped = True
    averager.owner.let_go()
    if averager in hooked:
        ddp.when_freed(averager.hooks.params, sweep)
        sweep()
    else:
        averager.owner.retire(keep_gradients=True)


@_torch.compiler.never_compile_callback
def sweep() -> None:
    """Ends the averaging of optimizers that are dropped or unsharded, once nothing needs it."""
    # A finalizer may run on a worker that the lock's holder is waiting for.
    if any(a.dropped or a.resigned for a in hooked) and lock.acquire(blocking=False):
        try:
            for averager in list(hooked):
                if averager.dropped and averager in hooked and not _needed(averager):
                    averager.owner.retire(keep_gradients=True)
                elif averager.resigned and not (averager.in_pass or averager.stepped_in_pass):
                    detach(averager)
        finally:
            lock.release()


def _needed(averager: Averager) -> bool:
    """Whether a dropped optimizer must go on averaging.

    Ranks collect it at different times. So it stands in for a wrapper until the end of a backward
    pass has shown that all have, and for another optimizer until that one steps.
    """
    keys, waiting = averager.hooks.params, averager.reducer and not averager.dropped_everywhere
    if averager.in_pass or (waiting and ddp.is_wrapped(keys)):
        return True
    return any(
        not other.dropped and not other.params.numbers.keys().isdisjoint(keys) for other in hooked
    )


def _hand_over(param: Tensor, holder: Averager, heir: Averager) -> None:
    holder.hooks.remove(id(param))
    heir.hooks.add(param)
    heir.origins.pop(id(param), None)
    if id(param) in holder.origins:
        heir.origins[id(param)] = holder.origins[id(param)]
