"""A speed-up: our threads, and gloo's, do not preempt others when they wake.

gloo's socket thread spins while another thread holds a connection's lock. With no core to spare it
would preempt that very thread, and each message would cost a whole time slice. The gain is in
docs/performance.rst. ``ZERO1_OPTIM_DISABLE=thread_scheduling`` turns it off.
"""

import contextlib
import os
from collections.abc import Iterator

from ..layout.options import enabled


@contextlib.contextmanager
def batch_priority() -> Iterator[None]:
    """Threads that start in this context inherit Linux's SCHED_BATCH. The caller's is restored."""
    changed = False
    with contextlib.suppress(AttributeError, OSError):  # not Linux, or not allowed
        if enabled("thread_scheduling") and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
