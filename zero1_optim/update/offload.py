"""``offload_state=True``: the state lives in pinned host memory, and visits the device in a step.

The class runs where and as it would without offload, on a chunk of slots at a time. Scalars, such
as step counts, stay wherever the class keeps them. A step costs the time that the rank's state
takes to cross the link, and the device holds four chunks of it at most.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..comm.gather import Gather
from ..gradients.source import Source
from ..layout.options import Options
from ..layout.parameters import Layout, Parameters
from ..layout.plan import Bucket, part_numel
from .conveyor import Conveyor, chunk_numel, in_chunks, pinned
from .elementwise import Elementwise
from .masters import MASTER
from .reshard import map_value
from .slots import Slot
from .turns import in_turns
from .updater import State, Updater
from .whole_shard import WholeShard


def is_offloaded(options: Options, params: Parameters) -> bool:
    return any(options.state_device(device) != device for device in set(params.devices))


def _travels(tensor: Tensor) -> bool:
    return tensor.dim() > 0 and tensor.layout is torch.strided


class _Streaming(Updater):
    """Lends the class device copies of the state. Slots on the CPU need none."""

    def __init__(self, layout: Layout, *args: Any) -> None:
        self._conveyor = Conveyor()
        self._visiting: dict[Slot, State] = {}
        self._homes: dict[Slot, dict[int, tuple[Tensor, Tensor]]] = {}  # by the copy's id()
        own = sum(map(part_numel, layout.parts.values()))
        self._chunk_numel = chunk_numel(own, layout.bucket_bytes)
        super().__init__(layout, *args)
        self._bring_state_home()

    def _longest_slice(self, param: int) -> int | None:
        divisible = self.inner_class.elementwise or param in self._layout.plan.divisible
        if divisible and not self._params.locals[param].is_cpu:
            return self._chunk_numel
        return super()._longest_slice(param)

    def _bring_state_home(self) -> None:
        """What was loaded, or assigned by the loop, is not pinned yet."""
        for param in self._layout.parts:
            outer = self._params.tensors[param]
            entry = {} if outer.is_cpu else self._state.get(outer, {})
            for key, value in entry.items():
                if type(value) is not Tensor or not value.dim():
                    continue
                if value.is_sparse and self._longest_slice(param):
                    value = entry[key] = value.to_dense()
                if _travels(value) and not (value.is_cpu and value.is_pinned()):
                    home = pinned(value.shape, value.dtype).copy_(value)
                    if value.is_cpu:
                        value.data = home  # the same tensor, or it would count as replaced
                    else:
                        entry[key] = home

    def _streamed(self, chunks: list[list[Slot]]) -> contextlib.closing[Any]:
        self._bring_state_home()
        self._visiting, self._homes = {}, {}  # of a step that raised
        return contextlib.closing(self._conveyor.carry(chunks, self._fetch))  # type: ignore[type-var]

    def _chunks(self, slots: Iterable[Slot]) -> list[list[Slot]]:
        return in_chunks(slots, lambda slot: slot.tensor.numel(), self._chunk_numel)

    def _fetch(self, slots: list[Slot]) -> None:
        for slot in slots:
            if not slot.outer.is_cpu:
                self._visiting[slot] = self._uploaded(slot)

    def _uploaded(self, slot: Slot) -> State:
        homes, copies = self._homes.setdefault(slot, {}), dict[int, Tensor]()

        def upload(home: Tensor) -> Tensor:
            if not (_travels(home) and home.is_cpu):
                return home
            if id(home) not in copies:
                copy = copies[id(home)] = self._conveyor.upload(home, slot.outer.device)
                homes[id(copy)] = copy, home
            return copies[id(home)]

        # Every slice starts from the state as it was before this step.
        before = self._before.setdefault(slot.piece.param, dict(self._state.get(slot.outer, {})))
        entry = before if slot.whole else {key: slot.borrow(v) for key, v in before.items()}
        return {key: map_value(value, upload) for key, value in entry.items()}

    def _lend_all(self, slots: list[Slot]) -> dict[Slot, State]:
        for slot in slots:
            entry = {k: v for k, v in self._visiting.get(slot, {}).items() if k != MASTER}
            if entry:
                self.inner.state[slot.tensor] = entry
        return super()._lend_all([slot for slot in slots if slot.outer.is_cpu])

    def _master(self, slot: Slot) -> tuple[Tensor, bool]:
        if slot.outer.is_cpu:
            return super()._master(slot)
        entry = self._visiting[slot]
        existed = MASTER in entry
        if not existed:
            entry[MASTER] = slot.placeholder.new_empty(slot.placeholder.shape)
        return entry[MASTER], existed

    def _collect_all(self, slots: list[Slot], lent: dict[Slot, State]) -> None:
        super()._collect_all(slots, lent)
        for slot in slots:
            if not slot.outer.is_cpu:
                masters = {k: v for k, v in self._visiting.pop(slot).items() if k == MASTER}
                self._send_home(slot, {**self.inner.state.get(slot.tensor, {}), **masters})

    def _send_home(self, slot: Slot, result: State) -> None:
        homes, sent = self._homes.pop(slot), dict[int, Tensor]()

        def download(tensor: Tensor) -> Tensor:
            if tensor.is_cpu or not _travels(tensor):
                return tensor
            if id(tensor) not in sent:
                _, home = homes.get(id(tensor), (None, None))
                if home is None or (home.shape, home.dtype) != (tensor.shape, tensor.dtype):
                    home = pinned(tensor.shape, tensor.dtype)
                sent[id(tensor)] = self._conveyor.download(home, tensor.detach())
            return sent[id(tensor)]

        if slot.whole:
            if result or slot.outer in self._state:
                self._state[slot.outer] = {k: map_value(v, download) for k, v in result.items()}
            return
        for key, value in result.items():
            entry = self._state[slot.outer]
            if not (isinstance(value, Tensor) and value.shape == slot.tensor.shape):
                entry[key] = value
                continue
            if not isinstance(entry.get(key), Tensor):
                entry[key] = pinned(self._layout.part_shape(slot.piece.param), value.dtype)
            self._conveyor.download(slot.cut(entry[key]), value)


class OffloadedElementwise(_Streaming, Elementwise):
    def update_all(
        self, waves: Iterable[list[Bucket]], source: Source, gather: Gather
    ) -> Iterator[list[Bucket]]:
        buckets = [bucket for wave in waves for bucket in wave]
        due: dict[Slot, int] = {}  # the first bucket that waits for each slot
        for index, bucket in enumerate(buckets):
            for slot in self._by_bucket.get(bucket.number, ()):
                if source.stepping[slot.piece.param] and not slot.outer.is_cpu:
                    due.setdefault(slot, index)
        chunks, sent = self._chunks(due), 0
        ends = [due[chunk[0]] for chunk in chunks[1:]] + [len(buckets)]
        with self._streamed(chunks) as arriving:
            for chunk, end in zip(arriving, ends):
                self._update_slots(chunk, source, gather)
                if ready := buckets[sent:end]:
                    self.update(ready, source, gather)  # the slots on the CPU
                    yield ready
                sent = end
        if ready := buckets[sent:]:
            self.update(ready, source, gather)
            yield ready


class OffloadedWholeShard(_Streaming, WholeShard):
    """A class that cannot take its step in turns has all of the rank's state on the device."""

    def _run_shard(
        self,
        action: Callable[[], Any],
        updated: list[bool],
        source: Source,
        gather: Gather,
        is_step: bool,
    ) -> Any:
        if not (is_step and self._may_take_turns()):
            with self._streamed([self._slots]) as arriving:
                results = [
                    self._run_slots(slots, action, updated, source, gather) for slots in arriving
                ]
            return results[0]
        chunks = self._chunks(slot for slot in self._slots if updated[slot.piece.param]) or [[]]
        own = self._params.left_out()
        turns = [[s.tensor for s in chunk] + own * (chunk is chunks[0]) for chunk in chunks]
        positions = [list(each) for each in self._positions]
        narrowing: Any = in_turns(self.inner.param_groups, turns)
        try:
            with self._streamed(chunks) as arriving, contextlib.closing(narrowing):
                for chunk, kept in zip(arriving, narrowing, strict=True):
                    for now, whole, places in zip(self._positions, positions, kept):
                        now[:] = [whole[at] for at in places]
                    self._run_slots(chunk, action, updated, source, gather)
        finally:
            for now, whole in zip(self._positions, positions):
                now[:] = whole
        return None

    def _may_take_turns(self) -> bool:
        groups = self._params.groups
        pairs = zip(groups, self._positions)
        lists = any(self.inner_class.cut_lists(group, at) for group, at in pairs)
        return not (lists or self.keywords) and self.inner_class.steps_in_turns(groups)
