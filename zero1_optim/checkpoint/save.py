"""Saving: each rank writes its part, and the first one commits when it sees them all.

A save must survive a kill at any moment, and gather nothing. So all write into a fresh data folder
while the old checkpoint stays whole, and replacing the manifest switches between the two. Until
then the disk holds both. A background save also holds a copy of the rank's part in host memory.
"""

import heapq
import os
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, overload

from torch import Tensor, nn

from .. import _torch
from .._sections import section
from ..comm.control import Operation
from ..engine import interruptions
from ..engine.background_save import BackgroundSave, wait_for_save
from ..optimizer import ShardedOptimizer
from ..state.edits import fingerprint
from ..state.state_dicts import Divided
from ..update.values import State
from . import averages, folder, state
from .hooks import divided_state_dict
from .hyperparameters import check_same_hyperparameters
from .manifest import File, Manifest, Weight, describe_class, describe_parameters
from .ranks import Conclude, Ranks, engine_of
from .tensor_parallel import TensorParallel
from .values import check_loadable, fingerprints
from .weights import MODULES, Weights


@overload
def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: ShardedOptimizer,
    extra: Any = None,
    *,
    background: Literal[True],
) -> Future[None]: ...


@overload
def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: ShardedOptimizer,
    extra: Any = None,
    *,
    background: bool = False,
) -> Future[None] | None: ...


@_torch.compiler.never_compile
def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: ShardedOptimizer,
    extra: Any = None,
    *,
    background: bool = False,
) -> Future[None] | None:
    """Saves the model, the optimizer and ``extra`` in the folder ``path``. All ranks call this.

    A checkpoint that is there stays loadable until the new one is complete, whatever happens.

    Args:
        path: a folder on a file system that all ranks share.
        model: with or without its DDP and ``torch.compile`` wrappers.
        optimizer: each rank writes the state that it owns, and gathers nothing.
        extra: anything that ``torch.load(weights_only=True)`` reads. It may differ between ranks.
        background: copies the rank's part to host memory, writes it on a thread, and returns a
            future. The next save or load, ``close()`` and exit wait for it. If it fails and
            ``result()`` is not asked, the next save is written before it returns, and warns; a
            load, ``close()`` or exit that comes first raises the failure.
    """
    operation = Operation.SAVE_CHECKPOINT
    interruptions.check_may_save(engine := engine_of(operation, model, optimizer))
    with section(operation.value):
        if (slices := TensorParallel.of(model, operation)) is None:
            interruptions.begin_save(engine)
        else:
            slices.begin_save(engine)
        return _save_begun(Ranks(operation, optimizer), slices, path, model, extra, background)


def _save_begun(
    ranks: Ranks,
    slices: TensorParallel | None,
    path: str | os.PathLike[str],
    model: nn.Module,
    extra: Any,
    background: bool,
) -> Future[None] | None:
    failed = ranks.each(wait_for_save)
    ranks.engine.has_peers()  # processes that are strangers would sweep each other's data
    if not ranks.same(bool(background)):
        raise ValueError("background= differs between the ranks; pass the same on all")
    root = ranks.each(lambda: folder.local_path(path))
    failed = [save for save in failed if save.is_replaced_by(str(root), ranks.engine)]
    if slices is not None:
        slices.check_replicas(ranks)
        # The slices agree through the mesh's collectives, which only the training thread may use.
        slices.save(ranks, root, lambda place: _save(ranks, place, model, extra, background=False))
    else:
        check_same_hyperparameters(ranks)
        # Not after a failure, or a loop that never asks could go on for days with no checkpoint.
        if background and not any(ranks.share(bool(failed))):
            return _save(ranks, root, model, extra, background=True)
        _save(ranks, root, model, extra, background=False)
    for save in failed:
        save.excuse(str(root))
    return BackgroundSave(str(root), ranks.engine, lambda: None) if background else None


def _save(
    ranks: Ranks, root: Path, model: nn.Module, extra: Any, background: bool
) -> Future[None] | None:
    from . import store  # torch.distributed.checkpoint is slow to import

    engine, owners = ranks.engine, list(ranks.topology.groups[0])
    weights = ranks.each(lambda: Weights(model, ranks.params))
    divided = divided_state_dict(ranks)
    entries, per_rank = _own_entries(ranks, divided)
    own = ranks.each(lambda: _own_values(divided.header, entries, weights, extra))
    described, averaged = averages.to_values(ranks)
    own |= averaged
    writers = _choose_writers(ranks, weights)
    own |= {f"weights/{n}": weights.values[n] for n, rank in writers.items() if rank is None}
    share = {name: weights.values[name] for name, rank in writers.items() if rank == ranks.rank}
    ranks.first(lambda: check_loadable("the model's state_dict()._metadata", weights.modules))
    if ranks.rank == 0:
        share[MODULES] = weights.modules

    data = root / ranks.share(folder.fresh_name())[0]
    manifest = Manifest(
        data.name,
        ranks.size,
        describe_class(engine),
        describe_parameters(engine, ranks.params, weights.param_names) if ranks.rank == 0 else [],
        {n: Weight(weights.shape(n), s, writers[s]) for n, s in weights.stored_as.items()},
        files=[],
        owners=None if owners == list(range(len(owners))) else owners,
        per_rank=per_rank or None,
        averages=described or None,
        modules=True,
    )
    parts = {
        folder.own_folder(data, ranks.rank): own,
        folder.weights_folder(data, ranks.rank): share,
    }
    if background:
        parts = ranks.each(
            lambda: {p: {n: store.freeze(v) for n, v in part.items()} for p, part in parts.items()}
        )
    ranks.first(lambda: folder.claim(data))
    conclude: Conclude[dict[str, File]] = ranks.concluding(background)
    first, names = ranks.rank == 0, list(map(ranks.name, range(ranks.size)))

    def finish() -> None:
        try:
            conclude(lambda: _write(parts), lambda files: _commit(root, manifest, files, names))
        except BaseException:
            if first:  # no other rank can know that the commit is not about to happen
                folder.sweep(root)
            raise

    if background:
        return BackgroundSave(str(root), engine, finish)
    finish()
    return None


def _own_entries(ranks: Ranks, divided: Divided) -> tuple[dict[int, State], list[int]]:
    """The state that this rank writes, and the parameters for which every rank writes its own."""
    numbers, unsharded = ranks.params.numbers, ranks.unsharded()
    entries = {numbers[key]: entry for key, entry in ranks.each(divided.parts).items()}
    digests = ranks.each(
        lambda: {str(n): fingerprint(entries[n]).to_bytes(8, "little") for n in unsharded}
    )
    per_rank = sorted(map(int, ranks.differing(digests)))
    writes = dict.fromkeys(unsharded, ranks.rank == 0) | dict.fromkeys(per_rank, True)
    original = ranks.topology.is_original
    return {n: entry for n, entry in entries.items() if writes.get(n, original)}, per_rank


def _own_values(
    header: dict[str, Any], entries: dict[int, State], weights: Weights, extra: Any
) -> dict[str, Any]:
    """What only this rank has. Checks that all values, the model's too, would load again."""
    for group in header["param_groups"]:
        group.pop("param_names", None)  # the optimizer that loads may have another order
    check_loadable("extra", extra)
    for name, value in weights.values.items():
        check_loadable(f"the model's {name}", value)
    values = {"extra": extra, "optimizer": state.header_value(header)}
    for number, entry in entries.items():
        values |= state.to_values(number, weights.param_names[number], entry)
    return values


def _choose_writers(ranks: Ranks, weights: Weights) -> dict[str, int | None]:
    """Gives each weight, largest first, to the rank that has least to write.

    Of those that differ between ranks, the first rank writes the sharded parameters, which a
    load must leave equal. The others go to None, and each rank writes its own.
    """
    _check_same_model(ranks, weights)
    stored = {name: weights.values[name] for name in sorted(set(weights.stored_as.values()))}
    digests = ranks.each(lambda: fingerprints(stored) if ranks.size > 1 else {})
    trained = set(weights.param_names) - {weights.param_names[n] for n in ranks.unsharded()}
    writers = {name: 0 if name in trained else None for name in sorted(ranks.differing(digests))}
    sizes = {
        name: value.numel() * value.element_size() if isinstance(value, Tensor) else 0
        for name, value in stored.items()
        if name not in writers
    }
    loads = [(0, rank) for rank in range(ranks.size)]
    for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
        load, rank = loads[0]
        writers[name] = rank
        heapq.heapreplace(loads, (load + sizes[name], rank))
    return writers


def _check_same_model(ranks: Ranks, weights: Weights) -> None:
    mine = {}
    for name, stored_as in weights.stored_as.items():
        shape = weights.shape(name)
        form = "present" if shape is None else f"{weights.values[name].dtype} {tuple(shape)}"
        mine[name] = form if stored_as == name else f"tied to {stored_as}"
    if difference := ranks.first_difference(mine, "absent"):
        raise ValueError(f"{difference}; pass the same model on every rank")


def _write(parts: dict[Path, dict[str, Any]]) -> dict[str, File]:
    """Empties ``parts`` as it goes, which frees the copies of a background save."""
    from . import store

    files: dict[str, File] = {}
    try:
        for part in [part for part, values in parts.items() if values]:
            with folder.writing(part):
                store.write(part, parts.pop(part))
                files |= folder.seal(part)
    finally:
        parts.clear()
    return files


def _commit(
    root: Path, manifest: Manifest, written: list[dict[str, File]], names: list[str]
) -> None:
    manifest = replace(
        manifest, files=[{name: File(*fields) for name, fields in own.items()} for own in written]
    )
    for writer, files in zip(names, manifest.files):
        if file := folder.unseen(root / manifest.data, files):
            raise RuntimeError(
                f"{names[0]} does not see {file}, which {writer} wrote, so nothing was saved; pass "
                "the same path on all ranks, on a file system that they share"
            )
    with folder.writing(root):
        folder.commit(root, manifest)
    folder.remove_superseded(root, manifest.data)
