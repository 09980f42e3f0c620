"""Lets Trainer, Accelerate, Lightning and Fabric resume a state that fits on no single GPU.

Each of them calls ``torch.load`` on the whole saved state on every rank, the first two with the GPU
as ``map_location``, and none has a hook for that. `_RESUMES` lists the methods that do so. While
one of them runs, ``torch.load`` maps the optimizer's file instead of reading it. The host then has
it once, in its page cache, and each sharded optimizer copies its own part out of it.

Everything else in the file is copied at once, as the job may write that file again, and touching a
mapping of a truncated file raises SIGBUS. The cost is a wrapper around private methods of the
frameworks. If one is renamed, that framework loads the whole state, as it does without us.
"""

import contextlib
import copy
import functools
import os
import re
import sys
import threading
import weakref
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from . import _torch
from .run.startup._zero1_optim_hooks import AfterImport

# From the name of a file, and the arguments of the framework's method: the keys under which the
# file has optimizers' state dicts. An empty key stands for the whole file.
_Keys = Callable[[str, list[Any]], list[str]]
_MAPPED = weakref.WeakValueDictionary[int, Tensor]()  # by id()


def _in_its_own_file(name: str, arguments: list[Any]) -> list[str]:
    return [""] if re.fullmatch(r"optimizer(_\d+)?\.(pt|bin)", name) else []


def _in_a_lightning_checkpoint(name: str, arguments: list[Any]) -> list[str]:
    return ["optimizer_states"]


def _as_fabric_is_told(name: str, arguments: list[Any]) -> list[str]:
    """Given no optimizer to load into, it returns the state to the script, which may keep it."""
    if any(isinstance(argument, Optimizer) for argument in arguments):
        return [""]
    entries = (item for state in arguments if isinstance(state, dict) for item in state.items())
    return [key for key, value in entries if isinstance(value, Optimizer)]


_CONNECTOR = "trainer.connectors.checkpoint_connector"
_LIGHTNING = ["_CheckpointConnector.resume_start", "CheckpointConnector.resume_start"]  # 2.x, 1.9
_FABRIC = ["Fabric.load", "Fabric.load_raw"]
_RESUMES: dict[str, tuple[list[str], _Keys]] = {
    "transformers.trainer": (["Trainer._load_optimizer_and_scheduler"], _in_its_own_file),
    "accelerate.accelerator": (["Accelerator.load_state"], _in_its_own_file),
    f"lightning.pytorch.{_CONNECTOR}": (_LIGHTNING, _in_a_lightning_checkpoint),
    f"pytorch_lightning.{_CONNECTOR}": (_LIGHTNING, _in_a_lightning_checkpoint),
    "lightning.fabric.fabric": (_FABRIC, _as_fabric_is_told),
    "lightning_fabric.fabric": (_FABRIC, _as_fabric_is_told),
}


@functools.cache
def install() -> None:
    """For the life of the process. It imports no framework, but waits until the script has."""
    # A framework may be half imported now, if it is what imports torch. All but Lightning's Trainer
    # build the optimizer before they resume, and that one's module is never the first.
    _torch.optim.on_new_optimizer(lambda optimizer: _wrap_methods())
    for package in ("lightning.pytorch", "pytorch_lightning"):
        AfterImport((f"{package}.{_CONNECTOR}",), _wrap_methods)
    _wrap_methods()
    plain_load_state_dict = Optimizer.load_state_dict

    @functools.wraps(plain_load_state_dict)
    def load_state_dict(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        plain_load_state_dict(optimizer, state_dict)
        # On the CPU a plain optimizer keeps the very tensors that it is given: see
        # Optimizer._process_value_according_to_param_policy in torch/optim/optimizer.py.
        for holder, key in _places(optimizer.state) if _MAPPED else ():
            if id(holder[key]) in _MAPPED:
                holder[key] = holder[key].clone()

    Optimizer.load_state_dict = load_state_dict  # type: ignore[assignment,method-assign]


def is_mapped(state_dict: Any) -> bool:
    """Whether a framework is resuming from this, which it does on all ranks."""
    return bool(_MAPPED) and any(id(holder[key]) in _MAPPED for holder, key in _places(state_dict))


def _wrap_methods() -> None:
    for module, (methods, keys) in _RESUMES.items():
        for class_name, name in (method.split(".") for method in methods):
            cls = getattr(sys.modules.get(module), class_name, None)
            if (method := getattr(cls, name, None)) and not hasattr(method, "maps_state"):
                setattr(cls, name, _with_mapping(method, keys))


def _with_mapping(method: Callable[..., Any], keys: _Keys) -> Callable[..., Any]:
    @functools.wraps(method)
    def resume(*args: Any, **kw: Any) -> Any:
        with _mapping(lambda name: keys(name, [*args, *kw.values()])):
            return method(*args, **kw)

    vars(resume)["maps_state"] = True
    return resume


@contextlib.contextmanager
def _mapping(keys_of: Callable[[str], list[str]]) -> Iterator[None]:
    plain_load, thread = torch.load, threading.get_ident()

    @functools.wraps(plain_load)
    def load(f: Any, *args: Any, **kw: Any) -> Any:
        path = _local_path(f) if threading.get_ident() == thread and not args else None
        keys = keys_of(os.path.basename(path)) if path else []
        if not (path and keys and zipfile.is_zipfile(path)):  # torch cannot map its older format
            return plain_load(f, *args, **kw)
        try:
            loaded = plain_load(path, **{**kw, "map_location": "cpu", "mmap": True})
        except RuntimeError:  # a file system that cannot map; any other cause will show again
            return plain_load(f, **kw)
        return _copy_all_but_state(loaded, keys, kw.get("map_location"))

    torch.load = load
    try:
        yield
    finally:
        torch.load = plain_load


def _local_path(file: Any) -> str | None:
    """Lightning opens its files through fsspec, in lightning/fabric/utilities/cloud_io.py."""
    if type(file).__name__ == "LocalFileOpener":
        return file.path
    return os.fsdecode(file) if isinstance(file, str | os.PathLike) else None


def _copy_all_but_state(loaded: Any, keys: list[str], map_location: Any) -> Any:
    found = [loaded.get(key) if key else loaded for key in keys] if isinstance(loaded, dict) else []
    state_dicts = [each for one in found for each in (one if isinstance(one, list) else [one])]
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
