"""Join's joinables and its collectives: torch/distributed/algorithms/join.py."""

import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch.distributed.algorithms.join import Join

from .names import require

require("""
distributed.algorithms.join.Join._get_num_nonjoined_procs distributed.algorithms.join._JoinConfig
""")


def join_config(joinable: Any) -> Any:
    """Has ``enable`` and ``is_first_joinable``."""
    return joinable._join_config


def join_members(join: Any) -> list[tuple[Any, Any]]:
    """Each joinable with its hook, or none if that Join is switched off."""
    return list(zip(join._joinables, join._join_hooks)) if join._enable else []


def around_join(
    inside: Callable[[Any], contextlib.AbstractContextManager[None]],
    before_own: Callable[[Any], None],
    before_shadow: Callable[[Any], None],
) -> None:
    """Join tells a hook neither of its other joinables, nor when they launch collectives.

    The last two get a joinable. On a rank with inputs, ``before_own`` precedes its collectives. On
    one that has run out, ``before_shadow`` precedes its hook's stand-ins for those, or for the
    first joinable the all-reduce that counts the other ranks.
    """
    cls: Any = Join
    enter, leave = cls.__enter__, cls.__exit__
    count, notify = cls._get_num_nonjoined_procs, cls.notify_join_context
    entered: dict[Any, contextlib.ExitStack] = {}

    def entering(join: Any) -> Any:
        stack = entered.setdefault(join, contextlib.ExitStack())
        stack.enter_context(inside(join))
        stack.callback(setattr, join, "_join_hooks", hooks := join._join_hooks)
        join._join_hooks = hooks[:1] + list(map(announced, join._joinables[1:], hooks[1:]))
        return enter(join)

    def announced(joinable: Any, hook: Any) -> Any:
        def main_hook() -> None:
            before_shadow(joinable)
            hook.main_hook()

        return SimpleNamespace(main_hook=main_hook, post_hook=hook.post_hook)

    def leaving(join: Any, *error: Any) -> Any:
        with entered.pop(join, contextlib.ExitStack()):
            return leave(join, *error)

    def counting(join: Any) -> Any:
        before_shadow(join._joinables[0])
        return count(join)

    def notifying(joinable: Any) -> Any:
        before_own(joinable)
        return notify(joinable)

    cls.__enter__, cls.__exit__, cls._get_num_nonjoined_procs = entering, leaving, counting
    cls.notify_join_context = staticmethod(notifying)


def make_joinable(joinable: Any) -> None:
    """What ``Joinable.__init__`` does."""
    joinable._join_config = dist.algorithms.join._JoinConfig.construct_disabled_join_config()
