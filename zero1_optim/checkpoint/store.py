"""Named values in one folder of torch.distributed.checkpoint, written and read by one rank.

This drives torch's planner and writer itself. ``dcp.save`` runs collectives on the default group,
which hang when a rank dies, and torch 2.6 has no way to turn them off. torch's reader is not used,
as it runs whatever the index says.
"""

import io
import os
import pickle
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from . import index
from .manifest import RESTORE
from .safetensors_file import Form
from .values import is_dense

_COPY_BYTES = 256 << 20  # for one file, whose tensors torch's writer keeps until it is finished


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """The default pickles a Path, which another system or Python may be unable to read."""


@dataclass(frozen=True)
class _Pickled:
    data: io.BytesIO


def freeze(value: Any) -> Any:
    """A copy in host memory that `write` stores as it would store the value now."""
    if is_dense(value):
        if not (value.is_contiguous() and value.numel()):
            return value.detach().to("cpu", copy=True)
        # Page faults cost more than the copy, and NumPy asks Linux for huge pages.
        memory = torch.from_numpy(np.empty(value.nbytes, np.uint8))
        return memory.view(value.dtype).view(value.shape).copy_(value.detach())
    torch.save([value], data := io.BytesIO())
    return _Pickled(data)


class _Copier(dcp.DefaultSavePlanner):
    """Makes the copies that the writer would make, so that it can free them."""

    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._copies: list[Tensor] = []

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor | io.BytesIO:
        item = self.lookup_object(write_item.index)
        if isinstance(item, list) and isinstance(item[0], _Pickled):
            return item[0].data
        data = super().resolve_data(write_item)
        if isinstance(data, Tensor) and _copied_bytes(data):
            data = data.to("cpu", copy=True)
            self._copies.append(data)
        return data

    def free_copies(self) -> None:
        """Some versions of torch.save hold on to a storage until garbage is collected."""
        while self._copies:
            self._copies.pop().untyped_storage().resize_(0)


def _copied_bytes(value: Any) -> int:
    """A tensor is written from host memory that holds nothing else."""
    if not is_dense(value) or (value.is_cpu and value.untyped_storage().nbytes() == value.nbytes):
        return 0
    return value.nbytes


def _split(plan: dcp.SavePlan, values: Mapping[str, Any]) -> list[dcp.SavePlan]:
    """A plan for each file. Its copies fit into `_COPY_BYTES`, unless there is only one."""
    files: list[list[dcp.WriteItem]] = [[]]
    held = 0
    for item in plan.items:
        size = _copied_bytes(values[item.index.fqn])
        if held and size and held + size > _COPY_BYTES:
            files.append([])
            held = 0
        files[-1].append(item)
        held += size
    return [replace(plan, items=items) for items in files]


def write(folder: Path, values: Mapping[str, Any]) -> None:
    """Writes and syncs the values, one file at a time."""
    # In a list, a sparse tensor or a subclass is pickled and not taken for a dense one.
    items = {name: v.detach() if is_dense(v) else [v] for name, v in values.items()}
    planner = _Copier()
    # With no copying ahead, a rank that trains on the CPU never starts an accelerator.
    writer = _Writer(folder, per_thread_copy_ahead=0)
    planner.set_up_planner(items, is_coordinator=True)
    writer.set_up_storage_writer(True)
    plan = writer.prepare_local_plan(planner.create_local_plan())
    plans, metadata = planner.create_global_plan([plan])
    results = []
    for part in writer.prepare_global_plan(_split(plans[0], items)):
        results.append(writer.write_data(planner.finish_plan(part), planner).wait())
        planner.free_copies()
    writer.finish(metadata, results)


class _Window(io.RawIOBase):
    """A stretch of a file as a file of its own, so that its bytes are not in memory twice."""

    def __init__(self, stream: BinaryIO, offset: int, length: int) -> None:
        self._stream, self._start, self._stop = stream, offset, offset + length
        stream.seek(offset)

    def tell(self) -> int:
        return self._stream.tell() - self._start

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: self._start, os.SEEK_END: self._stop}
        return self._stream.seek(origins.get(whence, self._stream.tell()) + offset) - self._start

    def readinto(self, buffer: Any) -> int:
        left = max(0, self._stop - self._stream.tell())
        return self._stream.readinto(memoryview(buffer)[:left])  # type: ignore[attr-defined]


class Store:
    """Reads what `write` wrote, from no other files in the folder than those named."""

    def __init__(self, folder: Path, files: Collection[str]) -> None:
        self._folder, self._entries = folder, index.read(folder, files)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def form(self, name: str) -> Form | None:
        """None for what is not a dense tensor."""
        return self._entry(name).form

    def read(self, name: str, into: Tensor | None = None) -> Any:
        """A value on the CPU. A dense tensor goes ``into`` the given one, if any."""
        file, offset, length, form = self._entry(name)
        with open(self._folder / file, "rb") as stream:
            window: Any = _Window(stream, offset, length)
            try:
                value = torch.load(window, map_location="cpu", weights_only=True, mmap=False)
            except pickle.UnpicklingError as error:
                raise RuntimeError(
                    f"{name} in {self._folder} holds a class that is not allowed here; pass it to "
                    f"torch.serialization.add_safe_globals, as the job that saved it did. {error}"
                ) from error
        if form is None:
            (value,) = value
        elif is_dense(value) and form == (value.dtype, list(value.shape)):
            value = value.detach()
        else:
            raise RuntimeError(f"{name} in {self._folder} is not what its index says; {RESTORE}")
        if into is not None:
            return into.copy_(value)
        return value.resolve_conj().resolve_neg().contiguous() if form else value

    def _entry(self, name: str) -> index.Entry:
        if name not in self._entries:
            raise RuntimeError(f"{name} is missing from {self._folder}; {RESTORE}")
        return self._entries[name]
