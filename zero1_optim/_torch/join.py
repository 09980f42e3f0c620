"""Join's joinables and its collectives: torch/distributed/algorithms/join.py."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join

from .names import require

require("""
distributed.algorithms.join.Join._get_num_nonjoined_procs distributed.algorithms.join._JoinConfig
nn.parallel.distributed._DDPJoinHook
""")


def join_config(joinable: Any) -> Any:
    """Has ``enable`` and ``is_first_joinable``."""
    return joinable._join_config


def join_members(join: Any) -> list[tuple[Any, Any]]:
    """Each joinable with its hook, or none if that Join is switched off."""
    return list(zip(join._joinables, join._join_hooks)) if join._enable else []


def around_join(
    inside: Callable[[Any], contextlib.AbstractContextManager[None]],
    before_count: Callable[[Any], None],
    before_wrapper: Callable[[Any], None],
) -> None:
    """Join tells a hook neither of its other joinables, nor when it launches a collective.

    The last two are called on a rank that has run out: before the all-reduce that counts the other
    ranks, and before a DDP wrapper's stand-ins for their collectives.
    """
    cls: Any = Join
    hook: Any = nn.parallel.distributed._DDPJoinHook
    enter, leave, count, shadow = (
        cls.__enter__,
        cls.__exit__,
        cls._get_num_nonjoined_procs,
        hook.main_hook,
    )
    entered: dict[Any, contextlib.ExitStack] = {}

    def entering(join: Any) -> Any:
        entered.setdefault(join, contextlib.ExitStack()).enter_context(inside(join))
        return enter(join)

    def leaving(join: Any, *error: Any) -> Any:
        with entered.pop(join, contextlib.ExitStack()):
            return leave(join, *error)

    def counting(join: Any) -> Any:
        before_count(join)
        return count(join)

    def shadowing(self: Any) -> None:
        before_wrapper(self.ddp)
        shadow(self)

    cls.__enter__, cls.__exit__, cls._get_num_nonjoined_procs = entering, leaving, counting
    hook.main_hook = shadowing


def make_joinable(joinable: Any) -> None:
    """What ``Joinable.__init__`` does."""
    joinable._join_config = dist.algorithms.join._JoinConfig.construct_disabled_join_config()
