"""The one notice that something is left unsharded."""

import sys
import traceback
import warnings


class NotShardedWarning(UserWarning):
    """Something is left unsharded. The results are DDP's, with more memory or time."""


def notify_plain(name: str, reason: str) -> None:
    notify_not_sharded(
        f"{name} goes on as the plain optimizer, with all of its state on every rank: {reason}"
    )


def notify_not_sharded(message: str) -> None:
    """Points at the innermost line of the user's own code."""
    stack = traceback.walk_stack(sys._getframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in stack)
    ours = ("torch", "zero1_optim", "contextlib")
    level = next((n for n, package in enumerate(packages, 1) if package not in ours), 1)
    warnings.warn(message, NotShardedWarning, stacklevel=level)
