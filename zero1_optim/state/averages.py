"""Moving averages of the weights, of which each rank keeps the part that it updates.

They lie beside the optimizer's state and not in it, so a loop that resets the state leaves them
alone. A parameter that has never trained has no average: it would equal the weights.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..comm.all_gather import Gather
from ..comm.channel import ALONE
from ..layout.dtensors import local_value
from ..layout.parameters import Layout, listed, part_shape
from ..layout.plan import Piece
from ..update.copy_pipeline import CopyPipeline, chunk_numel, in_chunks, pinned
from .expression import Window
from .reshard import reshard
from .shard import Shard
from .stand_in import HOST, LOCK, Cell, stand_in

KEY = "average"  # in an entry of the parts
STATE_DICT_KEY = "weight_averages"
_VERSION = 1  # of an item under that key


@dataclasses.dataclass(eq=False)
class Average:
    shard: Shard
    decay: Callable[[int], float] | None = None  # None if it was loaded, and nobody has asked yet
    count: int = 0  # of its updates
    params: dict[int, Tensor] = dataclasses.field(default_factory=dict)  # that have one, by id()

    def part(self, param: Tensor) -> Tensor | None:
        return self.shard.parts.get(param, {}).get(KEY)


@dataclasses.dataclass
class Loaded:
    count: int
    params: list[Tensor]
    parts: dict[Tensor, Tensor]


class Averages:
    """All ranks call each method together, unless it says otherwise."""

    def __init__(self, state: Shard) -> None:
        self.all: list[Average] = []
        self.swaps = 0  # under way
        self._state, self._pipeline = state, CopyPipeline()

    def add(self, decay: Callable[[int], float]) -> Average:
        unclaimed = [average for average in self.all if average.decay is None]
        average = unclaimed[0] if unclaimed else self._append()
        average.decay = decay
        return average

    def check_not_swapped(self, what: str) -> None:
        if self.swaps:
            raise RuntimeError(
                f"{what} was called inside WeightAverage.swapped(), where the model holds the "
                "averages and not its weights; call it after the with block"
            )

    def pieces(self, param: Tensor, layout: Layout | None = None) -> list[Piece]:
        """This rank's. It has all of a parameter that is not divided among the ranks."""
        layout = layout or self._state.layout
        number = _divided(layout, param)
        if number is None:
            return [Piece(0, 0, 0, local_value(param).numel(), 0, 0)]
        return layout.parts.get(number, [])

    # A step.

    @contextlib.contextmanager
    def stepping(self, gather: Gather | None = None) -> Iterator[None]:
        """Around an update of the weights, which ``gather`` may still be sharing afterwards."""
        while self.all and self.all[-1].decay is None:
            self._drop(self.all.pop())
        if not self.all:
            yield
            return
        trainable = [
            param for param in listed(self._state.layout.params.groups) if param.requires_grad
        ]
        for average in self.all:
            with self._changing(average):
                self._keep_up(average, [*average.params.values(), *trainable * bool(average.count)])
        yield
        for average in self.all:
            with self._changing(average):
                if average.count:
                    self._blend(average, gather)
                else:
                    self._keep_up(average, trainable, gather)
            average.count += 1

    def _keep_up(
        self, average: Average, trainable: list[Tensor], gather: Gather | None = None
    ) -> None:
        """Starts new averages from the weights. Alone, a model may also be moved or resized."""
        for param in trainable:
            part, pieces = average.part(param), self.pieces(param)
            if pieces and (
                part is None or part.shape != part_shape(pieces, local_value(param).shape)
            ):
                average.shard.parts[param] = {KEY: self._cut(param, self._weights(param, gather))}
            elif part is not None and part.device != self._home(param):
                average.shard.parts[param] = {KEY: self._placed(param, part)}
            average.params[id(param)] = param

    def _blend(self, average: Average, gather: Gather | None) -> None:
        assert average.decay is not None
        weight = 1 - average.decay(average.count)
        pairs: list[tuple[Tensor, Tensor]] = []
        total = sum(entry[KEY].numel() for entry in average.shard.parts.values())
        limit = chunk_numel(total, self._state.options.bucket_bytes(1, 24 * 4 * total))
        for param, entry in average.shard.parts.items():
            weights = self._weights(param, gather)
            for part, own in _ranges(entry[KEY], weights, self.pieces(param)):
                pairs += zip(part.split(limit), own.split(limit))
        visiting: dict[int, Tensor] = {}

        def fetch(chunk: list[tuple[Tensor, Tensor]]) -> None:
            away = ((part, own) for part, own in chunk if part.device != own.device)
            visiting.update(
                (id(part), self._pipeline.upload(part, own.device)) for part, own in away
            )

        chunks = in_chunks(pairs, lambda pair: pair[0].numel(), limit)
        for chunk in self._pipeline.carry(chunks, fetch):
            targets = [visiting.pop(id(part), part) for part, _ in chunk]
            _torch.kernels.foreach_lerp_(
                targets, [own.to(part.dtype) for part, own in chunk], weight
            )
            for target, (part, _) in zip(targets, chunk):
                if target is not part:
                    self._pipeline.download(part, target)

    def _weights(self, param: Tensor, gather: Gather | None) -> Tensor:
        """Current in this rank's pieces."""
        number = self._state.layout.params.numbers.get(id(param))
        if gather is None or number is None:
            return local_value(param).data
        if param.is_cpu:  # where small ones are updated in the bucket's copy
            gather.finish(number)
        return gather.all([number])[0]

    # Swapping.

    @contextlib.contextmanager
    def swapped(self, average: Average, before_end: Callable[[], object]) -> Iterator[None]:
        """The rank's part of the weights waits in host memory."""
        layout, params = self._state.layout, list(average.params.values())
        parts = {param: entry[KEY] for param, entry in average.shard.parts.items()}
        kept = {}
        for param, part in parts.items():
            weights = local_value(param).data
            kept[param] = torch.empty(part.shape, dtype=weights.dtype, device=HOST)
            for target, source in _ranges(kept[param], weights, self.pieces(param)):
                target.copy_(source)
        self.swaps += 1
        try:
            self._write(layout, params, parts)
            del parts
            yield
        finally:
            self.swaps -= 1
            before_end()
            self._write(layout, params, kept)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _write(self, layout: Layout, params: list[Tensor], parts: dict[Tensor, Tensor]) -> None:
        gather, written = Gather(layout, 2 * layout.bucket_bytes), [False] * len(layout.params)
        for param in params:
            if (number := _divided(layout, param)) is None:
                local_value(param).data.copy_(parts[param])
                continue
            written[number] = True
            if param in parts:
                (weights,) = gather.all([number])
                for source, target in _ranges(parts[param], weights, layout.parts[number]):
                    target.copy_(source)
        if any(written):
            with self._state.channel.propagating_errors("the swapping of averaged weights"):
                self._state.channel.share_weights(gather, written)

    # Other layouts.

    def move_to(self, layout: Layout) -> None:
        """Before the optimizer's state moves, or is gathered."""
        self.detach_aliases()
        for average in self.all:
            shard, old = average.shard, average.shard.layout
            shard.serve(self._state.channel)
            params = [p for p in listed(layout.params.groups) if id(p) in average.params]
            params = [p for p in dict.fromkeys(params) if _same_shape(average, p)]
            mine = {p: _divided(old, p) for p in params if self.pieces(p, layout)}
            targets = {n: self.pieces(p, layout) for p, n in mine.items() if n is not None}
            moved = dict(reshard(old.plan, shard.entries, targets, old.params.shapes))
            parts = {
                p: self._cut(p, average.shard.parts[p][KEY], layout) if n is None else moved[n][KEY]
                for p, n in mine.items()
            }
            shard.wait_for_readers()
            self._install(average, Loaded(average.count, params, parts), layout)

    def leave_channel(self) -> None:
        for average in self.all:
            self._withdraw(average)

    def release(self) -> None:
        while self.all:
            self._drop(self.all.pop())

    # State dicts.

    def lend(self) -> list[dict[str, Any]]:
        """Whole, in host memory or as stand-ins for it. Any rank may call this alone."""
        params = list(enumerate(listed(self._state.layout.params.groups)))
        return [
            {
                "version": _VERSION,
                "count": average.count,
                "weights": {
                    at: self._whole(average, p) for at, p in params if id(p) in average.params
                },
            }
            for average in self.all
        ]

    def _whole(self, average: Average, param: Tensor) -> Tensor:
        if _divided(average.shard.layout, param) is None:
            return average.shard.parts[param][KEY].to(HOST, copy=True)
        shape, dtype = local_value(param).shape, dtype_of_average(param.dtype)
        leaf = self._state.leaf((id(param), KEY, 0), shape, dtype, beside=average.shard)
        return stand_in(Cell(leaf, Window.of(torch.empty(shape, device="meta")), dtype, HOST))

    def detach_aliases(self) -> None:
        """Gives stand-ins their values, before a change. Each rank calls this by itself."""
        for average in self.all:
            with LOCK, torch.inference_mode(False), torch.no_grad():
                for cell in list(average.shard.dependents):
                    if any(leaf.source is average.shard for leaf in cell.leaves):
                        cell.detach()

    def check(self, saved: Sequence[Mapping[str, Any]]) -> None:
        params = listed(self._state.layout.params.groups)
        for item in saved:
            if item["version"] != _VERSION:
                raise ValueError(
                    f"the state dict has a weight average of version {item['version']}; upgrade "
                    "zero1_optim to read it"
                )
            for at, value in item["weights"].items():
                if at >= len(params) or value.shape != local_value(params[at]).shape:
                    raise ValueError(
                        f"the average of parameter {at} has shape {tuple(value.shape)} in the "
                        "state dict, which does not fit the optimizer; load state that was saved "
                        "for the same parameters, in the same order"
                    )

    def stage(self, saved: Sequence[Mapping[str, Any]]) -> list[Loaded]:
        params, staged = listed(self._state.layout.params.groups), []
        for item in saved:
            wholes = {params[at]: value for at, value in item["weights"].items()}
            parts = {p: self._cut(p, value) for p, value in wholes.items() if self.pieces(p)}
            staged.append(Loaded(int(item["count"]), list(wholes), parts))
        return staged

    def install(self, loaded: list[Loaded]) -> None:
        """An average for which nothing was loaded starts again from the weights."""
        while len(self.all) < len(loaded):
            self._append()
        if self.all:
            self.detach_aliases()
            self._state.wait_for_readers()
        for index, average in enumerate(self.all):
            self._install(average, loaded[index] if index < len(loaded) else Loaded(0, [], {}))

    def _install(self, average: Average, loaded: Loaded, layout: Layout | None = None) -> None:
        with self._changing(average):
            average.shard.move_to(layout or self._state.layout)
            average.shard.parts.clear()
            average.count, average.params = loaded.count, {id(p): p for p in loaded.params}
            for param in list(loaded.parts):
                average.shard.parts[param] = {KEY: self._placed(param, loaded.parts.pop(param))}

    # Memory.

    def _append(self) -> Average:
        shard = Shard(self._state.layout, self._state.options, f"average {len(self.all)}")
        shard.serve(self._state.channel)
        self.all.append(Average(shard))
        return self.all[-1]

    def _withdraw(self, average: Average) -> None:
        average.shard.channel.withdraw(average.shard.service.name)
        average.shard.channel = ALONE

    def _drop(self, average: Average) -> None:
        self._withdraw(average)
        average.shard.parts.clear()
        average.params.clear()

    @contextlib.contextmanager
    def _changing(self, average: Average) -> Iterator[None]:
        with average.shard.changing(), torch.inference_mode(False), torch.no_grad():
            yield
            average.shard.channel.mark(set(average.shard.layout.params.devices))

    def _home(self, param: Tensor) -> torch.device:
        return self._state.options.state_device(param.device)

    def _empty(self, param: Tensor, shape: torch.Size) -> Tensor:
        dtype, home = dtype_of_average(param.dtype), self._home(param)
        with torch.inference_mode(False):
            if home != param.device:
                return pinned(shape, dtype)
            return torch.empty(shape, dtype=dtype, device=home)

    def _placed(self, param: Tensor, part: Tensor) -> Tensor:
        home = self._home(param)
        fits = part.device == home and part.dtype == dtype_of_average(param.dtype)
        if fits and not part.is_inference() and (home == param.device or part.is_pinned()):
            return part
        return self._empty(param, part.shape).copy_(part)

    @torch.no_grad()
    def _cut(self, param: Tensor, whole: Tensor, layout: Layout | None = None) -> Tensor:
        pieces = self.pieces(param, layout)
        part = self._empty(param, part_shape(pieces, whole.shape))
        for target, source in _ranges(part, whole, pieces):
            target.copy_(source)
        return part


def dtype_of_average(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _divided(layout: Layout, param: Tensor) -> int | None:
    """The number of a parameter that is laid out over several ranks."""
    return layout.params.numbers.get(id(param)) if layout.plan.world_size > 1 else None


def _same_shape(average: Average, param: Tensor) -> bool:
    layout = average.shard.layout
    number = _divided(layout, param)
    was = average.shard.parts[param][KEY].shape if number is None else layout.params.shapes[number]
    return was == local_value(param).shape


def _ranges(part: Tensor, whole: Tensor, pieces: list[Piece]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each piece in a part, beside the same elements of the whole."""
    flat = whole.reshape(-1)
    for piece in pieces:
        yield piece.within(part.view(-1)), flat[piece.start : piece.stop]
