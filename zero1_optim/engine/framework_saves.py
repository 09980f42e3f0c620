"""Keeps the other ranks on the host until Trainer or Accelerate has saved the state.

One rank writes, and its peers must copy their parts to the host for it. Neither framework has a
barrier after that. So a peer would run on into a collective, such as that of Accelerate's loader
when an epoch begins, and wait for it in ``cpu()``, which may keep its other threads out of CUDA.

Their save methods are therefore wrapped, so that other ranks return only when the first has. That
one never waits, as a script may save on it alone, and so it tells them through the store.
"""

import contextlib
import functools
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from ..comm.context import CommContext
from .connection import Connection

_SAVES = [
    ("transformers.trainer", "Trainer", "_save_checkpoint"),
    ("accelerate.accelerator", "Accelerator", "save_state"),
]
_BEGIN_SECONDS = 10.0  # after which the first rank is taken to have no part in a save
_connections = weakref.WeakSet[Connection]()


def watch(connection: Connection) -> None:
    """At an optimizer's first step, by when its framework has been imported."""
    _connections.add(connection)
    for module, class_name, name in _SAVES:
        cls = getattr(sys.modules.get(module), class_name, None)
        if (method := getattr(cls, name, None)) and not hasattr(method, "holds_peers"):
            setattr(cls, name, _holding_peers(method))


def _holding_peers(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def save(*args: Any, **kw: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for context in {each.channel.context for each in _connections if each.serves_state}:
                stack.enter_context((_following if context.link.rank else _leading)(context))
            return method(*args, **kw)

    vars(save)["holds_peers"] = True
    return save


def _counters(context: CommContext) -> dist.Store:
    """Of the saves since the last handshake."""
    return dist.PrefixStore(f"framework saves/{context.monitor.entered}", context.store)


@contextlib.contextmanager
def _leading(context: CommContext) -> Iterator[None]:
    (counters := _counters(context)).add("begun", 1)
    try:
        yield
    finally:
        counters.add("ended", 1)


@contextlib.contextmanager
def _following(context: CommContext) -> Iterator[None]:
    counters, monitor = _counters(context), context.monitor
    number = counters.add(str(context.link.rank), 1)
    yield
    start = time.monotonic()
    while counters.add("ended", 0) < number:
        monitor.check()
        seconds = monitor.timeout_seconds if counters.add("begun", 0) >= number else _BEGIN_SECONDS
        if (waited := time.monotonic() - start) > seconds:
            return
        time.sleep(min(0.001 + waited / 10, 0.1))
