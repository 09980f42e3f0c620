"""Saves from a signal handler, or after Ctrl-C, which may come between any two bytecodes.

Such a save holds a whole step, or raises and leaves the earlier checkpoint alone. A rank refuses if
it was interrupted in the middle of our work, and the others learn that from a roll call, which
costs each save a few round trips to the store.
"""

import sys

from .. import _torch
from .._sections import under_way
from ..comm.control import Operation
from ..gradients import backward
from .engine import Engine

REMEDY = (
    "Nothing was saved, and any earlier checkpoint is intact. To save on a signal, set a flag in "
    "the handler, and save between two steps once the ranks have agreed on it"
)
_SAVE = Operation.SAVE_CHECKPOINT.value


def check_not_stepping(doing: str) -> None:
    if Operation.STEP.value in under_way():
        raise RuntimeError(f"{doing} was called in the middle of step(). {REMEDY}")


def check_may_save(engine: Engine) -> None:
    """For this rank alone."""
    if under_way() or (engine.channel.size > 1 and _torch.autograd.running_task() != -1):
        raise RuntimeError(
            f"{_SAVE} was called in the middle of a backward pass, a step or another save. {REMEDY}"
        )
    if engine.torn:
        raise RuntimeError(
            f"the last step() ended with {engine.torn}, so only some weights are updated. {REMEDY}"
        )


def begin_save(engine: Engine) -> None:
    """Raises on each rank that calls it, unless all do."""
    interrupt, connection = sys.exc_info()[1], None if engine.closed else engine.connection
    try:
        backward.recover()
        if connection is None or connection.channel.context.roll_call(_SAVE):
            engine.begin(Operation.SAVE_CHECKPOINT)
            return
    except RuntimeError as error:
        if interrupt is None or isinstance(interrupt, Exception):
            raise
        raise RuntimeError(
            f"{type(interrupt).__name__} stopped the ranks in the middle of their joint work, so "
            f"they have no whole step in common. {REMEDY}. ({error})"
        ) from error
    raise RuntimeError(
        f"the ranks are out of step: not all of them called {_SAVE} at this point. All must "
        f"call it between the same two steps, and outside Join. {REMEDY}"
    )
