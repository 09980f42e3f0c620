"""The updater for torch's elementwise optimizers, which may be called on any slice at any time."""

import functools
import itertools
from collections import defaultdict

from torch import Tensor
from torch.optim import Optimizer

from ..comm.gather import Gather
from ..gradients.source import Source
from ..layout.parameters import hyperparameters
from ..layout.plan import Bucket
from .runs import Run
from .slots import Slot
from .updater import Updater, gradients_of


class Elementwise(Updater):
    def _build(self) -> Optimizer:
        self._stretches = {n: self._make_runs(n, slots) for n, slots in self._by_bucket.items()}
        members = self._grouped(self._slots)
        return self.inner_class.build([members[n] for n in range(len(self._params.groups))])

    def update(self, buckets: list[Bucket], source: Source, gather: Gather) -> None:
        """Updates what this step has not yet in some buckets."""
        runs: list[tuple[Run, Bucket]] = []
        slots: dict[Slot, None] = {}  # a whole tensor may lie in several of the buckets
        stepping = source.stepping
        for bucket in buckets:
            for run, members in self._stretches.get(bucket.number, ()):
                active = [s for s in members if stepping[s.piece.param] and s.updated != self._turn]
                if run is not None and len(active) == len(members) and run.adopt(self._state):
                    runs.append((run, bucket))
                else:
                    slots.update(dict.fromkeys(active))
        if slots:
            self._update_slots(list(slots), source, gather)
        for run, bucket in runs:  # last, as they work in the packed copy of the bucket
            self._update_run(run, source, gather.packed(bucket))

    def _update_slots(self, slots: list[Slot], source: Source, gather: Gather) -> None:
        self._select(self._grouped(slots))
        step = functools.partial(self._step, self.inner, **self.keywords)
        self._run(slots, [], gradients_of(slots, source, copies=False), gather, step)

    def end(self) -> None:
        super().end()
        if self._params.is_partial:
            numbers, members = self._params.numbers, {}
            for index, group in enumerate(self._params.groups):
                members[index] = [param for param in group["params"] if id(param) not in numbers]
                self._groups[index].update(hyperparameters(group))
            self._select(members)
            with self._with_unsharded():
                self._step(self.inner, **self.keywords)

    def state_replaced(self) -> None:
        for run, _ in itertools.chain(*self._stretches.values()):
            if run is not None:
                run.forget()

    def _grouped(self, slots: list[Slot]) -> dict[int, list[Tensor]]:
        members: dict[int, list[Tensor]] = defaultdict(list)
        for slot in slots:
            param = slot.piece.param
            members[self._params.group_of[param]] += [slot.tensor] * self._params.listed[param]
        return members

    def _select(self, members: dict[int, list[Tensor]]) -> None:
        """Only these groups take part in the next call, so its cost is not that of all."""
        for index, tensors in members.items():
            self._groups[index]["params"] = tensors
        self.inner.param_groups = [self._groups[index] for index in members]

    def _update_run(self, run: Run, source: Source, packed: Tensor) -> None:
        flat = packed.narrow(0, run.offset, run.numel)
        grad, factor = source.joined(run.pieces)
        grad = (grad if factor == 1 else grad * factor).to(flat.dtype)
        tensors: list[Tensor] = []
        for cut, state in run.lend():
            tensors.append(tensor := flat[cut])
            tensor.grad, self.inner.state[tensor] = grad[cut], state
        self._select({self._params.group_of[run.pieces[0].param]: tensors})
        self._step(self.inner, **self.keywords)
        run.collect([self.inner.state[tensor] for tensor in tensors], self._state)
        tensors.clear()
        self._forget_lent()

    def _make_runs(self, number: int, slots: list[Slot]) -> list[tuple[Run | None, list[Slot]]]:
        """A bucket's slots in stretches, each with the run that may stand for it."""
        params = self._params
        offsets = {span.param: span.offset for span in self._layout.plan.buckets[number].spans}
        if len(offsets) == 1 or self._layout.plan.buckets[number].owner is not None:
            return [(None, slots)]

        def group_if_joinable(slot: Slot) -> int | None:
            param = slot.piece.param
            simple = not slot.mastered and params.listed[param] == 1 and slot.outer.is_cpu
            entire = slot.tensor.shape == self._layout.part_shape(param)
            # The state of a 0-dim parameter cannot be told from a scalar.
            return params.group_of[param] if simple and entire and slot.tensor.dim() else None

        places = dict(zip(offsets, itertools.count()))  # an empty parameter shares its offset
        stretches: list[tuple[Run | None, list[Slot]]] = []
        ordered = sorted(slots, key=lambda slot: (places[slot.piece.param], slot.piece.start))
        for group, found in itertools.groupby(ordered, group_if_joinable):
            members, run = list(found), None
            if group is not None and sum(slot.tensor.numel() > 0 for slot in members) > 1:
                first = members[0].piece
                run = Run(
                    [slot.piece for slot in members],
                    [slot.outer for slot in members],
                    [slot.tensor.shape for slot in members],
                    offsets[first.param] + first.start,
                )
            stretches.append((run, members))
        return stretches
