"""``full_state()``: every rank holds whole state entries for a while, and then keeps its part."""

import contextlib
from collections.abc import Iterable, Iterator

from torch import Tensor

from ..comm.gate import Point
from ..update.updater import Plain
from .engine import Engine


@contextlib.contextmanager
def full_state(engine: Engine, params: Tensor | Iterable[Tensor] | None) -> Iterator[None]:
    engine.meet(Point.FULL_STATE)
    numbers = engine.attempt(Point.FULL_STATE, lambda: _numbers(engine, params))
    channel = engine.channel
    if channel is not None and not channel.gate.same(numbers, Point.FULL_STATE.value):
        raise ValueError("the ranks gave full_state() different parameters; pass the same on all")
    if isinstance(engine.local.updater, Plain):
        yield
        return
    engine.local.open(numbers)
    try:
        yield
    finally:  # as with the plain optimizer, edits that were made before an exception stay
        if channel is not None:  # until no rank is reading the others' state
            channel.gate.meet(Point.FULL_STATE_END, channel.number)
        engine.local.close(lambda: engine.meet(Point.FULL_STATE_END))


def _numbers(engine: Engine, params: Tensor | Iterable[Tensor] | None) -> list[int]:
    numbers = engine.params.numbers
    if params is None:
        return list(numbers.values())
    chosen = [params] if isinstance(params, Tensor) else list(params)
    for position, param in enumerate(chosen):
        if id(param) not in numbers:
            raise ValueError(
                f"item {position} given to full_state() is not one of this optimizer's parameters; "
                "pass tensors from its param_groups"
            )
    return sorted({numbers[id(param)] for param in chosen})
