"""A checkpoint as one process reads it."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..engine.engine import Engine
from ..layout.parameters import Parameters, listed
from ..layout.plan import Piece, whole_plan
from ..state.averages import KEY
from ..state.reshard import reshard
from ..update.masters import MASTER
from ..update.values import State
from . import folder, state
from .fit import shape_mismatch
from .manifest import Manifest
from .resizing import check_resizes
from .safetensors_file import Form
from .weights import MODULES, Weights

if TYPE_CHECKING:
    from .store import Store


def average_name(index: int, number: int) -> str:
    return f"average/{index}/{number}"


class Saved:
    """What ranks do not share comes from the rank ``home``.

    A folder is verified when it is first opened, unless the ranks have shared that work.
    """

    def __init__(self, root: Path, manifest: Manifest, home: int) -> None:
        if manifest.slices:
            raise ValueError(
                f"{root} was saved under tensor parallelism, in {manifest.slices} slices; load it "
                "into a model that is parallelized in the same way"
            )
        self._data, self.manifest, self._home = root / manifest.data, manifest, home
        self._stores: dict[Path, Store] = {}
        self._verified = False
        self._plan = manifest.plan()
        self._whole = whole_plan(self._plan.numels)
        self._shapes = [torch.Size(parameter.shape) for parameter in manifest.parameters]

    def verify(self, rank: int, size: int) -> None:
        """Checks this rank's share of the files. No rank may read on until all have."""
        for files in self.manifest.files[rank::size]:
            folder.verify(self._data, files)
        self._verified = True

    def optimizer(
        self, engine: Engine, params: Parameters, numbers: dict[int, int]
    ) -> tuple[dict[str, Any], Iterator[tuple[int, State]], set[int]]:
        """A state dict, this rank's parts of the entries that it lacks, and whose dtypes stay.

        ``numbers`` lead to ``params``, which are all. The results use the engine's numbers.
        """
        header = state.header_from_store(self._own(self._home), engine.groups)
        keys = dict(zip(map(id, listed(engine.groups)), listed(header["param_groups"])))
        ids = {was: id(params.tensors[now]) for was, now in numbers.items()}
        shapes = [params.shapes[now] for now in numbers.values()]
        laid_out, own = engine.params.numbers, engine.layout.parts
        whole = {was: self._whole.pieces(was) for was, key in ids.items() if key not in laid_out}
        for was, entry in reshard(self._plan, self._read_state, whole, shapes):
            header["state"][keys[ids[was]]] = entry
        numbers = {was: laid_out[key] for was, key in ids.items() if key in laid_out}
        targets = {was: own[now] for was, now in numbers.items() if now in own}
        parts = reshard(self._plan, self._read_state, targets, shapes)
        same_dtype = {
            now
            for was, now in numbers.items()
            if self.manifest.parameters[was].dtype()
            == engine.options.update_dtype(engine.params.dtypes[now])
        }
        return header, ((numbers[was], part) for was, part in parts), same_dtype

    def stage_rest(self, weights: Weights) -> tuple[Any, dict[str, Any]]:
        """``extra``, and the model's values that cannot be read in place."""
        resized = [n for n in weights.values if self.manifest.weights[n].shape != weights.shape(n)]
        converted = [] if self.modules is None else weights.of_other_versions(self.modules)
        apart = {weights.stored_as[name] for name in resized + converted}
        others = {}
        for name in weights.values:
            store, key = self._locate(name)  # an index that cannot be read must fail now
            if weights.target(name) is None or weights.stored_as[name] in apart:
                others[name] = store.read(key)
            elif (form := store.form(key)) is None or form.shape != weights.shape(name):
                raise shape_mismatch(name, form.shape if form else None, weights.shape(name))
        for name in resized:  # a module may keep the very tensor that it is given
            others[name] = others[name].to(weights.values[name].device)
        extra = self._own(self._home).read("extra")
        if resized:
            check_resizes(weights, {name: others[name] for name in resized})
        return extra, others

    @cached_property
    def modules(self) -> dict[str, Any] | None:
        """Each module's version. None if the release that saved it did not keep them."""
        if not self.manifest.modules:
            return None
        return self._open(folder.weights_folder(self._data, 0)).read(MODULES)

    def fill(self, weights: Weights, others: dict[str, Any]) -> None:
        """Overwrites the model in place: staging it would take a second model's memory."""
        try:
            for name in dict.fromkeys(weights.stored_as.values()):
                if name not in others:
                    store, key = self._locate(name)
                    store.read(key, into=weights.target(name))
            weights.apply(others, self.modules)
        except Exception as error:
            raise RuntimeError(
                f"the model is only partly loaded from {self._data}, after {type(error).__name__}: "
                f"{error}; load a checkpoint again before using it"
            ) from error

    def form(self, name: str) -> Form | None:
        store, key = self._locate(name)
        return store.form(key)

    def weight(self, name: str) -> Any:
        store, key = self._locate(name)
        return store.read(key)

    def master(self, number: int) -> Tensor | None:
        """A parameter's master weights, whole, without reading the rest of its state."""

        def read(rank: int, params: list[int]) -> dict[int, State]:
            entry = state.from_store(self._shard(rank), number)
            return {number: {MASTER: entry[MASTER]} if MASTER in entry else {}}

        targets = {number: self._whole.pieces(number)}
        return dict(reshard(self._plan, read, targets, self._shapes)).get(number, {}).get(MASTER)

    def average(self, index: int, targets: dict[int, list[Piece]]) -> Iterator[tuple[int, Tensor]]:
        """Some pieces of one of the weight averages, for some parameters."""
        assert self.manifest.averages is not None
        own = set(self.manifest.averages[index].per_rank)

        def read(rank: int, params: list[int]) -> dict[int, State]:
            stores = {n: self._own(self._home) if n in own else self._shard(rank) for n in params}
            return {n: {KEY: store.read(average_name(index, n))} for n, store in stores.items()}

        return ((n, part[KEY]) for n, part in reshard(self._plan, read, targets, self._shapes))

    def whole_average(self, index: int, number: int) -> Tensor:
        return next(self.average(index, {number: self._whole.pieces(number)}))[1]

    def _read_state(self, rank: int, params: list[int]) -> dict[int, State]:
        own = set(self.manifest.per_rank or ())
        return {
            param: state.from_store(
                self._own(self._home) if param in own else self._shard(rank), param
            )
            for param in params
        }

    def _locate(self, name: str) -> "tuple[Store, str]":
        saved = self.manifest.weights[name]
        if saved.rank is None:
            return self._own(self._home), f"weights/{saved.stored_as}"
        return self._open(folder.weights_folder(self._data, saved.rank)), saved.stored_as

    def _shard(self, owner: int) -> "Store":
        return self._own(self.manifest.owners[owner] if self.manifest.owners else owner)

    def _own(self, rank: int) -> "Store":
        return self._open(folder.own_folder(self._data, rank))

    def _open(self, part: Path) -> "Store":
        from .store import Store  # torch.distributed.checkpoint is slow to import

        if part not in self._stores:
            files = {
                name: file
                for own in self.manifest.files
                for name, file in own.items()
                if name.startswith(f"{part.name}/")
            }
            if not self._verified:
                folder.verify(self._data, files)
            self._stores[part] = Store(part, {name.partition("/")[2] for name in files})
        return self._stores[part]
