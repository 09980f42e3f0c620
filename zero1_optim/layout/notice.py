"""The one notice that something is left unsharded."""

import re
import sys
import traceback
import warnings
from types import FrameType


class NotShardedWarning(UserWarning):
    """Something is left unsharded. The results are DDP's, with more memory or time."""


def notify_plain(name: str, reason: str) -> None:
    notify_not_sharded(
        f"{name} goes on as the plain optimizer, with all of its state on every rank: {reason}"
    )


def notify_not_sharded(message: str) -> None:
    """Points at the innermost line of the user's own code."""
    warnings.warn(message, NotShardedWarning, stacklevel=users_frame()[0])


def users_frame() -> tuple[int, FrameType]:
    """With its level, where the caller's is 1. Failing one of the user's, it is a framework's."""
    frames = list(enumerate((frame for frame, _ in traceback.walk_stack(sys._getframe(1))), 1))
    ours = ("torch", "zero1_optim", *sys.stdlib_module_names)
    others = [p for p in frames if p[1].f_globals.get("__name__", "").partition(".")[0] not in ours]
    users = [p for p in others if not re.search("(site|dist)-packages", p[1].f_code.co_filename)]
    return (users or others or frames)[0]
