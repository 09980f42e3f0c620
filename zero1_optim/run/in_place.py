"""A script's optimizer object once it is sharded, which still passes for what it was.

It reports its old class as ``__class__``, which is what pickle and Lightning's proxies ask.
"""

import warnings
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from .. import _torch
from ..gradients import ddp
from ..layout.options import Options
from ..optimizer import ShardedOptimizer, shard_in_place


class InPlace(ShardedOptimizer):
    _base_cls: type[Optimizer]
    _after_step: Callable[["InPlace"], None]
    _shard_again: Callable[[Optimizer], None]

    def __new__(cls, *args: Any, **kw: Any) -> Any:
        """``type(optimizer)(...)`` builds what it did before."""
        return cls._base_cls(*args, **kw)

    def __init__(self, *args: Any, **kw: Any) -> None:
        """Some scripts reset an optimizer by calling this again."""
        shard_again, cls = self._shard_again, self._base_cls
        intents = [intent for _, intent in ddp.intents(self._engine.params.numbers)]
        self.close()
        del self._engine, self._after_step, self._shard_again
        vars(object)["__class__"].__set__(self, cls)
        cls.__init__(self, *args, **kw)
        shard_again(self)
        if ddp.Intent.TAKEN in intents and type(self) is cls:
            warnings.warn(
                "the optimizer was reset after a forward pass and is no longer sharded, so nothing "
                "averages that pass's gradients. Reset it before the forward pass",
                stacklevel=2,
            )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._base_cls

    def _step_shard(self, *args: Any, **kw: Any) -> Any:
        result = super()._step_shard(*args, **kw)
        self._after_step(self)
        return result

    @_torch.never_compile
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        added = set(map(id, self.param_groups[-1]["params"]))
        if added.difference(*(wrapper.covered for wrapper in ddp.wrappers(added))):
            warnings.warn(
                "add_param_group() was given tensors that no DistributedDataParallel wrapper "
                "averages. As the optimizer is sharded, they now have the first rank's values, and "
                "their gradients are averaged. If each rank should train its own, give them an "
                "optimizer of their own",
                stacklevel=4,
            )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        return self._as_plain().__getstate__()

    def _as_plain(self) -> Optimizer:
        plain = object.__new__(self._base_cls)
        ours = ("_engine", "_join_config", "_after_step", "_shard_again")
        vars(plain).update({key: value for key, value in vars(self).items() if key not in ours})
        vars(plain).update(state=self.state, param_groups=self.param_groups)
        return plain


def shard_for_script(
    optimizer: Optimizer,
    options: dict[str, Any],
    after_step: Callable[[InPlace], None],
    shard_again: Callable[[Optimizer], None],
) -> None:
    """All ranks call this together. If it raises, the optimizer is as it was.

    A patched ``step`` stays. It calls the old class's, which the watcher has diverted.
    """
    shard_in_place(optimizer, Options(**options), InPlace)
    vars(optimizer).update(_after_step=after_step, _shard_again=shard_again)
    type(optimizer).__name__ = optimizer.__class__.__name__
    type(optimizer).__module__ = optimizer.__class__.__module__
