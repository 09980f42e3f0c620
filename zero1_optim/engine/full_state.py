"""``full_state()``: every rank holds whole state entries for a while, and then keeps its part."""

import contextlib
from collections.abc import Iterable, Iterator

from torch import Tensor

from ..comm.control import Operation
from ..layout.parameters import listed
from .engine import Engine


@contextlib.contextmanager
def full_state(engine: Engine, params: Tensor | Iterable[Tensor] | None) -> Iterator[None]:
    channel = engine.begin(Operation.FULL_STATE)
    chosen = channel.run_on_all(lambda: _chosen(engine, params), Operation.FULL_STATE.value)
    if engine.local.updater is not None:
        engine.local.shard.exchange_metadata()
        engine.local.view.make_whole(chosen)
        engine.local.shard.wait_for_readers()  # as the loop may go on to collectives of its own
    try:
        yield
    finally:  # as with the plain optimizer, edits that were made before an exception stay
        engine.begin(Operation.FULL_STATE_END)
        engine.fold(Operation.FULL_STATE_END)


def _chosen(engine: Engine, params: Tensor | Iterable[Tensor] | None) -> list[Tensor]:
    if params is None:
        return engine.params.tensors
    known = set(map(id, listed(engine.groups)))
    chosen = [params] if isinstance(params, Tensor) else list(params)
    for position, param in enumerate(chosen):
        if id(param) not in known:
            raise ValueError(
                f"item {position} given to full_state() is not one of this optimizer's parameters; "
                "pass tensors from its param_groups"
            )
    return chosen
