"""Why an optimizer must stay plain, though ShardedOptimizer itself might take it.

A class that divides its work among the ranks would divide each shard again, and leave most of it
without an update. No interface says that a class does so, so its source is searched for
collectives. One that hides them in a function of another module is not found that way.
"""

import contextlib
import inspect
import re
from collections.abc import Iterable

from torch.optim import Optimizer

_SHARING = re.compile(r"\bdist(ributed)?\.(all_gather|all_to_all|broadcast|reduce_scatter)")


def wrapped_by(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers to which this one passes its work, as Lookahead and SAM do."""
    return [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]


def sharded_already(optimizer: Optimizer, others: Iterable[Optimizer]) -> bool:
    """Whether it, or a wrapper around it, divides the work among the ranks by itself."""
    around = [other for other in others if optimizer in wrapped_by(other)]
    return any(_divides_work(type(each)) for each in [optimizer, *around])


def _divides_work(cls: type) -> bool:
    """Torch's ZeRO and its like have a method in common. Distributed Muons have only their code."""
    for base in cls.__mro__:
        with contextlib.suppress(OSError, TypeError):  # it has no source
            if not base.__module__.startswith("torch.") and _SHARING.search(
                inspect.getsource(base)
            ):
                return True
    return hasattr(cls, "consolidate_state_dict")
