"""Optimizer state between layouts: the plain format is the layout with a single owner."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..comm.rpc import MAX_ITEMS
from ..layout.options import Options
from ..layout.parameters import Groups, Parameters, hyperparameters, part_shape
from ..layout.plan import Piece, Plan
from .inner import Base, copy_scalar_attributes
from .masters import MASTER
from .updater import State

_BATCH_NUMEL = 1 << 22

Read = Callable[[int, list[int]], Mapping[int, State]]  # a rank's state for some parameters


class Deferred(NamedTuple):
    """Stands for a value in state that has been read, so that one at a time takes memory."""

    read: Callable[[], Any]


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
        return _copy(first)
    if any(state.keys() != first.keys() for _, state in found):
        raise RuntimeError(
            f"the ranks that share parameter {param} hold different kinds of state for it; make "
            "any change to optimizer.state on all ranks, and pass a barrier before saving it"
        )

    def join(key: Any) -> Any:
        values = [state[key] for _, state in found]
        values = [value.read() if type(value) is Deferred else value for value in values]
        value = values[0]
        if not isinstance(value, Tensor) or value.dim() == 0:
            return _copy(value)
        if value.shape != first_shape:
            raise ValueError(
                f"{key!r} of parameter {param} has shape {tuple(value.shape)}, not one value for "
                'each element, so it cannot be divided; use partition="tensors"'
            )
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


def _copy(value: Any) -> Any:
    if type(value) is Deferred:
        return value.read()
    if type(value) is Tensor and value.layout is torch.strided:
        return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copy, value))
    return copy.deepcopy(value)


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


class Loaded(NamedTuple):
    """State that has passed every check, ready to replace the current one."""

    state: State
    groups: Groups
    carrier: Optimizer  # holds whatever else the class restores


class PlainFormat:
    """Reads and writes the class's own state dicts, through its own code."""

    def __init__(self, base: Base, options: Options, groups: Groups, inner: Optimizer) -> None:
        self._base, self._options, self._groups = base, options, groups
        self._sketch, self._stand_ins = base.sketch(groups, options.update_dtype)
        copy_scalar_attributes(inner, self._sketch)

    def pack(self, state: State) -> dict[str, Any]:
        """A state dict from state that is keyed by parameter."""
        for group, sketched in zip(self._groups, self._sketch.param_groups):
            params = sketched["params"]
            sketched.clear()
            sketched.update(group, params=params)
        self._sketch.state.clear()
        for key, value in state.items():
            if not isinstance(key, Tensor):
                self._sketch.state[key] = value
            elif key in self._stand_ins:
                self._sketch.state[self._stand_ins[key]] = value
        return self._sketch.state_dict()

    def match(self, state_dict: Any, params: Parameters) -> dict[int, Any]:
        """Checks a state dict against the groups. Returns each parameter's key in it."""
        if not (isinstance(state_dict, Mapping) and {"state", "param_groups"} <= state_dict.keys()):
            raise ValueError(
                'a state dict must have the keys "state" and "param_groups"; pass what an '
                "optimizer's state_dict() returned"
            )
        saved = [len(group["params"]) for group in state_dict["param_groups"]]
        current = [len(group["params"]) for group in self._groups]
        if saved != current:
            raise ValueError(
                f"the state dict has parameter groups of sizes {saved} but the optimizer has "
                f"{current}; build it with the groups that were saved"
            )
        if self._base.from_torch:
            self._check_class(state_dict)
        keys = {
            params.numbers[id(param)]: key
            for group, saved_group in zip(self._groups, state_dict["param_groups"])
            for param, key in zip(group["params"], saved_group["params"])
        }
        for number, key in keys.items():
            for name, value in state_dict["state"].get(key, {}).items():
                if isinstance(value, Tensor) and not self._fits(name, value, params.shapes[number]):
                    raise ValueError(
                        f"{name!r} has shape {tuple(value.shape)} in the state dict, but "
                        f"{params.label(number)} has shape {tuple(params.shapes[number])}; load "
                        "state that was saved for the same parameters, in the same order"
                    )
        return keys

    @torch.inference_mode(False)  # the state must be writable in any mode
    def unpack(
        self,
        state_dict: Mapping[str, Any],
        params: Parameters,
        keys: dict[int, Any],
        parts: Iterable[tuple[int, State]],
        keep_dtypes: Container[int] = (),
    ) -> Loaded:
        """Casts ``parts`` as the class would on loading. ``state_dict`` gives all the rest."""
        known = set(keys.values())
        state = {k: _copy(v) for k, v in state_dict["state"].items() if k not in known}
        for number, part in parts:
            if self._options.update_dtype(params.dtypes[number]) == params.dtypes[number]:
                part.pop(MASTER, None)
            state[keys[number]] = part
        self._sketch.load_state_dict({**state_dict, "state": state})
        groups = [hyperparameters(group) for group in self._sketch.param_groups]
        loaded = {k: v for k, v in self._sketch.state.items() if not isinstance(k, Tensor)}
        for number, param in enumerate(params.tensors):
            cast = self._sketch.state.get(self._stand_ins[param])
            if cast:
                loaded[param] = cast
                if number in keep_dtypes:
                    _undo_casts(state[keys[number]], cast)
        for group, sketched in zip(groups, self._sketch.param_groups):
            group.update({k: sketched[k] for k in ("param_names",) if k in sketched})
        return Loaded(loaded, groups, self._sketch)

    def _check_class(self, state_dict: Mapping[str, Any]) -> None:
        expected = set(self._sketch.defaults)
        self._sketch.load_state_dict({**state_dict, "state": {}})  # fills in keys newer than it
        missing = {key for group in self._sketch.param_groups for key in expected - group.keys()}
        if missing:
            raise ValueError(
                f"the state dict lacks {', '.join(sorted(missing))}, so it is not from "
                f"{self._base.name}; build the optimizer with the class that saved it"
            )

    def _fits(self, name: str, value: Tensor, shape: torch.Size) -> bool:
        if value.dim() == 0 or value.shape == shape:
            return True
        if name == MASTER or self._base.elementwise:
            return False
        # Adafactor keeps sums over rows and columns. Of other packages' state nothing is known.
        factored = value.dim() == len(shape) and all(
            n in (1, m) for n, m in zip(value.shape, shape)
        )
        return factored or not self._base.from_torch


def _undo_casts(saved: State, cast: State) -> None:
    """torch casts all state to the parameter's dtype, which rounds NAdam's and ASGD's scalars."""
    for key, value in saved.items():
        if isinstance(value, Tensor) and isinstance(cast.get(key), Tensor):
            if value.dtype != cast[key].dtype:
                cast[key] = value.to(cast[key].device)
