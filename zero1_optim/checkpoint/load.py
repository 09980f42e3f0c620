"""Loading: every rank checks and stages its part, and only then is anything changed."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from .. import _torch
from ..comm.gate import Point
from ..engine.engine import Engine
from ..optimizer import ShardedOptimizer
from ..update.plain_format import Loaded
from ..update.reshard import reshard
from ..update.updater import State
from . import fit, folder, state
from .manifest import Manifest
from .ranks import Ranks
from .weights import Weights

if TYPE_CHECKING:
    from .store import Store


@_torch.never_compile
def load_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, optimizer: ShardedOptimizer
) -> Any:
    """Loads what `save_checkpoint` saved, and returns its ``extra``. All ranks call this.

    The world size, bucket size, partition and wrappers may differ from those that saved it. At the
    same world size each rank gets its own ``extra`` and buffers back, and else the first rank's.

    A checkpoint that is damaged or does not fit is refused on every rank, with nothing changed.
    Load only checkpoints that you trust: part of the format is a pickle.
    """
    ranks = Ranks(Point.LOAD_CHECKPOINT, model, optimizer)
    engine = ranks.engine
    root = ranks.each(lambda: folder.local_path(path))
    manifest = ranks.each(lambda: folder.read_manifest(root))
    if not ranks.same(manifest.data):
        raise RuntimeError(
            f"the ranks see different checkpoints ({ranks.name(ranks.rank)} has "
            f"{root / manifest.data}); pass the same path on all, on a file system that they share"
        )
    saved = _Saved(root, manifest, ranks.rank if manifest.world_size == ranks.size else 0)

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


class _Saved:
    """A checkpoint as one rank reads it. What ranks do not share comes from the rank ``home``."""

    def __init__(self, root: Path, manifest: Manifest, home: int) -> None:
        self._data, self._manifest, self._home = root / manifest.data, manifest, home
        self._stores: dict[Path, Store] = {}

    def verify(self, rank: int, size: int) -> None:
        """Checks this rank's share of the files. No rank may read on until all have."""
        for files in self._manifest.files[rank::size]:
            folder.verify(self._data, files)

    def stage_optimizer(self, engine: Engine, numbers: dict[int, int]) -> Loaded:
        params, own = engine.params, engine.layout.parts
        targets = {was: own[now] for was, now in numbers.items() if now in own}
        shapes = [params.shapes[now] for now in numbers.values()]
        parts = reshard(self._manifest.plan(), self._read_state, targets, shapes)
        same_dtype = {
            now
            for saved, now in zip(self._manifest.parameters, numbers.values())
            if saved.update_dtype == str(engine.options.update_dtype(params.dtypes[now]))
        }
        form, header = engine.local.format(), self._own(self._home).read("optimizer")
        renumbered = ((numbers[was], part) for was, part in parts)
        return form.unpack(header, params, form.match(header, params), renumbered, same_dtype)

    def stage_rest(self, weights: Weights) -> tuple[Any, dict[str, Any]]:
        """``extra``, and the model's values that cannot be read in place."""
        others = {}
        for name in weights.values:
            store, key = self._locate(name)  # an index that cannot be read must fail now
            if weights.target(name) is None:
                others[name] = store.read(key)
        return self._own(self._home).read("extra"), others

    def fill(self, weights: Weights, others: dict[str, Any]) -> None:
        """Overwrites the model in place: staging it would take a second model's memory."""
        try:
            for name in dict.fromkeys(weights.stored_as.values()):
                if name not in others:
                    store, key = self._locate(name)
                    store.read(key, into=weights.target(name))
            weights.apply(others)
        except Exception as error:
            raise RuntimeError(
                f"the model is only partly loaded from {self._data}, after {type(error).__name__}: "
                f"{error}; load a checkpoint again before using it"
            ) from error

    def _read_state(self, rank: int, params: list[int]) -> dict[int, State]:
        return {param: state.from_store(self._own(rank), param) for param in params}

    def _locate(self, name: str) -> "tuple[Store, str]":
        saved = self._manifest.weights[name]
        if saved.rank is None:
            return self._own(self._home), f"weights/{saved.stored_as}"
        return self._open(folder.weights_folder(self._data, saved.rank)), saved.stored_as

    def _own(self, rank: int) -> "Store":
        return self._open(folder.own_folder(self._data, rank))

    def _open(self, part: Path) -> "Store":
        from .store import Store  # torch.distributed.checkpoint is slow to import

        if part not in self._stores:
            self._stores[part] = Store(part)
        return self._stores[part]
