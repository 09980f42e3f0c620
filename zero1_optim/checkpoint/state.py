"""A rank's part of the optimizer's state, as the named values of a store."""

from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..comm import codec
from ..layout.parameters import Groups
from ..update.values import Deferred, State
from .values import check_loadable, is_dense

if TYPE_CHECKING:
    from .store import Store

# A dict that holds objects is stored as a tuple: this, the codec's description, and the tensors.
_ENCODED = "encoded state, version 1"
_FUNCTION = "a function, which the optimizer that loads is given again"


def to_values(number: int, name: str, state: State) -> dict[str, Any]:
    """One parameter's entry. Large tensors get values of their own, to be read one at a time."""
    values, rest = {}, dict(state)
    for key, value in state.items():
        if isinstance(key, str) and is_dense(value) and value.dim():
            values[f"state/{number}/{key}"], rest[key] = value, None
    return values | {f"state/{number}": _stored(f"the state of {name}", rest)} if rest else {}


def from_store(store: "Store", number: int) -> State:
    state = _restored(store.read(f"state/{number}")) if f"state/{number}" in store else {}
    for key in state:
        if isinstance(key, str) and f"state/{number}/{key}" in store:
            state[key] = Deferred(partial(store.read, f"state/{number}/{key}"))
    return state


def header_value(header: dict[str, Any]) -> Any:
    """The state dict without any parameter's entry. A schedule in a group is code, not state."""
    for group in header["param_groups"]:
        functions = group.keys() - codec.encodable(group).keys()
        group.update({key: _FUNCTION for key in functions if callable(group[key])})
    return _stored("optimizer.state_dict()", header)


def header_from_store(store: "Store", groups: Groups) -> dict[str, Any]:
    header = _restored(store.read("optimizer"))
    for saved, group in zip(header["param_groups"], groups):
        saved.update(
            {
                key: group.get(key)
                for key, value in saved.items()
                if isinstance(value, str) and value == _FUNCTION
            }
        )
    return header


def _stored(label: str, values: dict[Any, Any]) -> Any:
    try:
        for value in values.values():
            check_loadable(label, value)
    except TypeError:
        tensors: list[Tensor] = []
        return _ENCODED, codec.encode(values, tensors, label), tensors
    return values


def _restored(value: Any) -> dict[Any, Any]:
    if not isinstance(value, tuple):
        return value
    if value[0] != _ENCODED:
        raise ValueError(f"the checkpoint holds {value[0]}; upgrade zero1_optim to read it")
    return codec.rebuild(*value[1:])
