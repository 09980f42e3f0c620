"""WeightAverage: an exponential moving average of the weights, sharded like the optimizer."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Real
from typing import Any, NoReturn

from torch.optim import Optimizer

from . import _torch
from .comm.control import Operation
from .optimizer import ShardedOptimizer


class WeightAverage:
    """An average of an optimizer's parameters, which each of its steps updates with no traffic.

    Each rank keeps 1/N of it, in fp32. The values are those of torch's ``AveragedModel`` with
    ``get_ema_multi_avg_fn``: the first update copies the weights. It is saved and loaded with the
    optimizer, where several are told apart by the order in which they were built. All ranks build
    it, before or after loading.

    Args:
        optimizer: a ShardedOptimizer, bare or in Accelerate's or Lightning's wrapper.
        decay: the old average's share in each update, or a function that gives it from the
            number of updates so far.
    """

    @_torch.compiler.never_compile
    def __init__(self, optimizer: Optimizer, decay: float | Callable[[int], float]) -> None:
        bare = getattr(optimizer, "optimizer", optimizer)
        if not isinstance(bare, ShardedOptimizer):
            raise TypeError(
                f"WeightAverage takes a ShardedOptimizer, not a {type(optimizer).__name__}; for a "
                "plain optimizer, use torch.optim.swa_utils.AveragedModel"
            )
        if not callable(decay):
            _decay_at(decay, 0)
        self._optimizer, engine = bare, bare._engine
        engine.begin(Operation.AVERAGE)
        self._average = engine.local.averages.add(partial(_decay_at, decay))

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        """The model holds the averages inside it, and then its weights again. All ranks enter."""
        engine = self._optimizer._engine
        averages = engine.local.averages
        channel = engine.begin(Operation.SWAP)
        index = averages.all.index(self._average)
        if not channel.all_equal(index, Operation.SWAP.value):
            raise RuntimeError("the ranks swap in different averages; swap in the same on all")
        with averages.swapped(self._average, partial(engine.begin, Operation.SWAP_END)):
            yield

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a WeightAverage is saved with its optimizer; save that, and build the average again"
        )


def _decay_at(decay: Any, count: int) -> float:
    value = decay(count) if callable(decay) else decay
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"decay must be a number from 0 to 1, such as 0.999, not {value!r}")
    return float(value)
