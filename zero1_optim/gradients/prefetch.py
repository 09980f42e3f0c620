"""Whole gradients for a loop that reads them at every step, as ``clip_grad_value_`` does.

A fetch goes through the host, one tensor at a time. So the gradients that any rank has fetched in
two steps in a row are all-gathered on the device when backward ends, for as long as that goes on.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ..comm.all_gather import Gather
from ..comm.peer_channel import PeerChannel
from ..layout.parameters import Layout

_MOST_ROUNDS = 256


class Prefetcher:
    """A loop that accumulates reads after the last round of a step, so each has its own record."""

    def __init__(self) -> None:
        self._rounds = 0  # since the last step
        self._latest = -1
        self._records: dict[int, tuple[set[int], set[int]]] = {}  # read last time, and twice

    def expect(self, read: set[int]) -> set[int]:
        """Given what was read after the last round, what will be read after this one."""
        before, _ = self._records.get(self._latest, (set(), set()))
        self._records[self._latest] = read, read & before
        self._latest, self._rounds = self._rounds, min(self._rounds + 1, _MOST_ROUNDS)
        return self._records.get(self._latest, (set(), set()))[1]

    def note_step(self) -> None:
        self._rounds = 0


def all_gather(
    layout: Layout, channel: PeerChannel, parts: dict[int, Tensor], wanted: Iterable[int]
) -> dict[int, Tensor]:
    """Some gradients, whole and in row-major order. All ranks call this together."""
    params, plan = layout.params, layout.plan
    numbers = sorted({bucket.number for param in wanted for bucket, _ in plan.spans[param]})
    buckets = [plan.buckets[number] for number in numbers]
    wholes: dict[int, Tensor] = {}
    with torch.inference_mode(False), torch.no_grad():
        for param in {span.param: None for bucket in buckets for span in bucket.spans}:
            flat = params.locals[param].new_empty(plan.numels[param])
            wholes[param] = flat.view(params.shapes[param]).detach()
            for piece in layout.parts[param] if param in parts else ():
                flat[piece.start : piece.stop] = piece.within(parts[param])
        gather = Gather(layout, 2 * layout.bucket_bytes, wholes)
        for wave in layout.waves(buckets, 0 if layout.traits.ordered else math.inf):
            gather.share(wave, channel.on(layout.device(wave[0])))
        gather.finish_all()
    return {param: wholes[param] for param in wanted}
