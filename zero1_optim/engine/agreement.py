"""Checks that all ranks train the same thing, and says what differs when they do not.

Ranks with different models would make different plans, and exchange unrelated data. So they compare
a digest before each plan. The descriptions themselves, which grow with the ranks, travel only when
the digests differ.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import _torch
from ..comm.channel import Channel
from ..comm.monitor import name_ranks
from ..layout.options import Options
from ..layout.parameters import Parameters, hyperparameters
from ..update.inner.inner_class import InnerClass

_AWAITED = "the comparison of the ranks' optimizers"
_SAME_MODEL = "build the same model on every rank, and pass its parameters in the same order"


def find_names(params: Parameters, modules: list[nn.Module]) -> list[str | None]:
    """Names the parameters, which tells two orders of equal shapes apart."""
    children = {id(child) for module in modules for child in _torch.modules.child_modules(module)}
    models = []
    for module in modules:
        if id(module) not in children and "_parameters" in vars(module):
            named = nn.Module.named_parameters(module)
            models.append({id(p): name for name, p in named if id(p) in params.numbers})
    names: dict[int, str] = {}
    for model in sorted(models, key=lambda model: (len(model), list(model.values()))):
        names.update(model)  # the model that holds most of the parameters has the last word
    return [given or names.get(key) for given, key in zip(params.names, params.numbers)]


def check_replicated(params: Parameters, modules: list[nn.Module], ranks: Sequence[int]) -> None:
    """Refuses parameters of which the process group's ranks hold different parts."""
    modules = [module for module in modules if _torch.dtensors.is_fsdp_module(module)]
    for number, param in enumerate(params.tensors):
        if _torch.dtensors.is_sharded_by_fsdp(param, modules):
            raise TypeError(
                f"{params.label(number)} is sharded by FSDP, which shards its optimizer state too; "
                "give it to a plain optimizer, or build the model without FSDP"
            )
        mesh = _torch.dtensors.mesh_ranks(param)
        if len(shared := set(ranks).intersection(mesh)) > 1:
            raise ValueError(
                f"{params.label(number)} is a DTensor that is divided among {name_ranks(shared)}, "
                "so they are no replicas and cannot share its state; pass the data-parallel ranks "
                'alone, as process_group=mesh["dp"]'
            )


def show_hyperparameters(params: Parameters, inner_class: InnerClass) -> list[dict[str, str]]:
    """Those that the sharded step may read."""
    sharded = set(params.group_of)
    return [
        {k: _show(v) for k, v in hyperparameters(g).items() if inner_class.reads_option(k)}
        if index in sharded
        else {}
        for index, g in enumerate(params.groups)
    ]


def _show(value: Any) -> str:
    """Text that is equal on ranks where the value is, without waiting for a device."""
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_show, value))})"
    if isinstance(value, Tensor) and value.is_cpu and value.numel() == 1:
        value = value.item()
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str | torch.dtype):
        return repr(value)
    return f"a {type(value).__name__}"


def check_setup(
    channel: Channel,
    inner_class: InnerClass,
    options: Options,
    params: Parameters,
    uncopied: int,
) -> None:
    """All ranks call this together, and all raise the same error."""
    settings = {"the optimizer class": inner_class.name}
    for field in dataclasses.fields(options):
        if field.name not in ("process_group", "timeout"):
            value = getattr(options, field.name)
            settings[field.name] = _show(float(value) if isinstance(value, int) else value)
    settings["the number of parameters in DistributedDataParallel"] = str(uncopied)
    sizes = list(map(Counter(params.group_of).__getitem__, range(len(params.groups))))
    mine = {
        "settings": settings,
        "count": f"{len(params)} parameters in groups of {sizes}",
        "params": [
            [f"shape {tuple(shape)}", spec.kind, f"requires_grad={spec.trainable}"]
            for shape, spec in zip(params.shapes, params.specs())
        ],
        "names": params.names,
    }
    if not channel.all_equal(mine, _AWAITED):
        first, *others = channel.all_gather(mine, _AWAITED)
        for rank, other in enumerate(others, 1):
            for what, theirs, ours, remedy in _differences(other, first):
                raise ValueError(_sentence(channel, rank, what, theirs, ours, remedy))


def hyperparameter_difference(
    channel: Channel, params: Parameters, inner_class: InnerClass
) -> str | None:
    first, *others = channel.all_gather(show_hyperparameters(params, inner_class), _AWAITED)
    for rank, other in enumerate(others, 1):
        for difference in _group_differences(other, first):
            return _sentence(channel, rank, *difference)
    return None


def gradient_difference(channel: Channel, params: Parameters, stepping: list[bool] | None) -> str:
    shared = channel.all_gather(stepping, _AWAITED)
    masks = {rank: mask for rank, mask in enumerate(shared) if mask is not None}
    number = next(i for i in range(len(params)) if len({mask[i] for mask in masks.values()}) > 1)
    having = channel.name(rank for rank, mask in masks.items() if mask[number])
    lacking = channel.name(rank for rank, mask in masks.items() if not mask[number])
    return (
        f"{params.label(number)} has a gradient on {having} but none on {lacking}; set a "
        "gradient to None on all ranks or on none"
    )


def _sentence(channel: Channel, rank: int, what: str, theirs: str, ours: str, remedy: str) -> str:
    name = channel.name
    return f"{what} {theirs} on {name([rank])} but {ours} on {name([0])}; {remedy}"


def _differences(other: dict[str, Any], first: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    for name, value in first["settings"].items():
        if other["settings"][name] != value:
            yield f"{name} is", other["settings"][name], value, "pass the same on every rank"
    if other["count"] != first["count"]:
        yield "the optimizer has", other["count"], first["count"], _SAME_MODEL
    for number, pair in enumerate(zip(other["params"], first["params"])):
        for theirs, ours in zip(*pair):
            if theirs != ours:
                yield f"parameter {number} has", theirs, ours, _SAME_MODEL
    for number, (theirs, ours) in enumerate(zip(other["names"], first["names"])):
        # One rank may hold the model inside a wrapper of its own.
        if (
            theirs
            and ours
            and not (f".{theirs}".endswith(f".{ours}") or ours.endswith(f".{theirs}"))
        ):
            yield f"parameter {number} is", repr(theirs), repr(ours), _SAME_MODEL


def _group_differences(
    other: list[dict[str, str]], first: list[dict[str, str]]
) -> Iterator[tuple[str, str, str, str]]:
    for index, (theirs, ours) in enumerate(zip(other, first)):
        for key in {**ours, **theirs}:
            if theirs.get(key) != ours.get(key):
                values = theirs.get(key, "unset"), ours.get(key, "unset")
                yield f"{key} of group {index} is", *values, "use the same value on every rank"
