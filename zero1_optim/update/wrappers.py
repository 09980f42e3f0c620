"""Wrappers around a sharded optimizer that reach into its ``state``.

Most keep their own state, and only edit weights alike on every rank. But timm's Lookahead stores
its slow weights in the wrapped optimizer's entries, and some SAMs take over that dict as their own.
"""

import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..layout.plan import Piece, part_numel
from .runs import State

# Every rank holds all of it, and updates leave it alone. It is saved in parts, as other state is.
SLOW_WEIGHTS = "lookahead_slow_buff"


def with_part_of_slow_weights(entry: State, pieces: Sequence[Piece]) -> State:
    slow = entry.get(SLOW_WEIGHTS)
    if isinstance(slow, Tensor) and 0 < part_numel(pieces) < slow.numel():
        flat = slow.reshape(-1)
        return entry | {SLOW_WEIGHTS: torch.cat([flat[p.start : p.stop] for p in pieces])}
    return entry


def notice_wrapper(optimizer: Optimizer, state: State, reader: FrameType) -> None:
    """A wrapper whose constructor takes ``state`` would save one rank's part of it as the whole."""
    wrapper = reader.f_locals.get("self") if reader.f_code.co_name == "__init__" else None
    if not isinstance(wrapper, Optimizer) or wrapper is optimizer:
        return
    cls, held = type(wrapper), weakref.ref(wrapper)

    def state_dict() -> dict[str, Any]:
        wrapper: Any = held()
        saved = cls.state_dict(wrapper)
        if wrapper.state is state and "state" in saved:
            saved["state"] = optimizer.state_dict()["state"]
        return saved

    def load_state_dict(state_dict: dict[str, Any]) -> None:
        wrapper: Any = held()
        if wrapper.state is not state or "state" not in state_dict:
            return cls.load_state_dict(wrapper, state_dict)
        # The wrapper's load empties the state, so wait until no rank is reading it.
        with optimizer.full_state([]):  # type: ignore[attr-defined]
            pass
        cls.load_state_dict(wrapper, {**state_dict, "state": {}})
        optimizer.load_state_dict(state_dict)
        wrapper.state, wrapper.param_groups = optimizer.state, optimizer.param_groups

    vars(wrapper).update(state_dict=state_dict, load_state_dict=load_state_dict)
