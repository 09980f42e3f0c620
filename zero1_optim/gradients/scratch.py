"""Leaves in ``p.grad`` what the optimizer's class has done to the gradients in a step.

Many classes use them as scratch space, as ``_multi_tensor_sgd`` does for Nesterov, and some set
them to None. Under DDP the loop then finds that in ``p.grad``, and the next pass adds to it if
nothing is zeroed. No experiment can rule out such a write, so it is expected of any class that is
not torch's.

What the class leaves goes back into the shard, whose norms are shared anew. That costs two passes
over the shard, and no wait for the device. But a plain gradient cannot be mended when it is read.
So if any rank has one, the hosts wait to see whether it has changed, and if so all-gather it.
A tensor that the class assigns to ``p.grad`` is all-gathered too, and is plain.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from ..comm.control import Operation
from ..layout.parameters import Parameters
from .leftovers import Leftovers
from .prefetch import Prefetcher, all_gather
from .reducer import Reducer
from .stand_in import all_unfetched
from .step_gradients import StepGradients
from .store import Gradient


def is_used_by_sgd(params: Parameters) -> bool:
    """Weight decay and ``maximize`` make it work on copies. torch's other classes always do."""
    return any(
        group.get("nesterov")
        and not (group.get("weight_decay") or group.get("maximize") or group.get("fused"))
        and (not params.on_cpu if group.get("foreach") is None else group["foreach"])
        for group in params.groups
    )


class Scratch:
    def __init__(self, reducer: Reducer) -> None:
        self._store, self._channel = reducer.store, reducer.channel
        self._layout, self._kept = reducer.store.layout, reducer.store.kept
        self._prefetcher = Prefetcher()  # for a loop that reads gradients after each step

    def detach_products(self) -> None:
        """Before the handshake. What the loop has kept of ``p.grad / 2`` needs the old shard."""
        store, current = self._store, self._current()
        for param, spare in list(store.spares.items()):
            if spare.gradient is not current.get(param):
                del store.spares[param]
        store.fetch(g for g in store.alive() if g is not current.get(g.param) and not g.unfinished)

    @contextlib.contextmanager
    def lent(self, gradients: StepGradients, some_plain: bool) -> Iterator[None]:
        """Around the update. All ranks enter this together."""
        store, read = self._store, self._store.read_after_step
        leftovers, current = Leftovers(self._layout, gradients, store), self._current()
        plain, tensors = set(gradients.wholes), self._layout.params.locals
        gradients.homes = self._kept.homes(tensors)
        with store.rewriting():
            yield
            for param, gradient in current.items():
                if leftovers.had[param]:  # the class got it with its factor applied
                    gradient.factor, gradient.zero = 1.0, False
        written = leftovers.written() if some_plain else ()
        mine = plain, written, leftovers.assigned, leftovers.dropped, read
        plain, written, assigned, dropped, read = self._united(*mine)
        expected = {param for param in self._prefetcher.expect(read) if leftovers.had[param]}
        self._prefetcher.note_step()
        for param, whole in self._gathered(plain & written | expected, leftovers.old_part):
            if param in current:
                current[param].ahead = whole
                store.spares.pop(param, None)  # it would keep the whole gradient alive
            elif not self._channel.following:
                leftovers.write(param, whole)
        for param, whole in self._gathered(assigned - dropped, leftovers.new_part):
            leftovers.assign(param, whole)
        for param in dropped:
            tensors[param].grad = None
        for param in self._kept.note(leftovers.aliases, tensors):
            store.spares.pop(param, None)  # or it would come back after zero_grad()

    def _current(self) -> dict[int, Gradient]:
        """Those in ``p.grad`` that stand for the shard."""
        found = enumerate(all_unfetched(param.grad for param in self._layout.params.locals))
        return {param: g for param, g in found if g and g.store is self._store and g.param == param}

    def _united(self, *sets: Iterable[int]) -> list[set[int]]:
        """The union of each over the ranks."""
        count = len(self._layout.params)
        flags = bytearray(count * len(sets))
        for index, params in enumerate(sets):
            for param in params:
                flags[index * count + param] = 1
        shared = self._channel.bitwise_or(bytes(flags), Operation.STEP.value)
        return [
            set(itertools.compress(range(count), shared[index * count :]))
            for index in range(len(sets))
        ]

    def _gathered(
        self, wanted: set[int], part: Callable[[int], Tensor]
    ) -> Iterator[tuple[int, Tensor]]:
        """A bucket's worth at a time, as most are copied and freed."""
        layout = self._layout

        def first_bucket(param: int) -> list[int]:
            return [bucket.number for bucket, _ in layout.plan.spans[param][:1]]

        for _, found in itertools.groupby(sorted(sorted(wanted), key=first_bucket), first_bucket):
            params = list(found)
            parts = {param: part(param) for param in params if layout.parts.get(param)}
            yield from all_gather(layout, self._channel, parts, params).items()
