"""Checkpoints under tensor parallelism, where each position in the mesh has its own replicas.

Each position saves an ordinary checkpoint of its slice of the model, all inside one fresh data
folder. One manifest then commits them together, so no kill leaves slices of different steps.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .. import _torch
from ..comm.control import Operation
from ..comm.mesh_channel import MeshChannel
from ..engine import interruptions
from ..engine.engine import Engine
from . import folder
from .hyperparameters import check_same_hyperparameters, describe, refusal
from .manifest import Manifest, describe_class
from .ranks import Ranks

T = TypeVar("T")

_UNSUPPORTED = (
    "the model has DTensors on several meshes, or divided among the optimizer's own ranks; save "
    "and load such a model with torch.distributed.checkpoint"
)


class TensorParallel:
    """All ranks of the mesh call each method together."""

    def __init__(self, mesh: DeviceMesh, operation: Operation) -> None:
        self._channel, self._awaited = MeshChannel(mesh), operation.value
        self.index, self.count = self._channel.rank, self._channel.size

    @classmethod
    def of(cls, model: nn.Module, operation: Operation) -> "TensorParallel | None":
        found: Any = filter(_torch.dtensors.is_dtensor, (*model.parameters(), *model.buffers()))
        meshes = {tensor.device_mesh for tensor in found}
        if len(meshes) > 1:
            raise TypeError(_UNSUPPORTED)
        return cls(meshes.pop(), operation) if meshes else None

    def check_replicas(self, ranks: Ranks) -> None:
        if not ranks.same(self.index):
            raise TypeError(_UNSUPPORTED)

    def begin_save(self, engine: Engine) -> None:
        """After Ctrl-C some rank is likely to refuse, and the others would wait for it in vain."""
        timeout = engine.options.timeout
        if isinstance(sys.exc_info()[1], KeyboardInterrupt) or not self._channel.roll_call(
            engine.steps, timeout.total_seconds() if timeout else None
        ):
            raise RuntimeError(
                f"the tensor-parallel ranks may be at different steps: {self._awaited} was called "
                f"after Ctrl-C, or not by all of them at one point. {interruptions.REMEDY}"
            )
        self.each(lambda: interruptions.begin_save(engine))

    def save(self, ranks: Ranks, root: Path, save: Callable[[Path], object]) -> None:
        """``save`` writes this slice's checkpoint in a folder."""
        self.each(lambda: check_same_hyperparameters(ranks))
        if not self.same(describe(ranks.engine.groups)):
            raise refusal("they differ between the positions of the tensor-parallel mesh")
        data = (
            root / self._channel.all_gather(ranks.share(folder.fresh_name())[0], self._awaited)[0]
        )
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
        return self._channel.run_on_all(action, self._awaited)

    def same(self, value: Any) -> bool:
        return self._channel.all_equal(value, self._awaited)
