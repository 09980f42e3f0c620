"""Checkpoints under tensor parallelism, where each position in the mesh has its own replicas.

Each position saves an ordinary checkpoint of its slice of the model, all inside one fresh data
folder. One manifest then commits them together, so no kill leaves slices of different steps.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from .. import _torch
from ..comm.control import digest
from . import folder
from .hyperparameters import check_same_hyperparameters, describe, refusal
from .manifest import Manifest, describe_class
from .ranks import Ranks

T = TypeVar("T")


class TensorParallel:
    """All ranks of the mesh call each method together."""

    def __init__(self, mesh: Any) -> None:
        self._mesh, self.count = mesh, mesh.size()
        self.index = mesh.mesh.flatten().tolist().index(dist.get_rank())

    @classmethod
    def of(cls, model: nn.Module, ranks: Ranks | None) -> "TensorParallel | None":
        found: Any = [p for p in (*model.parameters(), *model.buffers()) if _torch.is_dtensor(p)]
        meshes = {tensor.device_mesh for tensor in found}
        if not meshes:
            return None
        slices = cls(next(iter(meshes)))
        if len(meshes) > 1 or not (ranks is None or ranks.same(slices.index)):
            raise TypeError(
                "the model has DTensors on several meshes, or divided among the optimizer's own "
                "ranks; save and load such a model with torch.distributed.checkpoint"
            )
        return slices

    def save(self, ranks: Ranks, root: Path, save: Callable[[Path], object]) -> None:
        """``save`` writes this slice's checkpoint in a folder."""
        self.each(lambda: check_same_hyperparameters(ranks))
        if not self.same(describe(ranks.engine.groups)):
            raise refusal("they differ between the positions of the tensor-parallel mesh")
        digits = bytes.fromhex(ranks.share(folder.fresh_name())[0].removeprefix("data-"))
        data = root / f"data-{bytes(self._largest(list(digits))).hex()}"
        manifest = Manifest(
            data.name, ranks.size, describe_class(ranks.engine), [], {}, [], slices=self.count
        )

        def once(action: Callable[[], object]) -> None:
            self.each(lambda: ranks.first(action if self.index == 0 else lambda: None))

        def commit() -> None:
            for index in range(self.count):
                folder.read_manifest(data / f"slice-{index}")  # on a shared file system
            with folder.writing(root):
                folder.commit(root, manifest)
            folder.remove_superseded(root, data.name)

        once(lambda: folder.claim(data))
        self.each(lambda: save(data / f"slice-{self.index}"))
        once(commit)

    def locate(self, root: Path, manifest: Manifest) -> Path:
        """The folder of this slice's checkpoint."""
        if manifest.slices != self.count:
            raise ValueError(
                f"{root} was saved with a tensor-parallel size of {manifest.slices or 1}, but the "
                f"model is on a mesh of {self.count}; only the data-parallel size may change"
            )
        return root / manifest.data / f"slice-{self.index}"

    def each(self, action: Callable[[], T]) -> T:
        """Runs an action in every slice. If it raises in one, all raise."""
        try:
            result = action()
        except Exception:
            self._largest([self.index + 1])
            raise
        if failed := self._largest([0])[0]:
            raise RuntimeError(
                f"the checkpoint failed at position {failed - 1} of the tensor-parallel mesh; the "
                "cause is in the output of the ranks there"
            )
        return result

    def same(self, value: Any) -> bool:
        mine = digest(value) >> 1  # fits an int64
        most, negated_least = self._largest([mine, -mine])
        return most == -negated_least

    def _largest(self, values: list[int]) -> list[int]:
        tensor = torch.tensor(values, device=self._mesh.device_type)
        for group in self._mesh.get_all_groups():
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
        return tensor.tolist()
