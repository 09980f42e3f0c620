"""Loading: every rank checks and stages its part, and only then is anything changed."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from .. import _torch
from .._sections import section
from ..comm.control import Operation
from ..engine.background_save import finish_save
from ..optimizer import ShardedOptimizer
from ..state.state_dicts import stage_parts
from . import averages, fit, folder, hooks
from .manifest import Manifest
from .ranks import Ranks, engine_of
from .saved import Saved
from .tensor_parallel import TensorParallel
from .weights import Weights

_LOAD = Operation.LOAD_CHECKPOINT
_NOTHING = object()  # in place of ``extra``, where nothing was saved


@_torch.compiler.never_compile
def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: ShardedOptimizer | None = None
) -> Any:
    """Loads what `save_checkpoint` saved, and returns its ``extra``. All ranks call this.

    Without an optimizer it loads the weights alone, which any process may do by itself.
    FileNotFoundError means that no save has ever finished at ``path``, and nothing else.

    The world size, bucket size, partition and wrappers may differ from those that saved it. At the
    same world size each rank gets its own ``extra`` and buffers back, and else the first rank's.

    A checkpoint that is damaged or does not fit is refused on every rank, with nothing changed.
    It can run no code that ``torch.load(weights_only=True)`` would refuse.
    """
    with section(_LOAD.value), _nothing_is_missing(path):
        if optimizer is None:
            found = _load_weights(path, model)
        else:
            found = _load_together(path, model, optimizer)
    if found is _NOTHING:
        raise folder.nothing_saved(folder.local_path(path))
    return found


@contextlib.contextmanager
def _nothing_is_missing(path: str | os.PathLike[str]) -> Iterator[None]:
    """Scripts take FileNotFoundError for step 0, so no lost file or hook may raise it."""
    try:
        yield
    except FileNotFoundError as error:
        raise RuntimeError(
            f"a file is missing that the load of {os.fspath(path)} needs; restore it, and let no "
            f"other job save there meanwhile ({error})"
        ) from error


def _load_together(
    path: str | os.PathLike[str], model: nn.Module, optimizer: ShardedOptimizer
) -> Any:
    engine_of(_LOAD, model, optimizer).begin(_LOAD)
    ranks = Ranks(_LOAD, optimizer)
    ranks.engine.local.averages.check_not_swapped("load_checkpoint()")
    ranks.each(finish_save)
    root = ranks.each(lambda: folder.local_path(path))
    if (slices := TensorParallel.of(model, _LOAD)) is None:
        manifest = _find(ranks, root)
        return _NOTHING if manifest is None else _load(ranks, root, manifest, model)
    slices.check_replicas(ranks)
    whole = slices.each(lambda: _find(ranks, root))
    if not slices.same(whole and whole.data):
        raise _different(ranks, root, whole)
    if whole is None:
        return _NOTHING
    place = slices.locate(root, whole)
    own = slices.each(lambda: ranks.each(lambda: _verified(ranks, place)))  # before any changes
    return slices.each(lambda: _load(ranks, place, own, model))


def _find(ranks: Ranks, root: Path) -> Manifest | None:
    manifest = ranks.each(lambda: folder.find_manifest(root))
    if not ranks.same(manifest and manifest.data):
        raise _different(ranks, root, manifest)
    return manifest


def _different(ranks: Ranks, root: Path, manifest: Manifest | None) -> RuntimeError:
    mine = root / manifest.data if manifest else f"none in {root}"
    return RuntimeError(
        f"the ranks see different checkpoints ({ranks.name(ranks.rank)} has {mine}); pass the same "
        "path on all, on a file system that they share"
    )


def _verified(ranks: Ranks, root: Path) -> Manifest:
    manifest = folder.read_manifest(root)
    Saved(root, manifest, 0).verify(ranks.rank, ranks.size)
    return manifest


def _load(ranks: Ranks, root: Path, manifest: Manifest, model: nn.Module) -> Any:
    engine = ranks.engine
    saved = Saved(root, manifest, ranks.rank if manifest.world_size == ranks.size else 0)

    def check() -> tuple[Weights, dict[int, int]]:
        weights = Weights(model, ranks.params)
        fit.check_model(manifest, weights)
        return weights, fit.match_parameters(manifest, engine, ranks.params, weights)

    weights, numbers = ranks.each(check)
    ranks.each(lambda: saved.verify(ranks.rank, ranks.size))
    own = {numbers[was] for was in manifest.per_rank or ()}
    if manifest.world_size == ranks.size and own - {*ranks.unsharded()}:
        engine.planner.leave_sharding(
            "the checkpoint has another state for each rank, as the run that saved it was unsharded"
        )
    header, parts, same_dtype = ranks.each(lambda: saved.optimizer(engine, ranks.params, numbers))
    extra, others = ranks.each(lambda: saved.stage_rest(weights))
    averaged = ranks.each(
        lambda: averages.stage(saved, engine.local.averages, ranks.params, numbers)
    )
    # The state goes first, as that frees the old one.
    if hooks.takes_part_in_loading(ranks.optimizer):
        hooks.load_through(
            ranks, header, parts, same_dtype, saved_with_hooks=bool(manifest.modules)
        )
    else:
        loaded = ranks.each(lambda: stage_parts(engine.local, header, parts, same_dtype))
        engine.local.install(loaded, in_place=True)
    engine.local.averages.install(averaged)
    ranks.each(lambda: saved.fill(weights, others))
    return extra


def _load_weights(path: str | os.PathLike[str], model: nn.Module) -> Any:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"load_checkpoint() takes a path and a torch.nn.Module, not a {type(model).__name__}"
        )
    finish_save()
    root = folder.local_path(path)
    if (manifest := folder.find_manifest(root)) is None:
        return _NOTHING
    if (slices := TensorParallel.of(model, _LOAD)) is not None:
        root = slices.locate(root, manifest)
        manifest = folder.read_manifest(root)
    same_size = dist.is_initialized() and dist.get_world_size() == manifest.world_size
    saved, weights = Saved(root, manifest, dist.get_rank() if same_size else 0), Weights(model)
    fit.check_model(manifest, weights, with_optimizer=False)
    extra, others = saved.stage_rest(weights)
    saved.fill(weights, others)
    return extra
