"""What no experiment shows about some packages' classes, and how those are fitted to a shard.

Each fit lets the package's own code run, on a view of the optimizer that has the whole model.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ... import _torch
from ...layout.parameters import Groups

# With this option, Prodigy and D-Adaptation add up their sums over the default process group.
OWN_SUMS = "fsdp_in_use"
_CLIP = "_get_clip_grad_norm"  # of timm's Lamb, which clips by the norm of all gradients

Positions = list[list[int]]  # for each group, where the shard's tensors stand in the user's list


@_torch.compiler.only_inline
def packages_of(cls: type) -> set[str]:
    return {base.__module__.partition(".")[0] for base in cls.__mro__} - {"torch", "builtins"}


def is_blockwise(cls: type) -> bool:
    """These quantise by blocks, but leave tensors as small as the probe's alone."""
    return not packages_of(cls).isdisjoint({"bitsandbytes", "torchao"})


def may_be_elementwise(cls: type[Optimizer], group: dict[str, Any]) -> bool:
    """Well-known cases. The probe has the last word, as their options can couple elements."""
    owner = next(base for base in cls.__mro__ if "step" in vars(base))
    package, name = owner.__module__.partition(".")[0], owner.__name__
    if name == "Lion" or "ScheduleFree" in name:
        return package in ("lion_pytorch", "timm", "pytorch_optimizer", "schedulefree")
    by_adam = group.get("use_muon") is False or group.get("use_fallback") is True
    return by_adam and orthogonalizes(owner)


def orthogonalizes(cls: type) -> bool:
    return any("muon" in base.__name__.lower() for base in cls.__mro__)


def does_nothing(method: Callable[..., Any], groups: Groups) -> bool:
    """Frameworks call a schedule-free class's ``train()`` before every forward pass."""
    known = method.__module__.startswith("schedulefree.") and method.__name__ == "train"
    return known and all(group.get("train_mode") is True for group in groups)


def is_told_positions(cls: type) -> bool:
    """Whether `fit` gives it the parameters' positions in the user's list."""
    return "bitsandbytes" in packages_of(cls)


def clips_whole_model(cls: type, defaults: dict[str, Any]) -> bool:
    clipping = defaults.get("max_grad_norm") is not None
    return "timm" in packages_of(cls) and hasattr(cls, _CLIP) and clipping


def _clips(optimizer: Optimizer) -> bool:
    return "timm" in packages_of(type(optimizer)) and hasattr(optimizer, _CLIP)


def for_probe(optimizer: Optimizer) -> Optimizer:
    """Takes out the coupling that `fit` sees to. A schedule-free class steps in one mode only."""
    if callable(train := getattr(optimizer, "train", None)):
        train()
    if _clips(optimizer):
        setattr(optimizer, _CLIP, lambda: None)
    return optimizer


def fit(
    inner: Optimizer, groups: Groups, positions: Positions, norms: Callable[[], Tensor]
) -> None:
    """``groups`` are the user's, and ``norms`` gives those of all ranks' gradients."""
    packages = packages_of(type(inner))
    if "bitsandbytes" in packages and hasattr(inner, "get_config"):
        _fit_overrides(inner, groups, positions)
    if "heavyball" in packages:
        for group, whole in zip(inner.param_groups, groups):
            group["param_count"] = sum(param.numel() for param in whole["params"])
    if _clips(inner):
        setattr(inner, _CLIP, functools.partial(_clip, type(inner), inner.defaults, norms))


def _fit_overrides(inner: Any, groups: Groups, positions: Positions) -> None:
    """bitsandbytes files a parameter's overrides under its identity and under its position."""
    cls, whole = type(inner), SimpleNamespace(**{**vars(inner), "param_groups": groups})
    inner.check_overrides = functools.partial(cls.check_overrides, whole)
    inner.get_config = lambda g, p, group: cls.get_config(whole, g, positions[g][p], group)


def _clip(cls: type, defaults: dict[str, Any], norms: Callable[[], Tensor]) -> Any:
    """A gradient's norm has the same norm as the gradient, and so can stand for it."""
    found = [] if defaults["max_grad_norm"] is None else norms().unbind()
    group = {"params": [SimpleNamespace(grad=norm) for norm in found]}
    return getattr(cls, _CLIP)(SimpleNamespace(defaults=defaults, param_groups=[group]))


def norms_of(grads: dict[int, Tensor], count: int, like: Tensor) -> Tensor:
    """Two rows: the norms of some parameters' gradients, and a 1 for each that is there."""
    rows = torch.zeros(2, count, dtype=like.dtype, device=like.device)
    if grads:
        norms = [norm.to(like) for norm in _torch.kernels.foreach_norm(list(grads.values()))]
        where = torch.tensor(list(grads), device="cpu").to(like.device, non_blocking=True)
        rows[0, where], rows[1, where] = torch.stack(norms), 1
    return rows
