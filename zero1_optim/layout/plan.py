"""Who owns what: a layout made from sizes alone, the same on every rank.

A *bucket* travels, a *shard* is a rank's part of a bucket, and a *piece* is a parameter's part of
a shard. A rank's pieces of one parameter, end to end, are its *part* of that parameter. Positions
count elements in row-major order, whatever the parameter's strides.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .traits import traits_of

ALIGNMENT = 8  # elements: 16 bytes in half precision, which vectorised kernels want


class Spec(NamedTuple):
    """What the plan knows of a parameter."""

    numel: int
    itemsize: int
    kind: str = ""  # parameters share a bucket only if this is equal: their dtype and device
    trainable: bool = True
    on_cpu: bool = True
    group: int = 0
    divisible: bool = True  # whether it may be updated in slices
    work: float = 0  # the arithmetic of its update, where that does not follow from its size


class Span(NamedTuple):
    """The range of a parameter that a bucket carries, from ``offset`` in the bucket."""

    param: int
    start: int
    stop: int
    offset: int


class Piece(NamedTuple):
    """The range of a parameter that one rank owns in one bucket."""

    param: int
    rank: int
    start: int
    stop: int
    bucket: int
    part_offset: int  # where the piece starts in this rank's part of the parameter

    def within(self, part: Tensor) -> Tensor:
        """Its elements of its owner's flat part."""
        return part.narrow(0, self.part_offset, self.stop - self.start)


class Bucket(NamedTuple):
    """A slice of one large parameter, which travels with no copy, or small ones packed together."""

    number: int
    spans: tuple[Span, ...]
    numel: int  # without the padding that makes the shards equal
    shard_numel: int
    owner: int | None  # the one rank that owns the bucket; None if all own an equal shard

    def bounds(self, rank: int) -> tuple[int, int]:
        """Where a rank's shard lies in the bucket, padding left out."""
        if self.owner is not None:
            return (0, self.numel if rank == self.owner else 0)
        start = min(rank * self.shard_numel, self.numel)
        return start, min(start + self.shard_numel, self.numel)


@dataclass(frozen=True)
class Plan:
    world_size: int
    numels: tuple[int, ...]
    buckets: tuple[Bucket, ...]
    order: tuple[int, ...]  # a guess at the order in which backward completes the buckets
    divisible: frozenset[int] = frozenset()  # the parameters that may be updated in slices

    @cached_property
    def spans(self) -> list[list[tuple[Bucket, Span]]]:
        """For each parameter, the buckets that carry it, from its start to its end."""
        found: list[list[tuple[Bucket, Span]]] = [[] for _ in self.numels]
        for bucket in self.buckets:
            for span in bucket.spans:
                found[span.param].append((bucket, span))
        return found

    def pieces(self, param: int, rank: int | None = None) -> list[Piece]:
        """A parameter's pieces in order: all of them, or those of one rank."""
        pieces = []
        filled: Counter[int] = Counter()
        for bucket, span in self.spans[param]:
            ranks = _ranks(bucket, span)
            for owner in ranks if rank is None else [rank] if rank in ranks else []:
                low, high = bucket.bounds(owner)
                shift = span.start - span.offset
                start, stop = max(low + shift, span.start), min(high + shift, span.stop)
                stop = max(start, stop)
                pieces.append(Piece(param, owner, start, stop, bucket.number, filled[owner]))
                filled[owner] += stop - start
        return pieces

    def parts(self, rank: int) -> dict[int, list[Piece]]:
        """A rank's pieces, for each parameter that it has some of."""
        found = ((param, self.pieces(param, rank)) for param in range(len(self.numels)))
        return {param: pieces for param, pieces in found if pieces}


def part_numel(pieces: Iterable[Piece]) -> int:
    return sum(piece.stop - piece.start for piece in pieces)


def _ranks(bucket: Bucket, span: Span) -> range:
    if bucket.owner is not None or span.start == span.stop:
        # An empty parameter has an owner too, who keeps its step count.
        return range(bucket.owner or 0, (bucket.owner or 0) + 1)
    last = span.offset + span.stop - span.start - 1
    return range(span.offset // bucket.shard_numel, last // bucket.shard_numel + 1)


def make_plan(specs: Sequence[Spec], world_size: int, bucket_bytes: int) -> Plan:
    """Lays parameters out in buckets of at most ``bucket_bytes``, or of the least that aligns.

    Frozen parameters get buckets of their own: they cost nothing until they are unfrozen, and
    unfreezing needs no new plan.
    """
    owners = _assign(specs, world_size)
    lanes: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for param, spec in reversed(list(enumerate(specs))):
        lanes[spec.kind, spec.trainable, owners[param]].append(param)

    buckets: list[Bucket] = []
    for params in lanes.values():
        spec, owner = specs[params[0]], owners[params[0]]
        shards = world_size if owner is None else 1
        stride = shards * ALIGNMENT
        traits = traits_of(spec.on_cpu)
        limit = traits.bucket_bytes(bucket_bytes, world_size)
        capacity = max(limit // spec.itemsize // stride, 1) * stride
        solo = int(min(capacity // 2, traits.solo_bytes / spec.itemsize))
        first = len(buckets)
        for spans in _fill(params, specs, capacity, solo):
            numel = spans[-1].offset + spans[-1].stop - spans[-1].start
            shard_numel = -(-numel // stride) * ALIGNMENT
            buckets.append(Bucket(len(buckets), tuple(spans), numel, shard_numel, owner))
        if owner is None:
            buckets[first:] = _assign_round_robin(
                buckets[first:], world_size, traits.round_robin_bytes // spec.itemsize
            )

    numels = tuple(spec.numel for spec in specs)
    divisible = frozenset(param for param, spec in enumerate(specs) if spec.divisible)
    return Plan(world_size, numels, tuple(buckets), _guess_order(buckets, specs), divisible)


def whole_plan(numels: Sequence[int]) -> Plan:
    """The layout of a plain optimizer: one rank that owns every parameter."""
    buckets = (Bucket(i, (Span(i, 0, n, 0),), n, n, 0) for i, n in enumerate(numels))
    return Plan(1, tuple(numels), tuple(buckets), tuple(reversed(range(len(numels)))))


def _assign(specs: Sequence[Spec], world_size: int) -> list[int | None]:
    """An owner for each tensor that stays whole, largest first and frozen ones last.

    It goes to the rank whose share of the bytes, or of the arithmetic if larger, is then least.
    """
    owners: list[int | None] = [None] * len(specs)
    costs = np.array([[spec.numel * spec.itemsize, spec.work] for spec in specs], float)
    whole = [param for param, spec in enumerate(specs) if not spec.divisible]
    whole.sort(key=lambda param: (not specs[param].trainable, -costs[param, 0], -costs[param, 1]))
    totals = costs[whole].sum(0).clip(1) if whole else 1
    loads = np.zeros((world_size, 2))
    for param in whole:
        owners[param] = rank = int(((loads + costs[param]) / totals).max(1).argmin())
        loads[rank] += costs[param]
    return owners


def _fill(
    params: list[int], specs: Sequence[Spec], capacity: int, solo: int
) -> Iterator[list[Span]]:
    pack: list[Span] = []
    used = 0
    for param in params:
        numel = specs[param].numel
        if numel > solo:
            for start in range(0, numel, capacity):
                yield [Span(param, start, min(start + capacity, numel), 0)]
            continue
        if used + numel > capacity:
            yield pack
            pack, used = [], 0
        pack.append(Span(param, 0, numel, used))
        used += numel
    if pack:
        yield pack


def _assign_round_robin(buckets: list[Bucket], world_size: int, room: int) -> list[Bucket]:
    """Gives each rank one of every N unpacked buckets of one size, in place of N shards.

    The balance and the bytes stay the same, in 1/N of the messages, and a CPU pays for each. An
    owner receives a copy from every peer, and those must fit into ``room`` elements.
    """
    equal: dict[int, list[int]] = defaultdict(list)
    owners: dict[int, int] = {}
    for bucket in buckets:
        if len(bucket.spans) == 1 and 0 < bucket.numel * (world_size - 1) <= room:
            equal[bucket.numel].append(bucket.number)
            if len(equal[bucket.numel]) == world_size:
                owners.update(zip(equal.pop(bucket.numel), range(world_size)))
    return [bucket._replace(owner=owners.get(bucket.number)) for bucket in buckets]


def _guess_order(buckets: list[Bucket], specs: Sequence[Spec]) -> tuple[int, ...]:
    """Orders buckets by how deep in the model their earliest parameter seems to lie.

    A few groups (decay and no decay) each run through the whole model; many groups (a rate for
    each layer) follow one another. The guess serves the first backward only.
    """
    sizes = Counter(spec.group for spec in specs)
    seen: Counter[int] = Counter()
    depths = []
    for param, spec in enumerate(specs):
        depths.append(seen[spec.group] / sizes[spec.group] if len(sizes) <= 4 else param)
        seen[spec.group] += 1

    def lateness(bucket: Bucket) -> tuple[bool, float]:
        depth = min(depths[span.param] for span in bucket.spans)
        return not specs[bucket.spans[0].param].trainable, -depth

    return tuple(bucket.number for bucket in sorted(buckets, key=lateness))
