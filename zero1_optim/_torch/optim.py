"""An optimizer's hooks, its construction, and what GradScaler asks of it."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from .compiler import F, skip_only_this
from .names import require

require("""
optim.Optimizer._patch_step_function
""")

UNSCALES_ITSELF = "_step_supports_amp_scaling"  # GradScaler leaves unscaling to such an optimizer


def bare_step(optimizer: Optimizer) -> Callable[..., Any]:
    return bare_step_of(type(optimizer))


def bare_step_of(holder: Any) -> Callable[..., Any]:
    """The ``step`` of a class or a ``super()``, without the wrapper that fires the step hooks.

    ``_patch_step_function`` puts that on the class, in torch/optim/optimizer.py.
    """
    step: Any = getattr(holder.step, "__func__", holder.step)
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def with_step_hooks(step: F) -> F:
    """What ``Optimizer.__init__`` does to the class, for an object on which that does not run."""
    hooked: Any = Optimizer.profile_hook_step(step)
    hooked.hooked = True
    return hooked


def optimizer_hooks(optimizer: Optimizer, event: str) -> list[Callable[..., Any]]:
    """The hooks for ``[load_]state_dict_pre`` or ``[load_]state_dict_post``."""
    return list(getattr(optimizer, f"_optimizer_{event}_hooks").values())


@contextlib.contextmanager
def optimizer_hooks_filtered(
    optimizer: Optimizer, events: Iterable[str], keep: Callable[[Any], bool]
) -> Iterator[None]:
    tables = {name: vars(optimizer)[name] for name in (f"_optimizer_{e}_hooks" for e in events)}
    for name, table in tables.items():
        vars(optimizer)[name] = OrderedDict(item for item in table.items() if keep(item[1]))
    try:
        yield
    finally:
        vars(optimizer).update(tables)


def clear_optimizer_hooks(optimizer: Optimizer) -> None:
    for name in vars(optimizer):
        if name.startswith("_optimizer_") and name.endswith("_hooks"):
            vars(optimizer)[name] = OrderedDict()


def on_new_optimizer(callback: Callable[[Optimizer], None]) -> None:
    """Calls it when any optimizer is being built, and when one is unpickled or loads state."""
    original = Optimizer._patch_step_function

    def patch_step_function(self: Optimizer) -> None:
        original(self)
        callback(self)

    Optimizer._patch_step_function = patch_step_function  # type: ignore[method-assign]


def around_scaler_step(context: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """``GradScaler.step`` is what acts on `UNSCALES_ITSELF`, in torch/amp/grad_scaler.py."""
    step = torch.amp.GradScaler.step

    def surrounded(*args: Any, **kwargs: Any) -> Any:
        with context():
            return step(*args, **kwargs)

    torch.amp.GradScaler.step = functools.wraps(step)(skip_only_this(surrounded))  # type: ignore[method-assign]
