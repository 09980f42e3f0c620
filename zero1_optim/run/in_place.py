"""A script's optimizer object once it is sharded, which still passes for what it was.

It reports its old class as ``__class__``, which is what pickle and Lightning's proxies ask.
"""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from ..layout.options import Options
from ..optimizer import ShardedOptimizer, shard_in_place


class InPlace(ShardedOptimizer):
    _base_cls: type[Optimizer]
    _shard_again: Callable[[Optimizer], None]

    def __new__(cls, *args: Any, **kw: Any) -> Any:
        """``type(optimizer)(...)`` builds what it did before."""
        return cls._base_cls(*args, **kw)

    def __init__(self, *args: Any, **kw: Any) -> None:
        """Some scripts reset an optimizer by calling this again."""
        shard_again, cls = self._shard_again, self._base_cls
        self.close()
        del self._engine, self._shard_again
        vars(object)["__class__"].__set__(self, cls)
        cls.__init__(self, *args, **kw)
        shard_again(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._base_cls

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        return self._as_plain().__getstate__()

    def _as_plain(self) -> Optimizer:
        plain = object.__new__(self._base_cls)
        ours = ("_engine", "_join_config", "_shard_again")
        vars(plain).update({key: value for key, value in vars(self).items() if key not in ours})
        vars(plain).update(state=self.state, param_groups=self.param_groups)
        return plain


def shard_for_script(
    optimizer: Optimizer,
    options: dict[str, Any],
    shard_again: Callable[[Optimizer], None],
) -> None:
    """All ranks call this together. If it raises, the optimizer is as it was.

    A patched ``step`` stays. It calls the old class's, which the watcher has diverted.
    """
    shard_in_place(optimizer, Options(**options), InPlace)
    vars(optimizer).update(_shard_again=shard_again)
    type(optimizer).__name__ = optimizer.__class__.__name__
    type(optimizer).__module__ = optimizer.__class__.__module__
