"""Finds out by experiment what an unknown optimizer's update of one element depends on."""

import enum
import inspect
import random
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _torch
from ..layout.parameters import Groups, hyperparameters

_STEPS = 12  # rules that estimate their own rate hold it still for the first few


class Coupling(enum.IntEnum):
    NONE = 0
    TENSOR = 1
    MODEL = 2


class _Run(NamedTuple):
    weights: Tensor  # of the middle tensor
    group: str  # the numbers in the group, where some classes keep their model-wide sums
    calls: int  # of the closure
    moved_idle: bool


def probe(
    construct: Callable[[Groups], Optimizer], options: dict[str, Any], like: Tensor
) -> Coupling:
    """Repeats a few steps with one thing changed, and sees what else moves.

    A class that fails on the probe's tensors proves nothing, and is taken to need whole ones.
    """
    device = torch.device("cpu") if like.is_meta else like.device
    generator = torch.Generator().manual_seed(0)
    # Three tensors, each with its weights followed by a gradient for every step.
    noise = torch.randn(3, 1 + _STEPS, 8, 6, generator=generator, device="cpu")
    data = (noise + noise[:, :1] + 1).to(device)
    growth = torch.linspace(2, 40, 1 + _STEPS, device=device).view(-1, 1, 1)

    neighbours = data.clone()
    neighbours[0::2] = noise[0::2].flip(1, 2, 3).to(device) * growth  # other signs too
    half = data.clone()
    half[1, :, 4:] *= -growth

    runs = [_try(construct, options, d) for d in (data, neighbours, half, data.flatten(2))]
    plain, beside, halved, flat = runs
    if plain is None or beside is None:
        return Coupling.TENSOR
    if (
        plain.calls > _STEPS
        or plain.group != beside.group
        or not _same(plain.weights, beside.weights)
    ):
        return Coupling.MODEL
    if halved is None or flat is None:
        return Coupling.TENSOR
    alone = _same(plain.weights[:4], halved.weights[:4]) and _same(
        plain.weights.view(-1), flat.weights
    )
    return Coupling.NONE if alone else Coupling.TENSOR


def writes_idle(
    construct: Callable[[Groups], Optimizer], options: dict[str, Any], like: Tensor
) -> bool:
    """Whether a parameter goes on changing after it has had its last gradient."""
    generator = torch.Generator().manual_seed(0)
    data = torch.randn(3, 1 + _STEPS, 8, 6, generator=generator, device="cpu")
    run = _try(construct, options, data.to("cpu" if like.is_meta else like.device), idle_from=3)
    return run is not None and run.moved_idle


def _same(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


def _try(
    construct: Callable[[Groups], Optimizer],
    options: dict[str, Any],
    data: Tensor,
    idle_from: int = _STEPS + 1,
) -> _Run | None:
    """Every run draws the same random numbers, and leaves the generators as they were."""
    python_random = random.getstate()
    devices = [] if data.is_cpu else [data.device]
    forked = torch.random.fork_rng(devices, device_type=data.device.type if devices else "cuda")
    try:
        with forked, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _train(construct, options, data, idle_from)
    except Exception:
        return None
    finally:
        random.setstate(python_random)


def _train(
    construct: Callable[[Groups], Optimizer], options: dict[str, Any], data: Tensor, idle_from: int
) -> _Run:
    params = [torch.nn.Parameter(series[0].clone()) for series in data]
    optimizer = construct([{**options, "params": params}])
    group = optimizer.param_groups[0]
    if "lr" in group:  # a rate of zero, as in a warm-up, would hide everything
        group["lr"] = (group["lr"] or 1e-3) * 1
    step = _torch.bare_step(optimizer)
    calls, last = 0, params[1].detach()

    def closure() -> Tensor:
        nonlocal calls
        calls += 1
        return data.new_ones(())

    arguments = {"closure": closure} if "closure" in inspect.signature(step).parameters else {}
    for index in range(1, 1 + _STEPS):
        for param, series in zip(params, data):
            param.grad = series[index].clone()
        if index == idle_from:
            last = params[1].detach().clone()
        if index >= idle_from:
            params[1].grad = None
        step(optimizer, **arguments)
    numbers = {k: v for k, v in hyperparameters(group).items() if isinstance(v, float | Tensor)}
    return _Run(params[1].detach(), repr(numbers), calls, not _same(last, params[1]))
