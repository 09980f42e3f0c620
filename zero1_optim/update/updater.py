"""The user's optimizer, run on the pieces that this rank owns.

The state has one entry for each parameter's part. The inner optimizer borrows views of it for one
call, and keeps none.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _torch
from ..comm.channel import Channel
from ..comm.gather import Gather
from ..gradients.source import Source
from ..layout.options import Options
from ..layout.parameters import Layout, hyperparameters
from ..layout.plan import Bucket
from .inner import InnerClass
from .masters import MASTER, Pairs, copy_all, take_up_edits
from .runs import CPU_SLICE_NUMEL, State
from .slots import Slot, make_slots, own_ranges


class Updater:
    """A step is `begin`, then `update_all`, and then `end`."""

    def __init__(
        self,
        layout: Layout,
        inner_class: InnerClass,
        options: Options,
        state: State,
        channel: Channel | None,
    ) -> None:
        self.inner_class, self._channel = inner_class, channel
        self._update_dtype = options.update_dtype
        self._layout, self._params, self._state = layout, layout.params, state
        self._by_bucket: dict[int, list[Slot]] = defaultdict(list)
        self._slots: list[Slot] = []
        for param in layout.parts:
            for slot, buckets in make_slots(layout, param, options, self._longest_slice(param)):
                self._slots.append(slot)
                for bucket in buckets:
                    self._by_bucket[bucket].append(slot)
        self.inner = self._build()
        for slot in self._slots:
            if slot.tensor is not slot.outer:
                slot.tensor.data = slot.placeholder
        self._groups = list(self.inner.param_groups)
        self._step = _torch.bare_step(self.inner)
        self.keywords: dict[str, Any] = {}  # of the running step
        self.whole_state: State = {}  # has the entries of the parameters that are left out
        self._turn = 0
        self._before: dict[int, State] = {}
        fresh = [slot for slot in self._slots if not state.get(slot.outer)]
        for slot in fresh:  # Adagrad makes its state in its constructor
            if self.inner.state.get(slot.tensor):
                self._collect(slot, {})
        self._forget_lent()

    def _build(self) -> Optimizer:
        """Makes the inner optimizer over the slots."""
        raise NotImplementedError

    def _longest_slice(self, param: int) -> int | None:
        params = self._params
        fused = params.groups[params.group_of[param]].get("fused")  # makes one pass
        sliced = param in self._layout.plan.divisible and params.locals[param].is_cpu
        return CPU_SLICE_NUMEL if sliced and not fused else None

    def begin(self, source: Source, gather: Gather) -> None:
        self._turn += 1
        self._before = {}
        for outer, inner in zip(self._params.groups, self._groups):
            inner.update(hyperparameters(outer))

    def update_all(
        self, waves: Iterable[list[Bucket]], source: Source, gather: Gather
    ) -> Iterator[list[Bucket]]:
        """Yields each wave of buckets once it may be sent."""
        for wave in waves:
            self.update(wave, source, gather)
            yield wave

    def update(self, buckets: list[Bucket], source: Source, gather: Gather) -> None:
        """Brings this rank's shard of some buckets up to date, before they are sent."""

    def state_replaced(self) -> None:
        """Forgets whatever was kept of the old state."""

    def end(self) -> None:
        self._before = {}  # or it would keep alive what the loop replaces or moves

    @contextlib.contextmanager
    def _with_unsharded(self) -> Iterator[None]:
        """Lends the inner optimizer the state of the parameters that are each rank's own."""
        own, state = self._params.left_out(), self.whole_state
        self.inner.state.update({param: state[param] for param in own if param in state})
        yield
        state.update({p: self.inner.state.pop(p) for p in own if p in self.inner.state})

    def _run(
        self,
        slots: list[Slot],
        idle: list[Slot],
        grads: Sequence[Tensor | None],
        gather: Gather,
        action: Callable[[], Any],
    ) -> Any:
        """Lends the slots their weights, gradients and state for one call. Idle ones get state."""
        lent = self._lend_all(slots + idle)
        for slot in idle:
            lent.pop(slot, None)
        targets = own_ranges(slots, gather)
        homes = self._masters(slots, targets)
        for slot, home, grad in zip(slots, homes, grads):
            slot.tensor.data = home
            slot.tensor.grad = grad
        result = action()
        self._bring_back(slots, homes)
        copy_all([(target, home) for target, home in zip(targets, homes) if target is not home])
        self._collect_all(slots + idle, lent)
        for slot in slots:
            slot.tensor.grad, slot.tensor.data, slot.updated = None, slot.placeholder, self._turn
        self._forget_lent()
        return result

    def _lend_all(self, slots: list[Slot]) -> dict[Slot, State]:
        # Hashing a tensor is a call in Python, so entries are looked up by id.
        entries = {id(key): entry for key, entry in self._state.items()} if slots else {}
        lent = {}
        for slot in slots:
            if slot.whole and not slot.mastered:
                lent[slot] = entry = entries.get(id(slot.outer), {})
                if entry:  # a class may ask whether the parameter has an entry
                    self.inner.state[slot.tensor] = entry
            else:
                lent[slot] = self._lend(slot)
        return lent

    def _collect_all(self, slots: list[Slot], lent: dict[Slot, State]) -> None:
        results = {id(key): entry for key, entry in self.inner.state.items()}
        for slot, given in lent.items():
            entry = results.get(id(slot.tensor))
            if entry is not given and (entry or given):
                self._collect(slot, given)

    def _bring_back(self, slots: list[Slot], homes: list[Tensor]) -> None:
        """Some classes assign to ``p.data``, and may keep the old tensor in their state."""
        pairs = zip(homes, [slot.tensor for slot in slots])
        moved = [(home, new) for home, new in pairs if new.data_ptr() != home.data_ptr()]
        for home, new in moved:
            entry: Any = self.inner.state.get(new)
            for key, value in entry.items() if isinstance(entry, dict) else ():
                if type(value) is Tensor and _torch.share_memory(value, home):
                    entry[key] = value.clone()
        copy_all(moved)

    def _masters(self, slots: list[Slot], weights: list[Tensor]) -> list[Tensor]:
        """What the class updates for each slot: its master, brought up to date, or the weights."""
        homes = list(weights)
        old: Pairs = []
        new: Pairs = []
        for index, slot in enumerate(slots):
            if slot.mastered:
                homes[index], existed = self._master(slot)
                (old if existed else new).append((homes[index], weights[index]))
        take_up_edits(old)
        copy_all(new)
        return homes

    def _master(self, slot: Slot) -> tuple[Tensor, bool]:
        """With whether it has its values already."""
        state, param = self._state[slot.outer], slot.piece.param
        if MASTER not in state:
            state[MASTER] = slot.placeholder.new_empty(self._layout.part_shape(param))
        master = state[MASTER] if slot.whole else slot.cut(state[MASTER])
        return master, MASTER in self._before[param]

    def _lend(self, slot: Slot) -> State:
        """A slice's state, or that of a whole tensor without its master."""
        # Every slice starts from the state as it was before this step.
        before = self._before.setdefault(slot.piece.param, dict(self._state[slot.outer]))
        lent = dict(before)
        lent.pop(MASTER, None)
        if not slot.whole:
            lent = {key: slot.borrow(value) for key, value in lent.items()}
        if lent:
            self.inner.state[slot.tensor] = dict(lent)
        return lent

    def _collect(self, slot: Slot, lent: State) -> None:
        result, outer = self.inner.state[slot.tensor], slot.outer
        if slot.whole:
            if slot.mastered and MASTER in self._state[outer]:
                result[MASTER] = self._state[outer][MASTER]
            self._state[outer] = result
            return
        state = self._state[outer]
        for key, value in result.items():
            if not (isinstance(value, Tensor) and value.shape == slot.tensor.shape):
                state[key] = value
            elif value is not lent.get(key):
                if not isinstance(state.get(key), Tensor):
                    state[key] = value.new_empty(self._layout.part_shape(slot.piece.param))
                slot.cut(state[key]).copy_(value)

    def _forget_lent(self) -> None:
        self.inner.state.clear()


def gradients_of(slots: list[Slot], source: Source, copies: bool) -> list[Tensor]:
    """Each slot's gradient, in its shape and dtype, with any pending factor applied to a copy."""
    grads, casts = [], []
    scaled: dict[tuple[int, bool], tuple[Any, list[int]]] = {}
    for position, slot in enumerate(slots):
        grad, factor = source.piece(slot.piece, slot.whole)
        copied = grad.dtype is not slot.tensor.dtype
        if copied and not grad.is_sparse:
            casts.append((torch.empty_like(grad, dtype=slot.tensor.dtype), grad))
            grad = casts[-1][0]
        grads.append(grad.to(slot.tensor.dtype) if copied else grad)
        if isinstance(factor, Tensor) or factor != 1 or (copies and not grad.is_sparse):
            scaled.setdefault((id(factor), copied), (factor, []))[1].append(position)
    copy_all(casts)
    for (_, copied), (factor, positions) in scaled.items():
        chosen = [grads[position] for position in positions]
        if isinstance(factor, Tensor):  # of the same dtype, to stay with one kernel
            dtype = chosen[0].dtype.to_real()  # but a loss scale would underflow in fp16
            factor = factor.to(torch.float32 if dtype is torch.float16 else dtype)
        if copied:
            _torch.foreach_mul_(chosen, factor)
            continue
        for position, product in zip(positions, _torch.foreach_mul(chosen, factor)):
            grads[position] = product.to(grads[position].dtype)
    return grads


def extras(state: State) -> State:
    """What a class keeps in ``state`` beside the parameters' entries."""
    return {key: value for key, value in state.items() if not isinstance(key, Tensor)}
