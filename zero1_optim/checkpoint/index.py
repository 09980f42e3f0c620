"""A store's ``.metadata``, which torch writes as a pickle, read without running anything.

torch's classes become inert records. So nothing is imported or called, and it does not matter which
version of torch wrote the file.
"""

import pickle
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .manifest import RESTORE
from .safetensors_file import Form

FILE_NAME = ".metadata"
_RECORDED = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")


class Entry(NamedTuple):
    """Where the output of ``torch.save`` for one value lies."""

    file: str
    offset: int
    length: int
    form: Form | None  # None for what is not a dense tensor


class _Record:
    state: Any = ()

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in _RECORDED or (module, name) == ("torch.serialization", "_get_layout"):
            return _Record
        if (module, name) == ("torch", "Size"):
            return tuple
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def read(folder: Path, files: Collection[str]) -> dict[str, Entry]:
    """``files`` are the names in the folder that the manifest has checksums of."""
    file = folder / FILE_NAME
    if FILE_NAME not in files:
        raise RuntimeError(f"{file} is needed, but the manifest does not list it; {RESTORE}")
    with open(file, "rb") as stream:
        try:
            return _entries(_Unpickler(stream).load().state, files)
        except OSError:
            raise
        except Exception as error:
            raise RuntimeError(
                f"{file} is not an index that save_checkpoint() writes ({error}), and nothing in "
                f"it was run; {RESTORE}"
            ) from error


def _entries(index: dict[str, Any], files: Collection[str]) -> dict[str, Entry]:
    entries = {}
    for key, record in index["storage_data"].items():
        name, place = key.state["fqn"], record.state
        if (file := place["relative_path"]) not in files:
            raise ValueError(f"it names {file!r}, which is not one of the folder's listed files")
        if place.get("transform_descriptors") or name in entries:
            raise ValueError(f"{name} is transformed or in several parts")
        saved, form = index["state_dict_metadata"][name].state, None
        if "size" in saved:
            form = Form(saved["properties"].state[0], list(saved["size"]))
        entries[name] = Entry(file, int(place["offset"]), int(place["length"]), form)
    if lost := index["state_dict_metadata"].keys() - entries.keys():
        raise ValueError(f"it has no place for {min(lost)}")
    return entries
