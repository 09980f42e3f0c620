"""How far a run is from the plain one at each step, on the rank and optimizer where it is worst."""

import itertools
import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .records import Run

_TOLERANCE = 1e-3  # torch's own fp32 norm of a large tensor is not much better
_FLOAT_EPSILON = torch.finfo(torch.float32).eps
_MARGIN = 10  # by which one sample of noise may exceed another


@dataclass
class Series:
    """Relative differences, from step 1 on, and how much plain rounding allows."""

    gaps: list[float] = field(default_factory=list)
    allowed: list[float] = field(default_factory=list)

    def add(self, pairs: list[tuple[float, float]]) -> None:
        gap, allowed = max(pairs, key=lambda pair: pair[0] / pair[1])
        self.gaps.append(gap)
        self.allowed.append(allowed)

    def parts_at(self, noise: "Series | None" = None) -> int | None:
        """The first step that neither rounding explains, nor what ``noise`` has reached by then."""
        reached = itertools.accumulate(noise.gaps, max) if noise else ()
        limits = zip(self.gaps, self.allowed, itertools.chain(reached, itertools.repeat(0.0)))
        beyond = (gap > max(allowed, _MARGIN * most) for gap, allowed, most in limits)
        return next(itertools.compress(itertools.count(1), beyond), None)


@dataclass
class Gaps:
    norms: Series  # of the gradients, over the plain run's
    weights: Series  # over the distance that the plain run's have moved
    same_start: bool

    @property
    def largest(self) -> float:
        return max(self.norms.gaps + self.weights.gaps)

    def parts_at(self, noise: "Gaps | None" = None) -> int | None:
        norms = self.norms.parts_at(noise.norms if noise else None)
        weights = self.weights.parts_at(noise.weights if noise else None)
        return min(filter(None, [norms, weights]), default=None)


def measure(plain: Run, other: Run) -> Gaps:
    """A step that only one of them took is infinitely far."""
    gaps = Gaps(Series(), Series(), same_start=True)
    places = sorted(plain.steps.keys() | other.steps.keys(), key=lambda place: place[2])
    for _, together in itertools.groupby(places, key=lambda place: place[2]):
        norms, weights = [], []
        for place in together:
            one, two = plain.steps.get(place), other.steps.get(place)
            if one is None or two is None:
                norms.append((math.inf, _TOLERANCE))
                weights.append((math.inf, _TOLERANCE))
                continue
            if one.start is not None and two.start is not None:
                gaps.same_start &= torch.equal(one.start, two.start)
            size = _length(one.norms.nan_to_num(0, 0, 0))
            norms.append((_over(one.norms, two.norms, size), max(_TOLERANCE, 2 * one.epsilon)))
            start = plain.steps[(*place[:2], 1)].start
            assert start is not None
            count = min(len(start), len(one.weights))  # a group may have been added
            last_bit = _FLOAT_EPSILON * _length(one.weights)
            moved = max(_length(one.weights[:count] - start[:count]), last_bit)
            allowed = _TOLERANCE + (last_bit / moved if moved else 0)
            weights.append((_over(one.weights, two.weights, moved), allowed))
        gaps.norms.add(norms)
        gaps.weights.add(weights)
    return gaps


def _length(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values))


def _over(one: Tensor, two: Tensor, scale: float) -> float:
    """Overflows in the same places are no difference, as GradScaler has them on purpose."""
    if not torch.equal(finite := one.isfinite(), two.isfinite()):
        return math.inf
    distance = _length((one - two)[finite])
    return distance and (distance / scale if scale else math.inf)
