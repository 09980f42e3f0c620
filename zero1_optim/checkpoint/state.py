"""A rank's part of the optimizer's state, as the named values of a store."""

from functools import partial
from typing import TYPE_CHECKING, Any

from ..update.reshard import Deferred
from ..update.updater import State
from .values import check_loadable, is_dense

if TYPE_CHECKING:
    from .store import Store


def to_values(number: int, name: str, state: State) -> dict[str, Any]:
    """One parameter's entry. Large tensors get values of their own, to be read one at a time."""
    values, rest = {}, dict(state)
    for key, value in state.items():
        check_loadable(f"the state {key!r} of {name}", value)
        if isinstance(key, str) and is_dense(value) and value.dim():
            values[f"state/{number}/{key}"], rest[key] = value, None
    return values | {f"state/{number}": rest} if rest else {}


def from_store(store: "Store", number: int) -> State:
    state = store.read(f"state/{number}") if f"state/{number}" in store else {}
    for key in state:
        if isinstance(key, str) and f"state/{number}/{key}" in store:
            state[key] = Deferred(partial(store.read, f"state/{number}/{key}"))
    return state
