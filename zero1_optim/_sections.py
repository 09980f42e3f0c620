"""Which of our operations a thread is in the middle of.

A signal handler runs between any two bytecodes of the main thread, and may want to save. It must
not while a step has updated only some weights, or a message is half sent. So such work holds a lock
that is named after it. Unlike a flag that ``finally`` resets, a lock that C releases cannot be left
set by Ctrl-C. A section costs one call.
"""

import contextlib
import threading
from collections import defaultdict
from typing import Any

_NESTED = contextlib.nullcontext()


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.locks: dict[str, threading.Lock] = defaultdict(threading.Lock)


_thread = _OfThread()


def section(doing: str) -> contextlib.AbstractContextManager[Any]:
    lock = _thread.locks[doing]
    return _NESTED if lock.locked() else lock


def under_way() -> list[str]:
    return [doing for doing, lock in _thread.locks.items() if lock.locked()]
