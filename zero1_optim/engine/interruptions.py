"""Saves from a signal handler, or after Ctrl-C, which may come between any two bytecodes.

Such a save holds a whole step, or raises and leaves the earlier checkpoint alone. A step pays
nothing for that: whether one is under way is read from the stack.
"""

import contextlib
import functools
import signal
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any

from .. import _torch
from ..comm.control import Operation
from ..comm.rendezvous import all_present
from ..gradients.backward import BackwardPass

if TYPE_CHECKING:
    from .engine import Engine

_ROOT = Path(__file__).parent.parent
_WORKING = tuple(
    str(_ROOT / name) for name in ("checkpoint", "comm", "engine", "gradients", "overlap", "update")
)
_SAVE = Operation.SAVE_CHECKPOINT.value
_REMEDY = (
    "Nothing was saved, and any earlier checkpoint is intact. To save on a signal, set a flag in "
    "the handler, and save between two steps once the ranks have agreed on it"
)


def check_not_stepping(doing: str) -> None:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "step" and frame.f_code.co_filename.startswith(_WORKING):
            raise RuntimeError(f"{doing} was called in the middle of step(). {_REMEDY}")


@contextlib.contextmanager
def saving(engine: "Engine") -> Iterator[None]:
    """Surrounds the meeting with which a save begins."""
    _check_not_interrupting(engine.connection is not None)
    if engine.torn:
        raise RuntimeError(
            f"the last step() ended with {engine.torn}, so only some weights are updated. {_REMEDY}"
        )
    interrupt = sys.exc_info()[1]
    try:
        BackwardPass.settle()
        channel = engine.channel
        present = engine.closed or not channel or all_present(channel.context, _SAVE)
        if present:
            yield
    except RuntimeError as error:
        if interrupt is None or isinstance(interrupt, Exception):
            raise
        raise RuntimeError(
            f"{type(interrupt).__name__} stopped the ranks in the middle of their joint work, so "
            f"they have no whole step in common. {_REMEDY}. ({error})"
        ) from error
    if not present:
        raise RuntimeError(
            f"the ranks are out of step: not all of them called {_SAVE} at this point. All must "
            f"call it between the same two steps, and outside Join. {_REMEDY}"
        )


def check_planned() -> None:
    """Tensor-parallel ranks share only the user's collectives, which cannot be left or probed."""
    if _unplanned():
        raise RuntimeError(
            f"{_SAVE} was called from a signal handler or after Ctrl-C, when the tensor-parallel "
            f"ranks may be at different steps. {_REMEDY}"
        )


def _unplanned() -> bool:
    if isinstance(sys.exc_info()[1], KeyboardInterrupt):
        return True
    codes = set(map(_code_of, map(signal.getsignal, signal.valid_signals())))
    return any(frame.f_code in codes for frame, _ in traceback.walk_stack(sys._getframe()))


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not hasattr(handler, "__code__"):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def _check_not_interrupting(connected: bool) -> None:
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    next((code for code in codes if code.co_name == "save_checkpoint"), None)  # skips this call
    for code in codes:
        if code.co_filename.startswith(_WORKING) or (connected and code is _torch.RUN_BACKWARD):
            raise RuntimeError(
                f"{_SAVE} was called in the middle of a backward pass, a step or another save. "
                f"{_REMEDY}"
            )
