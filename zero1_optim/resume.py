"""Has Trainer, Accelerate and Lightning map a saved optimizer state, where they would read it.

Each calls ``torch.load`` on every rank, the first two with the GPU as ``map_location``, and none
has a hook for that. A mapped file is in the host's page cache once for all ranks, and a sharded
optimizer copies its own part out of it. Nothing else may stay mapped, as the job may write that
file again.
"""

import copy
import functools
import os
import re
import sys
import traceback
import weakref
import zipfile
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_OPTIMIZER_FILE = re.compile(r"optimizer(_\d+)?\.(pt|bin)")  # of Trainer and Accelerate
_LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")
_MAPPED = weakref.WeakValueDictionary[int, Tensor]()  # by id()


@functools.cache
def install() -> None:
    """For the life of the process. Other callers of ``torch.load`` get what they always did."""
    plain_load, plain_load_state_dict = torch.load, Optimizer.load_state_dict

    @functools.wraps(plain_load)
    def load(f: Any, *args: Any, **kw: Any) -> Any:
        path = None if args or "mmap" in kw else _file_to_map(f, sys._getframe(1))
        if path is None:
            return plain_load(f, *args, **kw)
        try:
            loaded = plain_load(path, **{**kw, "map_location": "cpu", "mmap": True})
        except RuntimeError:  # a file system that cannot map; any other cause will show again
            return plain_load(f, **kw)
        return _copy_all_but_state(loaded, kw.get("map_location"))

    @functools.wraps(plain_load_state_dict)
    def load_state_dict(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        plain_load_state_dict(optimizer, state_dict)
        # On the CPU a plain optimizer keeps the very tensors that it is given.
        for holder, key in _places(optimizer.state) if _MAPPED else ():
            if id(holder[key]) in _MAPPED:
                holder[key] = holder[key].clone()

    torch.load = load
    Optimizer.load_state_dict = load_state_dict  # type: ignore[assignment,method-assign]


def is_mapped(state_dict: Any) -> bool:
    """Whether a framework is resuming from this, which it does on all ranks."""
    return bool(_MAPPED) and any(id(holder[key]) in _MAPPED for holder, key in _places(state_dict))


def _file_to_map(file: Any, caller: FrameType) -> str | None:
    package = caller.f_globals.get("__name__", "").partition(".")[0]
    if package in ("transformers", "accelerate") and isinstance(file, str | os.PathLike):
        path = os.fspath(file)
        wanted = bool(_OPTIMIZER_FILE.fullmatch(os.path.basename(path)))
    elif package in _LIGHTNING and type(file).__name__ == "LocalFileOpener":  # of fsspec
        path = file.path
        wanted = any(f.f_code.co_name == "resume_start" for f, _ in traceback.walk_stack(caller))
    else:
        return None
    return path if wanted and zipfile.is_zipfile(path) else None


def _copy_all_but_state(loaded: Any, map_location: Any) -> Any:
    state_dicts = loaded.get("optimizer_states", [loaded]) if isinstance(loaded, dict) else []
    states = [each.get("state") for each in state_dicts if isinstance(each, dict)]
    kept = {id(t): t for holder, key in _places(states) if (t := holder[key]).dim()}
    _MAPPED.update(kept)
    loaded = copy.deepcopy(loaded, dict(kept))
    if isinstance(map_location, str | torch.device):  # as for a rate that is a tensor
        for holder, key in _places(loaded):
            if id(holder[key]) not in kept and key != "step":
                holder[key] = holder[key].to(map_location)
    return loaded


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    """The holder and key of each plain tensor in nested dicts and lists."""
    if isinstance(value, dict | list):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if type(item) is Tensor:
                yield value, key
            else:
                yield from _places(item)
