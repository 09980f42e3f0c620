"""Loading: every rank checks and stages its part, and only then is anything changed."""

import os
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from .. import _torch
from ..comm.gate import Point
from ..engine.background_save import finish_save
from ..optimizer import ShardedOptimizer
from . import fit, folder
from .ranks import Ranks
from .saved import Saved
from .slices import Slices
from .weights import Weights


@_torch.never_compile
def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: ShardedOptimizer | None = None
) -> Any:
    """Loads what `save_checkpoint` saved, and returns its ``extra``. All ranks call this.

    Without an optimizer it loads the weights alone, which any process may do by itself.
    FileNotFoundError means that nothing was saved at ``path``.

    The world size, bucket size, partition and wrappers may differ from those that saved it. At the
    same world size each rank gets its own ``extra`` and buffers back, and else the first rank's.

    A checkpoint that is damaged or does not fit is refused on every rank, with nothing changed.
    It can run no code that ``torch.load(weights_only=True)`` would refuse.
    """
    if optimizer is None:
        return _load_weights(path, model)
    ranks = Ranks(Point.LOAD_CHECKPOINT, model, optimizer)
    root = ranks.each(lambda: folder.local_path(path))
    if (slices := Slices.of(model, ranks)) is None:
        return _load(ranks, root, model)
    place = slices.each(lambda: ranks.each(lambda: slices.locate(root)))
    slices.each(lambda: ranks.each(lambda: _verify(ranks, place)))  # before any slice changes
    return slices.each(lambda: _load(ranks, place, model))


def _verify(ranks: Ranks, root: Path) -> None:
    Saved(root, folder.read_manifest(root), 0).verify(ranks.rank, ranks.size)


def _load(ranks: Ranks, root: Path, model: nn.Module) -> Any:
    engine = ranks.engine
    manifest = ranks.each(lambda: folder.read_manifest(root))
    if not ranks.same(manifest.data):
        raise RuntimeError(
            f"the ranks see different checkpoints ({ranks.name(ranks.rank)} has "
            f"{root / manifest.data}); pass the same path on all, on a file system that they share"
        )
    saved = Saved(root, manifest, ranks.rank if manifest.world_size == ranks.size else 0)

    def check() -> tuple[Weights, dict[int, int]]:
        weights = Weights(model, engine.params)
        fit.check_model(manifest, weights)
        return weights, fit.match_parameters(manifest, engine, weights)

    weights, numbers = ranks.each(check)
    ranks.each(lambda: saved.verify(ranks.rank, ranks.size))
    loaded = ranks.each(lambda: saved.stage_optimizer(engine, numbers))
    extra, others = ranks.each(lambda: saved.stage_rest(weights))
    engine.local.install(loaded)  # first, as it frees the old state
    ranks.each(lambda: saved.fill(weights, others))
    return extra


def _load_weights(path: str | os.PathLike[str], model: nn.Module) -> Any:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"load_checkpoint() takes a path and a torch.nn.Module, not a {type(model).__name__}"
        )
    finish_save()
    root = folder.local_path(path)
    if (slices := Slices.of(model, None)) is not None:
        root = slices.locate(root)
    manifest = folder.read_manifest(root)
    same_size = dist.is_initialized() and dist.get_world_size() == manifest.world_size
    saved, weights = Saved(root, manifest, dist.get_rank() if same_size else 0), Weights(model)
    fit.check_model(manifest, weights, with_optimizer=False)
    extra, others = saved.stage_rest(weights)
    saved.fill(weights, others)
    return extra
