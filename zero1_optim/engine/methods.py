"""The methods of a from-scratch class that all ranks run together, each on its shard.

Any other method runs on the optimizer object, which has the whole through stand-ins. That would
have every rank fetch all the state for these, which rewrite every weight or every entry. And only
the shard has master weights, from which such a method must work.

Frameworks call ``train()`` before every forward pass, where it mostly does nothing. So the weights
are all-gathered afterwards only if the method has touched a tensor on some rank.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _torch
from .._sections import section
from ..comm.all_gather import Gather
from ..comm.channel import Channel
from ..comm.control import Operation
from ..gradients.step_gradients import StepGradients
from ..layout.parameters import listed
from ..update.inner import packages
from ..update.inner.subclasses import own_methods, torch_base, writes_with_state
from ..update.whole_shard import WholeShard
from .engine import Engine

_AWAITED = Operation.METHOD.value
_ALWAYS_JOINT = ("train", "eval", "update_hessian")


def joint_methods(cls: type) -> dict[str, Callable[..., Any]]:
    """What takes the place of some methods of ``cls``."""
    names = [] if torch_base(cls) else own_methods(cls)
    chosen = (name for name in names if name in _ALWAYS_JOINT or writes_with_state(cls, name))
    return {name: _joint(name, getattr(cls, name)) for name in chosen}


def _joint(name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def method(optimizer: object, *args: Any, **kw: Any) -> Any:
        engine: Engine | None = getattr(optimizer, "_engine", None)
        if engine is None or engine.local.updater is None:
            return plain(optimizer, *args, **kw)
        if packages.does_nothing(plain, engine.groups):  # and would move all offloaded state
            return None
        mastered = any(engine.options.update_dtype(d) != d for d in set(engine.params.dtypes))
        if name in _ALWAYS_JOINT or mastered:
            return _call(engine, name, plain, args, kw)
        return plain(optimizer, *args, **kw)

    return _torch.compiler.never_compile(method)


def _call(
    engine: Engine, name: str, plain: Callable[..., Any], args: tuple[Any, ...], kw: dict[str, Any]
) -> Any:
    def run(updater: WholeShard) -> Any:
        cut = updater.cut_argument
        return plain(updater.inner, *map(cut, args), **{k: cut(v) for k, v in kw.items()})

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
    with section(_AWAITED):
        return _run_on_shards(engine, engine.begin(Operation.METHOD), name, run)


def _run_on_shards(engine: Engine, channel: Channel, name: str, run: Callable[[Any], Any]) -> Any:
    updater, layout = engine.local.updater, engine.layout
    assert isinstance(updater, WholeShard)
    local = engine.local
    edits = local.stage()
    if not channel.all_equal(name, _AWAITED):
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
    source = StepGradients(layout, reducer.store if reducer else None)
    source.take([param.grad for param in layout.params.tensors])
    stepped = [bool(local.shard.parts.get(param)) for param in layout.params.tensors]
    mine = [[*each, False, False] for each in (updater.live(), source.stepping, stepped)]
    mine[0][-2:] = local.view.active, bool(edits and edits.entries)
    *updated, in_use, edited = channel.anywhere(map(any, zip(*mine)), _AWAITED)
    if edited and (difference := local.difference(edits)):
        raise ValueError(difference)
    gather = Gather(layout, 2 * layout.bucket_bytes)
    with channel.propagating_errors(_AWAITED), torch.inference_mode(False), torch.no_grad():
        with local.stepping(edits, in_use):
            updater.call(action, updated, source, gather)
            updater.group_values.synchronize([True] * len(updated))
        flags = [touches.any, outcome.wrote_gradients, outcome.value is not None]
        touched, wrote_gradients, returned = channel.anywhere(flags, _AWAITED)
        if touched:
            channel.share_weights(gather, updated)
        gather.finish_all()
        if in_use:
            local.publish()
    value = channel.run_on_all(outcome.result, _AWAITED)
    partial = returned and not channel.all_equal(_show(value), _AWAITED)
    if wrote_gradients or partial:
        raise RuntimeError(
            f"{name}() runs on each rank's shard, so it cannot "
            f"{'change gradients' if wrote_gradients else 'return a value that covers the model'}; "
            "do that in the training loop, or in a method that does not also write to the state"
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
    return [None if grad is None else (id(grad), _torch.memory.version(grad)) for grad in grads]


def _show(value: Any) -> Any:
    if isinstance(value, contextlib.AbstractContextManager):
        return None
    return value.cpu() if isinstance(value, Tensor) else value
