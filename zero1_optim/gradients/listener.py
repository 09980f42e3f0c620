"""Where autograd and DDP call us: the hooks on each parameter, and what stands in for a reducer.

A hook runs for every parameter in every pass, so in the usual case it only strikes the parameter
off its bucket's list, in one call. The first of a pass admits its optimizer to the `BackwardPass`.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..comm.context import CommContext
from ..layout.dtensors import local
from . import backward, claims
from .averager import Averager, hooked, lock
from .participant import Participant
from .stand_in import ShardedGradient, aten, plain, shortcut

Holds = Callable[[Iterable[int]], bool]


class GradientListener:
    """Hears the hooks of one optimizer."""

    def __init__(self, averager: Averager) -> None:
        self._averager = averager
        self._backward: backward.BackwardPass | None = None  # the last that reached it
        self._participant: Participant

    @_torch.compiler.never_compile_callback
    def before_accumulate(self, param: Tensor, gradients: Any) -> None:
        if not (self._backward and self._averager.in_pass and self._backward.callback()):
            self._join_pass(param)
        holder, round_ = local(param), self._participant.round
        grad = holder.grad
        if type(grad) is ShardedGradient:  # the round has noted its share; autograd starts anew
            holder.grad = None if grad.gradient.unfinished else plain(grad)
            if round_ is not None:
                round_.note_if_late(round_.params.numbers.get(id(param), -1))

    @_torch.compiler.never_compile_callback
    def after_accumulate(self, param: Tensor) -> None:
        if not (self._backward and self._averager.in_pass and self._backward.callback()):
            if not self._averager.owner.has_peers():
                return
            self._join_pass(param)
        key, round_ = id(param), self._participant.round
        self._participant.touched.add(key)
        if round_ is None:
            return
        missing = round_.countdown.get(key)
        if missing and len(missing) > 1:
            return missing.discard(key)
        with lock:
            try:
                round_.arrive(round_.params.numbers.get(key, -1), param)
            except torch.OutOfMemoryError:
                raise  # a bucket is allocated before it is sent, so training can go on
            except BaseException:
                with round_.channel.propagating_errors("a backward pass"):
                    raise

    @_torch.compiler.never_compile  # compiled autograd inlines the hooks
    def _join_pass(self, param: Tensor) -> None:
        with lock:
            running = backward.running()
            if self._averager not in running.participants:
                self._participant, self._backward = Participant(self._averager), running
                running.admit(self._participant, param)
            self._participant.touched.add(id(param))


@shortcut(aten.add_.Tensor, aten.add.Tensor)
def _accumulate(func: Any, grad: Tensor, addend: Any, **options: Any) -> Any:
    """Autograd is adding to a stand-in whose node has no hook: the first of a pass, or a late one.

    A lasting hook on every parameter would cost each pass, though most loops clear their gradients.
    See ``AccumulateGrad::accumulateGrad`` in torch/csrc/autograd/functions/accumulate_grad.h.
    """
    param = getattr(_torch.autograd.running_node(), "variable", None)
    averager = next((each for each in hooked if id(param) in each.hooks.params), None)
    if averager is None or param is None or (holder := local(param)).grad is not grad or options:
        return NotImplemented
    with torch.set_grad_enabled(func is aten.add.Tensor):  # which autograd uses under create_graph
        averager.hooks.listener.before_accumulate(param, None)
    total = torch.zeros_like(holder, dtype=grad.dtype) if holder.grad is None else holder.grad
    holder.grad = total = func(total, addend)
    return grad if func is aten.add_.Tensor else total


class _AllAveragers:
    """The `ddp.Takeover` of this process."""

    def offered(self, insisting: bool = False) -> set[int]:
        chosen = (a for a in hooked if not insisting or a.options.grad_sync != "auto")
        return set[int]().union(*map(Averager.offered, chosen))

    def hears(self, holds: Holds) -> bool:
        return any(holds(averager.hooks.params) for averager in hooked)

    def is_busy(self) -> bool:
        return backward.current() is not None

    def contexts_on_accelerators(self, holds: Holds) -> set[CommContext]:
        chosen = (a for a in hooked if holds(a.hooks.params) and not a.params.on_cpu)
        return {averager.reducer.channel.context for averager in chosen if averager.reducer}

    def before_new_wrapper(self, params: set[int]) -> None:
        claims.make_way_for_wrapper(params)

    def before_forward(self, syncs: bool) -> None:
        backward.recover()
        if syncs and (running := backward.current()) is not None:
            running.make_way()


TAKEOVER = _AllAveragers()
