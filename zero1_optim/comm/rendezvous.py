"""Finds out whether all ranks have come, without entering the gate.

A meeting at the gate cannot be left, and one that only some ranks come to ends the job. But a
signal or Ctrl-C catches the ranks anywhere, so some may want to save while others train on. The
answer is kept in the group's store, where the first verdict stands.
"""

import itertools
import time

from .context import CommContext

_ASK_SECONDS = 0.5


def all_present(context: CommContext, doing: str) -> bool:
    """Returns the same on all ranks that call it: False once a peer has gone on to other work."""
    store, monitor, link = context.store, context.monitor, context.link
    monitor.check()
    keys = (f"roll call/{monitor.entered}/{attempt}" for attempt in itertools.count())
    key = next(key for key in keys if not store.check([key]))
    complete = store.add(f"{key}/count", 1) == link.size
    start = asked = time.monotonic()
    while not (complete or store.check([key])):
        monitor.check()
        now = time.monotonic()
        if now - start > monitor.timeout_seconds:
            break
        if now - asked > _ASK_SECONDS:  # if any rank is absent, then so is some caller's neighbour
            asked = now
            if monitor.is_ahead(monitor.ask(link.peers[0], "status", doing)):
                break
        time.sleep(min(0.001 + (now - start) / 10, 0.1))
    return store.compare_set(key, "", "yes" if complete else "no") == b"yes"
