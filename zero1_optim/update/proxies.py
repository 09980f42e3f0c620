"""The parameters of the inner optimizer, each of which stands for some of a rank's part.

The loop may replace ``p.data`` at any time, so a proxy keeps no view of it. It has the right shape
and no memory, and is pointed at the weights, or at their master, for the length of one call.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..comm.all_gather import Gather
from ..layout.options import Options
from ..layout.parameters import Layout
from ..layout.plan import Piece, part_numel


@dataclass(eq=False, slots=True)
class ProxyParam:
    """A whole tensor, or a slice of a piece."""

    piece: Piece
    outer: Tensor  # the user's parameter
    whole: bool
    mastered: bool
    tensor: Tensor  # what the class gets: a parameter of ours, or `outer` itself
    placeholder: Tensor  # its data between steps: the right shape, and no memory
    updated: int = -1

    def cut(self, part: Tensor) -> Tensor:
        """This slice of a tensor that has a value for each element of the rank's part."""
        return self.piece.within(part.view(-1))

    def borrow(self, value: Any) -> Any:
        """What this slice's update gets for one entry of the part's state."""
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        if value.dim() == 0:  # a step count, which each slice's update advances
            return value.clone()
        return self.cut(value)


def own_ranges(proxies: list[ProxyParam], gather: Gather) -> list[Tensor]:
    """The weights that each proxy stands for."""
    pairs = zip(proxies, gather.all([proxy.piece.param for proxy in proxies]))
    return [data if s.whole else data.view(-1)[s.piece.start : s.piece.stop] for s, data in pairs]


def make_proxies(
    layout: Layout, param: int, options: Options, longest: int | None
) -> Iterator[tuple[ProxyParam, list[int]]]:
    """The proxies for this rank's part of a parameter, each with the buckets that it lies in."""
    params, pieces = layout.params, layout.parts[param]
    outer, shape = params.tensors[param], params.shapes[param]
    dtype = options.update_dtype(outer.dtype)
    nothing = torch.zeros((), dtype=dtype, device=outer.device)

    def proxy(piece: Piece, whole: bool) -> ProxyParam:
        placeholder = nothing.expand(shape if whole else (piece.stop - piece.start,))
        tensor = nn.Parameter(placeholder, dtype.is_floating_point or dtype.is_complex)
        vars(tensor).update(vars(outer))  # some classes read marks that users put on parameters
        return ProxyParam(piece, outer, whole, dtype != outer.dtype, tensor, placeholder)

    longest = longest or shape.numel()
    if part_numel(pieces) == shape.numel() <= longest:
        yield proxy(pieces[0]._replace(stop=shape.numel()), True), [p.bucket for p in pieces]
        return
    for piece in pieces:
        for start in range(piece.start, piece.stop, longest):
            stop, offset = min(start + longest, piece.stop), piece.part_offset + start - piece.start
            cut = piece._replace(start=start, stop=stop, part_offset=offset)
            yield proxy(cut, False), [piece.bucket]
