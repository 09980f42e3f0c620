"""Finds out by experiment what an unknown optimizer's update of one element depends on.

It repeats a few steps on three small tensors with one thing changed, and sees what else moves. A
class that fails on those tensors proves nothing, and is taken to need whole ones. The tensors are
fp64 if the class takes that, since fp32 would round a weak coupling away.

A threshold or a warm-up would hide a coupling from ordinary values. So the neighbours also take the
extremes, which cross any threshold whether it is tested by a tensor or in Python, and NaN, which
reaches whatever is computed from it. The class's step counts are put far ahead for that too.
"""

import contextlib
import enum
import functools
import inspect
import itertools
import math
import random
import warnings
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ... import _torch
from ...comm import codec
from ...layout.parameters import Groups, hyperparameters
from ..chunked_step import chunk_by_chunk
from .attributes import own_attributes

_STEPS = 12  # rules that estimate their own rate hold it still for the first few
_IDLE_FROM = 3
_LATE_FROM, _LATE_STEPS = 2, 6  # an extreme run takes so many steps, and changes at this one
_LEAP = 12_000_000 - _LATE_FROM - 2  # beyond any warm-up, and just short of the usual periods
_LEAST_RATE = 1e-3  # a tiny one, as in a warm-up, would hide everything


class Needs(enum.Enum):
    """What a class needs that a shard does not have."""

    MODEL = "its step depends on the whole model, through sums or pairs of parameters"
    POSITION = "its step depends on a parameter's position in the list, which differs on a shard"
    CLOSURE = "its step evaluates the closure itself, and so depends on the whole model"
    GRAPH = "its step differentiates the gradients, and a shard of them has no graph"
    COLLECTIVES = "its step runs collectives of its own, which assume every rank has every tensor"
    OTHER_STATE = "it keeps state outside optimizer.state, where other ranks cannot save it"


class _Run(NamedTuple):
    weights: Tensor  # of the middle tensor
    start: Tensor  # the same, when it had its last gradient or else before the first step
    calls: int  # of the closure
    optimizer: Optimizer
    unseen: bool  # whether the middle tensor was written in place, and autograd missed it

    @property
    def numbers(self) -> str:
        """Some classes keep their model-wide sums in the group."""
        values = hyperparameters(self.optimizer.param_groups[0]).items()
        return repr({key: value for key, value in values if isinstance(value, float | Tensor)})

    @property
    def scalars(self) -> dict[Any, str | None]:
        """The middle tensor's state that has no value for each element. None if it is no scalar."""
        params = self.optimizer.param_groups[0]["params"]
        found: dict[Any, str | None] = {}
        for key, value in self.optimizer.state.get(params[len(params) // 2], {}).items():
            if isinstance(value, Tensor) and value.dim() == 0:
                found[key] = repr(value.item())
            elif isinstance(value, int | float | str | None):
                found[key] = repr(value)
            elif not (type(value) is Tensor and value.shape == self.weights.shape):
                found[key] = None
        return found

    @property
    def counts(self) -> str:
        """The numbers that the optimizer keeps outside its groups and its entries."""
        extras = {k: v for k, v in self.optimizer.state.items() if not isinstance(k, Tensor)}
        return repr(_numbers_in([own_attributes(self.optimizer), extras], depth=5))


def _numbers_in(value: Any, depth: int) -> list[Any]:
    if isinstance(value, int | float) or (type(value) is Tensor and value.numel() == 1):
        return [float(value)]
    items = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
    items = items.values() if isinstance(items, dict) else items
    return [n for item in items for n in _numbers_in(item, depth - 1)] if depth else []


class Probe:
    def __init__(
        self, construct: Callable[[Groups], Optimizer], options: dict[str, Any], like: Tensor
    ) -> None:
        self._construct, self._options = construct, options
        device = torch.device("cpu") if like.is_meta else like.device
        # Three tensors, each with its weights followed by a gradient for every step.
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(3, 1 + _STEPS, 8, 8, generator=generator, device="cpu")
        self._noise, self._data = noise.to(device), (noise + noise[:, :1] + 1).to(device)
        self._growth = torch.linspace(2, 40, 1 + _STEPS, device=device).view(-1, 1, 1)
        self._error = ""
        before = _collectives()
        for self._dtype in (torch.float64, torch.float32):
            if plain := self._try(self._data):
                break
        self._plain = plain
        self._communicates = _collectives() != before
        self.draws = plain is not None and not self._communicates and self._draws(plain)

    def trains(self) -> bool:
        """Whether the gradients matter."""
        opposite = self._data.clone()
        opposite[:, 1:] *= -1
        plain, other = self._plain, self._try(opposite)
        return plain is not None and other is not None and not _same(plain.weights, other.weights)

    def needs(self) -> Needs | None:
        plain = self._plain
        if self._communicates:
            return Needs.COLLECTIVES
        if plain is None:
            if "does not have a grad_fn" in self._error:
                return Needs.GRAPH
            asks = "closure" in self._error.lower() or self._try(self._data, closure=True)
            return Needs.CLOSURE if asks else None
        neighbours = self._data.clone()
        neighbours[0::2] = self._noise[0::2].flip(1, 2, 3) * self._growth  # other signs too
        beside = self._try(neighbours)
        if beside and not (
            plain.numbers == beside.numbers and _same(plain.weights, beside.weights)
        ):
            return Needs.MODEL
        if self._feels_extremes():
            return Needs.MODEL
        # Neighbours without a gradient take no numbers from a generator of the class's own.
        among, alone = self._try(self._data, only=True) or plain, self._try(self._data[1:2])
        if alone and not _same(among.weights, alone.weights) and not self.draws:
            return Needs.POSITION
        return Needs.OTHER_STATE if _has_other_state(plain.optimizer) else None

    def _feels_extremes(self) -> bool:
        dtype = self._dtype
        limit = torch.finfo(dtype).max ** 0.45  # whose square is finite
        # A tensor that comes first and draws more or less would change the middle one's numbers.
        others = [2] if self.draws else [0, 2]
        data = self._data[:, : 1 + _LATE_STEPS].to(dtype)
        tiny = data.clone()
        tiny[:, _LATE_FROM:] /= limit
        trials = [(data, (limit, math.inf, math.nan, 0.0)), (tiny, (limit,))]
        for late, (usual, factors) in itertools.product((False, True), trials):
            plain = self._try(usual, late=late)
            for factor in factors if plain else ():
                extreme = usual.clone()
                extreme[others, _LATE_FROM:] *= factor
                other = self._try(extreme, late=late)
                if plain and other and not _same(plain.weights, other.weights):
                    return True
        return False

    def _draws(self, plain: _Run) -> bool:
        """Whether the result depends on the process's random numbers."""
        with _same_draws(device := self._data.device):
            torch.rand(1, device=device), torch.rand(1, device="cpu")
            random.random(), np.random.random()
            later = self._try(self._data)
        return later is None or not _same(plain.weights, later.weights)

    def habits(self) -> tuple[bool, bool]:
        """Whether it repeats the closure, and whether it writes a tensor that has no gradient."""
        idle = self._try(self._data, closure=True, idle=True)
        run = idle or self._try(self._data, closure=True)
        return bool(run and run.calls > _STEPS), bool(idle and not _same(idle.weights, idle.start))

    def writes_unseen(self) -> bool:
        """Whether autograd misses its updates, as it does those in place of ``p.data``."""
        return self._plain is not None and self._plain.unseen

    def is_elementwise(self) -> bool:
        """Whether half of a tensor is updated alike whatever its shape and its other half are."""
        plain, flat = self._plain, self._try(self._data.flatten(2))
        if plain is None or flat is None or not _same(plain.weights.view(-1), flat.weights):
            return False
        limit = torch.finfo(self._dtype).max ** 0.45
        others = [-self._growth, limit, 1 / limit, 0.0, math.nan]
        for index, factor in enumerate(others):
            data = self._data.to(self._dtype, copy=True)
            data[1, :, 4:] *= factor
            if (run := self._try(data)) is None:
                if not index:  # a class may refuse the extremes
                    return False
            elif not _same(plain.weights[:4], run.weights[:4]) or run.scalars != plain.scalars:
                return False
        return None not in plain.scalars.values()

    @functools.cached_property
    def steps_in_chunks(self) -> bool:
        """Whether a call for each tensor is as good as one for all, and is not counted."""
        plain, split = self._plain, self._try(self._data, chunked=True)
        if plain is None or split is None or not _same(plain.weights, split.weights):
            return False
        return plain.numbers == split.numbers and plain.counts == split.counts

    def _try(
        self,
        data: Tensor,
        closure: bool = False,
        idle: bool = False,
        only: bool = False,
        late: bool | None = None,
        chunked: bool = False,
    ) -> _Run | None:
        """The middle tensor loses its gradient if ``idle``, and is the ``only`` one to have any.

        With ``late``, each step starts from the same random numbers. If true, the counts leap.
        """
        try:
            with _same_draws(data.device), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return self._train(data.to(self._dtype), closure, idle, only, late, chunked)
        except Exception as error:
            self._error = str(error)
            return None

    def _train(
        self, data: Tensor, closure: bool, idle: bool, only: bool, late: bool | None, chunked: bool
    ) -> _Run:
        params = [torch.nn.Parameter(series[0].clone()) for series in data]
        middle = params[len(params) // 2]
        optimizer = self._construct([{**self._options, "params": params}])
        saved = middle.detach()  # as by a graph, which new ``.data`` leaves with the old weights
        group = optimizer.param_groups[0]
        if "lr" in group:
            group["lr"] = max(group["lr"] or 0, _LEAST_RATE) * 1
        step, start, calls = _torch.optim.bare_step(optimizer), data[len(params) // 2, 0], 0

        def evaluate() -> Tensor:
            nonlocal calls
            calls += 1
            return data.new_ones(())

        takes = closure and "closure" in inspect.signature(step).parameters
        for index in range(1, data.shape[1]):
            for param, series in zip(params, data):
                param.grad = series[index].clone() if param is middle or not only else None
            if idle and index >= _IDLE_FROM:
                start = middle.detach().clone() if index == _IDLE_FROM else start
                middle.grad = None
            if late and index == _LATE_FROM:
                constants = _equal_to(optimizer, _LATE_FROM)  # one step before a count is
            if late and index == _LATE_FROM + 1:
                _leap(optimizer, constants)
            with contextlib.nullcontext() if late is None else _same_draws(data.device):
                for _ in (
                    chunk_by_chunk(optimizer.param_groups, ([p] for p in params))
                    if chunked
                    else [0]
                ):
                    step(optimizer, **({"closure": evaluate} if takes else {}))
        unseen = saved.data_ptr() == middle.data_ptr() and not _torch.memory.version(middle)
        return _Run(middle.detach(), start, calls, optimizer, unseen)


def _equal_to(optimizer: Optimizer, number: int) -> dict[tuple[int, Any], Any]:
    """The dicts in which it keeps that number, each by its id() and the key."""
    entries = [entry for entry in optimizer.state.values() if isinstance(entry, dict)]
    holders: list[Any] = [vars(optimizer), optimizer.state, *optimizer.param_groups, *entries]
    return {
        (id(holder), key): holder
        for holder in holders
        for key, value in holder.items()
        if type(value) in (int, float) or (type(value) is Tensor and value.numel() == 1)
        if key not in optimizer.defaults and value == number
    }


def _leap(optimizer: Optimizer, constants: Container[tuple[int, Any]]) -> None:
    """Advances whatever counts the steps. A constant may be the length of a loop."""
    for place, holder in _equal_to(optimizer, _LATE_FROM).items():
        if place not in constants:
            holder[place[1]] = holder[place[1]] + _LEAP


def _same(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a.to(b), b, rtol=0, atol=0, equal_nan=True)


def _collectives() -> dict[str, int]:
    world = dist.group.WORLD if dist.is_initialized() else None
    return {} if world is None else _torch.groups.operations_started(weakref.ref(world))


def _has_other_state(optimizer: Optimizer) -> bool:
    """Whether its state dict has another form, or tensors that do not come from ``state``."""
    try:
        saved = optimizer.state_dict()
    except Exception:  # nor could the plain optimizer be saved
        return False
    tensors: list[Tensor] = []
    if not {"state", "param_groups"} <= saved.keys():
        return True
    others = {key: value for key, value in saved.items() if key not in ("state", "param_groups")}
    codec.encode(codec.encodable(others), tensors)
    unlent = any(saved["state"].values()) and not any(optimizer.state.values())
    return unlent or any(tensor.is_floating_point() and tensor.dim() for tensor in tensors)


@contextlib.contextmanager
def _same_draws(device: torch.device) -> Iterator[None]:
    """Every run draws the same random numbers, and leaves the generators as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
