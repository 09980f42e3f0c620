"""Decides, for each backward pass, who averages which of an optimizer's gradients."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import _torch
from ..comm.gate import Point
from ..comm.monitor import name_ranks
from ..comm.team import in_order
from ..layout.options import Options
from ..layout.parameters import Parameters
from . import ddp
from .backward import Backward, lock
from .ddp import Intent
from .hooks import Hooks
from .pace import Pace
from .reductions import AllReduce, ReduceScatter
from .round import Reducer, Round, finish
from .stand_in import ShardedGradient, aten, fetch, plain, shortcut, unfetched
from .store import UNFINISHED
from .tied_embeddings import TiedEmbeddings


class Owner(Protocol):
    """The engine, as its averager sees it."""

    number: int

    @property
    def params(self) -> Parameters: ...

    def has_peers(self) -> bool: ...

    def prepare(self) -> None: ...

    def notify_join(self) -> None: ...

    def retire(self) -> None: ...


_averagers: list["Averager"] = []


def collect_garbage_optimizers() -> None:
    """One in a reference cycle would go on averaging until each rank happened to collect it."""
    if any(averager.reducer is not None for averager in _averagers):
        gc.collect()


def _taking() -> set[int]:
    explicit = [a for a in _averagers if a.options.grad_sync in ("reduce_scatter", "all_reduce")]
    return set().union(*(averager.hooks.params for averager in explicit))


def _meet_before_rebuild(wrapper: ddp.Wrapper) -> None:
    """DDP is about to wait for a broadcast in a call that blocks other threads' use of CUDA.

    A peer that is still reading this rank's state, as after the first step, would get no answer.
    """
    Backward.settle()
    teams = {
        averager.reducer.transports.team
        for averager in _averagers
        if averager.reducer is not None
        and not averager.reducer.store.layout.on_cpu
        and not wrapper.covered.isdisjoint(averager.hooks.params)
    }
    for team in in_order(teams):
        team.gate.meet(Point.DDP_REBUILD)


class Averager:
    def __init__(self, owner: Owner, options: Options) -> None:
        self.options = options
        self.hooks = Hooks(self)
        self.reducer: Reducer | None = None
        self.round: Round | None = None
        self.broken: Round | None = None  # of a backward that raised, until it is drained
        self.no_sync = 0
        self.dropped = False
        self._owner = owner
        self._tied = TiedEmbeddings()
        self._backward: Backward | None = None
        self._wrappers: list[tuple[ddp.Wrapper, Intent]] = []
        self._suspect = False
        # Parameters by id(): touched in this pass; averaged since the last step; touched since.
        self._touched: set[int] = set()
        self._settled: set[int] = set()  # averaged in this pass
        self._averaged: set[int] = set()
        self._local: set[int] = set()

    # Which optimizer hears a parameter. That changes only at points which all ranks share, never
    # when a garbage collector runs.

    def claim(self) -> None:
        """Takes over the hooks of all the owner's parameters."""
        params = self._owner.params
        if self in _averagers and self.hooks.params.keys() == params.numbers.keys():
            return
        with lock:
            if self not in _averagers:
                _averagers.append(self)
                ddp.watch(_taking, collect_garbage_optimizers, _meet_before_rebuild)
            for key in self.hooks.params.keys() - params.numbers.keys():
                self.hooks.remove(key)
            new = [p for p in params.tensors if id(p) not in self.hooks.params]
            _make_plain(new)
            for param in new:
                for other in list(_averagers):
                    if id(param) in other.hooks.params:
                        other._hand_over(param, self)
                        break
                else:
                    self.hooks.add(param)
        _sweep()

    @_torch.never_compile_callback
    def drop(self) -> None:
        """The optimizer is garbage. Safe to call from a finalizer."""
        self.dropped = True
        if self in _averagers:
            _sweep()
        else:
            self._owner.retire()

    def detach(self) -> None:
        if self not in _averagers:  # a finalizer must not wait for the lock
            return
        with lock:
            _averagers.remove(self)
            for key, param in list(self.hooks.params.items()):
                heirs = [a for a in _averagers if key in a._owner.params.numbers]
                if heirs:
                    self._hand_over(param, heirs[-1])
                else:
                    self.hooks.remove(key)
            if not _averagers:
                ddp.unwatch()

    def _hand_over(self, param: Tensor, heir: "Averager") -> None:
        self.hooks.remove(id(param))
        heir.hooks.add(param)
        for mine, theirs in ((self._averaged, heir._averaged), (self._local, heir._local)):
            theirs.discard(id(param))
            theirs.update(mine & {id(param)})

    def _needed(self) -> bool:
        """Whether a dropped optimizer must go on averaging, for another that has yet to step."""
        return self._backward is not None or any(
            not other.dropped
            and not other._owner.params.numbers.keys().isdisjoint(self.hooks.params)
            for other in _averagers
        )

    # Hooks.

    @_torch.never_compile_callback
    def before_accumulate(self, param: Tensor, gradients: Any) -> None:
        if self._backward is None or self._backward.callback() is None:
            self._join_pass(param)
        grad = param.grad
        if type(grad) is ShardedGradient:  # the round has noted its share; autograd starts anew
            param.grad = None if grad.gradient.unfinished else plain(grad)
            if self.round is not None:
                self.round.note_if_late(self.round.params.numbers.get(id(param), -1))

    @_torch.never_compile_callback
    def after_accumulate(self, param: Tensor) -> None:
        if self._backward is None or self._backward.callback() is None:
            if not self._owner.has_peers():
                return
            self._join_pass(param)
        key, round_ = id(param), self.round
        self._touched.add(key)
        if round_ is None:
            return
        missing = round_.countdown.get(key)
        if missing and len(missing) > 1:
            return missing.discard(key)
        with lock:
            try:
                round_.arrive(round_.params.numbers.get(key, -1), param)
            except BaseException:
                with round_.reducer.transports.team.watch.together("a backward pass"):
                    raise

    @_torch.never_compile  # compiled autograd inlines the hooks
    def _join_pass(self, param: Tensor) -> None:
        with lock:
            if self._backward is None or self._backward.callback() is None:
                self._begin(param)
            self._touched.add(id(param))

    # A backward pass.

    def _begin(self, first: Tensor) -> None:
        backward = Backward.running()
        self.check_finished()
        self._backward, self._settled = backward, set()
        backward.participants.append(self)
        self._tied.begin(self.hooks.params, self.hooks)
        if self.reducer is None and not self.no_sync:
            self._owner.prepare()  # connecting also finds the wrappers that were made by copying
        self._wrappers = [(w, w.intent) for w in ddp.wrappers(self.hooks.params)]
        intents = {intent for _, intent in self._wrappers}
        ours, held = self._divide(self._wrappers)
        if ours and _torch.in_compiled_autograd():
            raise RuntimeError(
                "compiled autograd does not tell when backward ends, so ShardedOptimizer cannot "
                "average the gradients. Switch off torch._dynamo.config.compiled_autograd, or let "
                'DistributedDataParallel average them and pass grad_sync="external"'
            )
        _make_plain([p for key, p in self.hooks.params.items() if key not in ours or key in held])
        if not ours and Intent.DDP not in intents:
            return
        self._owner.prepare()
        if self.reducer is None:
            return
        team = self.reducer.transports.team
        self._check_wrappers(team.watch.ranks)
        self._owner.notify_join()
        if ours:
            self.hooks.hold_nodes(first)
            self.round = self._open(*self._divide(self._wrappers))
        number = self._owner.params.numbers.get(id(first), -1)
        backward.announce(team, self._owner.number, self, number)

    def forecast(self) -> tuple[Reducer | None, bytes]:
        """On an accelerator, which of the parameters that we will average this pass reaches."""
        if self.reducer is None or self.reducer.store.layout.on_cpu:
            return None, b""
        ours, _ = self._divide([(w, w.intent) for w in ddp.wrappers(self.hooks.params)])
        keys = [key for key in self._owner.params.numbers if key in ours]
        return (self.reducer, self.hooks.reached(keys)) if keys else (None, b"")

    def _divide(self, wrappers: list[tuple[ddp.Wrapper, Intent]]) -> tuple[set[int], set[int]]:
        """The parameters that we average in this pass, and those of them that DDP may write to."""
        intents = {intent for _, intent in wrappers}
        if self.no_sync or self.options.grad_sync == "external" or intents == {Intent.LOCAL}:
            return set(), set()
        ours, held = set(self.hooks.params), set[int]()
        for wrapper, intent in wrappers:
            if intent is Intent.UNKNOWN:  # averaging again after DDP is harmless
                held |= wrapper.covered
            elif intent is not Intent.TAKEN:
                ours -= wrapper.covered
        params = self.hooks.params
        if not any(params[key].requires_grad for key in ours):
            return set(), set()
        return ours, held & ours

    def _open(self, ours: set[int], held: set[int], following: bool = False) -> Round:
        assert self.reducer is not None
        numbers = self.reducer.store.layout.params.numbers
        kind = AllReduce if self.options.grad_sync == "all_reduce" else ReduceScatter
        return kind(self.reducer, {numbers[k] for k in ours}, {numbers[k] for k in held}, following)

    def finish_round(self, following: bool = False) -> None:
        """Averages outside a backward pass. All ranks call this together."""
        with self.ending_round(following) as round_:
            finish([round_])

    @contextlib.contextmanager
    def ending_round(self, following: bool) -> Iterator[Round]:
        """The round to finish: this pass's, or one that this rank's own pass had no share in."""
        round_, self.round = self.round, None
        if round_ is None:
            ours = set() if following else set(self.hooks.params)
            for wrapper in ddp.wrappers(ours) if Backward.current else ():
                ours -= wrapper.covered if wrapper.intent is Intent.DDP else set()
            round_ = self._open(ours, set(), following)
            round_.start(Pace())
        yield round_
        tensors = round_.params.tensors
        self._note_averaged({id(tensors[param]) for param in round_.ours})

    def backward_ended(self, failed: bool) -> None:
        self._tied.end()
        for wrapper, intent in self._wrappers:
            if not wrapper.covered.isdisjoint(self._touched):
                wrapper.backward_ended()
                if intent is Intent.DDP:
                    self._note_averaged(wrapper.covered)
        self._local |= self._touched - self._settled
        if self.round is not None:
            self.broken, self.round, self._suspect = self.round, None, True
        self._backward, self._wrappers, self._touched = None, [], set()
        _sweep()

    def _note_averaged(self, keys: set[int] | frozenset[int]) -> None:
        self._averaged |= keys
        self._local -= keys
        self._settled |= keys

    def broken_round(self) -> Round:
        """The round of a pass that raised, or an empty one if that pass did not get this far."""
        if self.broken is None:
            self.broken = self._open(set(), set())
            self.broken.start(Pace())
        return self.broken

    def check_finished(self) -> None:
        """Gradients that had left when backward raised are gone, so the user must zero them."""
        if self._suspect:
            for number, param in enumerate(self._owner.params.tensors):
                gradient = unfetched(param.grad)
                if gradient is not None and gradient.unfinished:
                    label = self._owner.params.label(number)
                    raise RuntimeError(f"the gradient of {label} {UNFINISHED}")
            self._suspect = False

    def _check_wrappers(self, ranks: list[int]) -> None:
        params = self._owner.params
        external = self.options.grad_sync == "external"
        for wrapper, _ in self._wrappers:
            if set(wrapper.ranks) != set(ranks) and not (
                external and set(wrapper.ranks) > set(ranks)
            ):
                raise ValueError(
                    f"DistributedDataParallel averages over {name_ranks(wrapper.ranks)} but the "
                    f"optimizer is sharded over {name_ranks(ranks)}; give both the same "
                    'process_group, or pass grad_sync="external" to shard within part of DDP\'s'
                )
            for key in wrapper.ignored & params.numbers.keys():
                if params.tensors[params.numbers[key]].requires_grad:
                    raise ValueError(
                        f"DistributedDataParallel was told to ignore "
                        f"{params.label(params.numbers[key])}, so it may differ between ranks, "
                        "which a sharded parameter cannot; give it to a plain optimizer"
                    )

    # A step.

    def unaveraged(self, grads: list[Tensor | None]) -> bool:
        """Whether a gradient was assigned without a backward pass, or is left from no_sync."""
        if self.options.grad_sync == "external":
            return False
        swapped = self.hooks.swapped()
        if swapped is not None:
            raise RuntimeError(
                f"{self._owner.params.label(self._owner.params.numbers[id(swapped)])} has lost its "
                "gradient hooks to torch.utils.swap_tensors; convert or load the model before "
                "building the optimizer"
            )
        numbers = self._owner.params.numbers
        doubtful = {type(grads[numbers[key]]) for key in numbers.keys() - self._averaged}
        assigned = bool(doubtful - {type(None), ShardedGradient})
        return assigned or any(grads[numbers[k]] is not None for k in self._local & numbers.keys())

    def stepped(self) -> None:
        self._averaged.clear()
        self._local.clear()

    def describe(self) -> str:
        """The mode in force."""
        mode = self.options.grad_sync
        wrappers = ddp.wrappers(self.hooks.params)
        if mode == "external" or not wrappers:
            return "reduce_scatter" if mode == "auto" else mode
        obstacles = [wrapper.obstacle(_taking()) for wrapper in wrappers]
        if mode != "auto" and not any(obstacles):
            return f"{mode}, in place of DistributedDataParallel"
        return "external, by DistributedDataParallel"


@shortcut(aten.add_.Tensor, aten.add.Tensor)
def _accumulate(func: Any, grad: Tensor, addend: Any, **options: Any) -> Any:
    """Autograd is adding to a stand-in. Does what `before_accumulate` will do from now on.

    A hook on every parameter would cost each pass, though most loops clear their gradients.
    """
    param = getattr(_torch.running_node(), "variable", None)
    averager = next((a for a in _averagers if id(param) in a.hooks.params), None)
    if averager is None or param is None or param.grad is not grad or options:
        return NotImplemented
    averager.hooks.add_before(param)
    with torch.set_grad_enabled(func is aten.add.Tensor):  # which autograd uses under create_graph
        averager.before_accumulate(param, None)
    total = torch.zeros_like(param, dtype=grad.dtype) if param.grad is None else param.grad
    param.grad = total = func(total, addend)
    return grad if func is aten.add_.Tensor else total


def _make_plain(params: list[Tensor]) -> None:
    sharded = [p for p in params if type(p.grad) is ShardedGradient]
    fetch(p.grad for p in sharded)
    for param in sharded:
        assert param.grad is not None
        param.grad = plain(param.grad)


def _sweep() -> None:
    # A finalizer may run on a worker that the lock's holder is waiting for.
    if any(averager.dropped for averager in _averagers) and lock.acquire(blocking=False):
        try:
            for averager in list(_averagers):
                if averager.dropped and averager in _averagers and not averager._needed():
                    averager._owner.retire()
        finally:
            lock.release()
