"""The class's own public methods, such as ``eval()``: each rank runs one on its shard.

Frameworks call ``train()`` before every forward pass, where it mostly does nothing. So the weights
are all-gathered afterwards only if the method has touched a tensor on some rank.
"""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from .. import _torch
from ..comm.gate import Point
from ..gradients.source import Source
from ..layout.parameters import listed
from ..update.gather import Gather
from ..update.whole_shard import WholeShard
from .engine import Engine

_AWAITED = Point.METHOD.value


def find_method(engine: Engine, name: str) -> Callable[..., Any] | None:
    cls = engine.inner_class.cls
    if engine.inner_class.elementwise or hasattr(Optimizer, name):
        return None
    found = inspect.getattr_static(cls, name, None)
    if isinstance(found, staticmethod | classmethod):
        return getattr(cls, name)
    if not inspect.isfunction(found):
        return None

    @functools.wraps(found, assigned=("__name__", "__doc__"), updated=())
    def method(*args: Any, **kw: Any) -> Any:
        return _call(engine, name, args, kw)

    del method.__wrapped__  # whose signature has a self
    return _torch.never_compile(method)


def _call(engine: Engine, name: str, args: tuple[Any, ...], kw: dict[str, Any]) -> Any:
    def run(updater: Any) -> Any:
        cut = updater.cut_argument if isinstance(updater, WholeShard) else lambda value: value
        return getattr(updater.inner, name)(*map(cut, args), **{k: cut(v) for k, v in kw.items()})

    result = _jointly(engine, name, run)
    if isinstance(result, contextlib.AbstractContextManager):
        return _context(engine, name, result)
    return result


@contextlib.contextmanager
def _context(engine: Engine, name: str, context: Any) -> Iterator[Any]:
    """A method that is used in a ``with`` does its work on entering and on leaving."""

    def leave(*error: Any) -> Any:
        return _jointly(engine, name, lambda updater: context.__exit__(*error))

    with contextlib.ExitStack() as stack:
        value = _jointly(engine, name, lambda updater: context.__enter__())
        stack.push(leave)
        yield value


class _Touches(TorchFunctionMode):
    """Version counters would miss a write through ``p.data``."""

    any = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs or (args and not isinstance(args[0], bool)):  # as in switching off autograd
            self.any = True
        return func(*args, **(kwargs or {}))


def _jointly(engine: Engine, name: str, run: Callable[[Any], Any]) -> Any:
    engine.meet(Point.METHOD)
    updater, channel, layout = engine.local.updater, engine.channel, engine.layout
    if not isinstance(updater, WholeShard):
        return run(updater)
    if channel is not None and not channel.gate.same(name, _AWAITED):
        raise RuntimeError(
            f"this rank called {name}() while others called another method of the optimizer; "
            "call the same on all ranks"
        )
    touches, outcome = _Touches(), _Outcome()

    def action() -> None:
        grads = [p.grad for p in listed(updater.inner.param_groups)]
        before = _stamps(grads)
        try:
            with touches, torch.set_grad_enabled(tracking):
                outcome.value = run(updater)
        except Exception as error:  # the shard is taken back all the same
            outcome.error = error
        after = [p.grad for p in listed(updater.inner.param_groups)]
        outcome.wrote_gradients = _stamps(after) != before

    reducer, tracking = engine.averager.reducer, torch.is_grad_enabled()
    source = Source(layout, reducer.store if reducer else None, layout.plan.partition == "tensors")
    source.take([param.grad for param in layout.params.tensors])
    updated = [one or other for one, other in zip(updater.live(), source.stepping)]
    updated = _anywhere(
        engine, updated, [bool(engine.local.state.get(p)) for p in layout.params.tensors]
    )
    gather = Gather(layout, 2 * layout.bucket_bytes)
    together = channel.monitor.together(_AWAITED) if channel else contextlib.nullcontext()
    with together, torch.inference_mode(False), torch.no_grad():
        with engine.local.changing():
            updater.call(action, updated, source, gather)
            updater.group_values.settle([True] * len(updated))
            if channel is not None:
                channel.mark(set(layout.params.devices))
        flags = [touches.any, outcome.wrote_gradients, outcome.value is not None]
        touched, wrote_gradients, returned = _anywhere(engine, flags)
        if touched:
            _share(engine, gather, updated)
    value = engine.attempt(Point.METHOD, outcome.result)
    if wrote_gradients:
        warnings.warn(
            f"{name}() changed gradients, but it works on copies of this rank's share, so p.grad "
            "is as it was; change p.grad in the training loop instead",
            stacklevel=5,
        )
    if returned and channel is not None and not channel.gate.same(_show(value), _AWAITED):
        warnings.warn(
            f"{name}() returned different values on the ranks: each covers only the parameters "
            "that its rank owns. Combine them, or compute the value inside full_state()",
            stacklevel=5,
        )
    return value


class _Outcome:
    value: Any = None
    error: Exception | None = None
    wrote_gradients = False

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


def _stamps(grads: list[Tensor | None]) -> list[tuple[int, int] | None]:
    return [None if grad is None else (id(grad), _torch.version(grad)) for grad in grads]


def _show(value: Any) -> Any:
    if isinstance(value, contextlib.AbstractContextManager):
        return None
    return value.cpu() if isinstance(value, Tensor) else value


def _anywhere(engine: Engine, *flags: list[bool]) -> list[bool]:
    """For each position, whether any of the lists has it set on any rank."""
    mine = bytes(map(any, zip(*flags)))
    return list(map(bool, engine.channel.gate.union(mine, _AWAITED) if engine.channel else mine))


def _share(engine: Engine, gather: Gather, updated: list[bool]) -> None:
    layout, channel = engine.layout, engine.channel
    for bucket in layout.plan.buckets:
        if channel is not None and any(updated[span.param] for span in bucket.spans):
            gather.share([bucket], channel.on(layout.device(bucket)))
    gather.finish_all()
