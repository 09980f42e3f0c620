"""Keeps the other ranks on the host until Trainer or Accelerate has saved the state.

One rank writes, and its peers must copy their parts to the host for it. Neither framework has a
barrier after that. So a peer would run on into a collective, such as that of Accelerate's loader
when an epoch begins, and wait for it in ``cpu()``, which may keep its other threads out of CUDA.

Their save methods are therefore wrapped to end in a roll call. Unlike a barrier, that lets a script
call them on one rank alone, which then waits for half a second.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from ..comm.context import in_order
from .connection import Connection

_SAVES = [
    ("transformers.trainer", "Trainer", "_save_optimizer_and_scheduler"),
    ("accelerate.accelerator", "Accelerator", "save_state"),
]
_connections = weakref.WeakSet[Connection]()


def watch(connection: Connection) -> None:
    """At an optimizer's first step, by when its framework has been imported."""
    _connections.add(connection)
    for module, class_name, name in _SAVES:
        cls = getattr(sys.modules.get(module), class_name, None)
        if (method := getattr(cls, name, None)) and not hasattr(method, "holds_peers"):
            setattr(cls, name, _with_roll_call(method))


def _with_roll_call(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def save(*args: Any, **kw: Any) -> Any:
        result = method(*args, **kw)
        for context in in_order({c.channel.context for c in _connections if c.serves_state}):
            context.roll_call("the framework's save")
        return result

    vars(save)["holds_peers"] = True
    return save
