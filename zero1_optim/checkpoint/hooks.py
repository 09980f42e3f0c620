"""The user's code around the optimizer's state dict, which runs as it does for ``torch.save``.

Hooks and a subclass's methods see the whole state dict, in stand-ins. What they leave alone is
neither copied nor sent.
"""

import contextlib
import itertools
from collections.abc import Container, Iterable, Iterator
from typing import Any

from .. import _torch
from ..optimizer import ShardedOptimizer
from ..state.state_dicts import Divided, as_whole
from ..update.values import State
from .ranks import Ranks

_LOADING = ("load_state_dict_pre", "load_state_dict_post")


def divided_state_dict(ranks: Ranks) -> Divided:
    local = ranks.engine.local
    if local.updater is not None:
        local.shard.exchange_metadata()  # or each rank would ask all others
    whole = super(ShardedOptimizer, ranks.optimizer).state_dict
    divided = ranks.each(lambda: Divided(local, whole()))
    if difference := divided.difference():
        raise ValueError(f"{difference}. Nothing was saved, and any earlier checkpoint is intact")
    return divided


def takes_part_in_loading(optimizer: ShardedOptimizer) -> bool:
    hooked = any(_torch.optim.optimizer_hooks(optimizer, event) for event in _LOADING)
    hooked |= optimizer._runs_as_it_is()
    return hooked or any(map(optimizer._overrides, ("load_state_dict", "__setstate__")))


def load_through(
    ranks: Ranks,
    header: dict[str, Any],
    parts: Iterable[tuple[int, State]],
    keep_dtypes: Container[int],
    saved_with_hooks: bool,
) -> None:
    optimizer, local = ranks.optimizer, ranks.engine.local
    hooks = contextlib.nullcontext() if saved_with_hooks else _only_the_classes_hooks(optimizer)
    with hooks, as_whole(local, header, ranks.each(lambda: list(parts)), keep_dtypes) as state_dict:
        optimizer.load_state_dict(state_dict)


@contextlib.contextmanager
def _only_the_classes_hooks(optimizer: ShardedOptimizer) -> Iterator[None]:
    """Releases before 0.2 saved without the others, which would miss what they store."""
    members = itertools.chain(*(vars(base).values() for base in type(optimizer).__mro__))
    own = {id(getattr(member, "__func__", member)) for member in members}
    with _torch.optim.optimizer_hooks_filtered(
        optimizer, _LOADING, lambda hook: id(getattr(hook, "__func__", hook)) in own
    ):
        yield
