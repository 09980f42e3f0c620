"""Optimizer state between layouts: the plain format is the layout with a single owner.

A new plan and a checkpoint of another world size pose one problem: pieces have new owners. Each
rank works out which old parts overlap its own, and reads only those.
"""

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..comm.rpc import MAX_ITEMS
from ..layout.parameters import part_shape
from ..layout.plan import Piece, Plan
from ..update.values import Deferred, State, map_value

_BATCH_NUMEL = 1 << 22
_UNDIVIDED = "undivided tensor, version 1"  # the one key of a dict that a part has in its place

Read = Callable[[int, list[int]], Mapping[int, State]]  # a rank's state for some parameters


def reshard(
    source: Plan,
    read: Read,
    targets: Mapping[int, Sequence[Piece]],
    shapes: Sequence[torch.Size],
) -> Iterator[tuple[int, State]]:
    """Builds the state of the ``targets`` pieces from the parts that ``source`` describes.

    It reads a few parameters at a time, and only from ranks whose parts overlap the targets.
    The result shares no memory with what was read.
    """
    for batch in _batches(targets, source.numels):
        parts: dict[int, dict[int, list[Piece]]] = {}
        wanted = defaultdict(list)
        for param in batch:
            parts[param] = _overlapping(source.pieces(param), targets[param])
            for rank in parts[param]:
                wanted[rank].append(param)
        answers = {rank: dict(read(rank, params)) for rank, params in wanted.items()}
        for param in batch:
            found = [(ps, answers[rank].pop(param, {})) for rank, ps in parts[param].items()]
            if any(state for _, state in found):
                yield param, _join(param, found, targets[param], shapes[param])


def _batches(params: Iterable[int], numels: Sequence[int]) -> Iterator[list[int]]:
    batch: list[int] = []
    total = 0
    for param in params:
        if batch and (total + numels[param] > _BATCH_NUMEL or len(batch) == MAX_ITEMS):
            yield batch
            batch, total = [], 0
        batch.append(param)
        total += numels[param]
    if batch:
        yield batch


def _overlapping(pieces: list[Piece], targets: Sequence[Piece]) -> dict[int, list[Piece]]:
    by_rank = defaultdict(list)
    for piece in pieces:
        by_rank[piece.rank].append(piece)
    return {
        rank: part
        for rank, part in by_rank.items()
        if len(by_rank) == 1
        or any(p.start < t.stop and t.start < p.stop for p in part for t in targets)
    }


def _join(
    param: int, found: list[tuple[list[Piece], State]], targets: Sequence[Piece], shape: torch.Size
) -> State:
    first_pieces, first = found[0]
    first_shape, target_shape = part_shape(first_pieces, shape), part_shape(targets, shape)
    if first_shape == shape == target_shape:
        return copy_value(first)
    if any(state.keys() != first.keys() for _, state in found):
        raise RuntimeError(
            f"the ranks that share parameter {param} hold different kinds of state for it; make "
            "any change to optimizer.state on all ranks"
        )

    def join(key: Any) -> Any:
        values = [state[key] for _, state in found]
        values = [value.read() if type(value) is Deferred else value for value in values]
        value = values[0]
        if not isinstance(value, Tensor) or value.dim() == 0 or value.shape != first_shape:
            value = copy_value(unwrapped(value))
            return value if target_shape == shape else wrapped(value)
        flat = torch.empty(target_shape.numel(), dtype=value.dtype, device="cpu")
        for (pieces, _), value in zip(found, values):
            part = value.detach().to_dense().reshape(-1)
            for piece, target in itertools.product(pieces, targets):
                start, stop = max(piece.start, target.start), min(piece.stop, target.stop)
                if start < stop:
                    _range(flat, target, start, stop).copy_(_range(part, piece, start, stop))
        return flat.view(target_shape)

    return {key: join(key) for key in first}


def _range(part: Tensor, piece: Piece, start: int, stop: int) -> Tensor:
    return part.narrow(0, piece.part_offset + start - piece.start, stop - start)


def wrapped(value: Any) -> Any:
    """Tells a tensor that has no value for each element from a part, whose shape it may have."""
    return {_UNDIVIDED: value} if isinstance(value, Tensor) and value.dim() else value


def unwrapped(value: Any) -> Any:
    return value.get(_UNDIVIDED, value) if type(value) is dict else value


def copy_value(value: Any) -> Any:
    def on_host(tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided:
            return copy.deepcopy(tensor)
        return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)

    return map_value(
        value, on_host, lambda v: v.read() if type(v) is Deferred else copy.deepcopy(v)
    )


def with_strides_of(param: Tensor, state: State) -> State:
    """Fused kernels assume that state is laid out like its parameter."""
    if param.is_contiguous():
        return state
    return {
        key: torch.empty_like(param, dtype=value.dtype, device=value.device).copy_(value)
        if type(value) is Tensor and value.shape == param.shape and not value.is_sparse
        else value
        for key, value in state.items()
    }
