"""The modules of this process. An optimizer is given tensors only, and must find what holds them.

A scan of the heap is slow and misses what ``gc.freeze()`` has hidden. So there is one scan, and
after it modules are noted as they are built. DDP wrappers are noted from the import on.
"""

import gc
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .. import _torch
from .._registry import registry


def live_modules() -> list[nn.Module]:
    """All but those that were copied or unpickled since the scan, and are not wrapped."""
    if not registry.notes_modules:
        registry.notes_modules = True
        _scan()
        nn.modules.module.register_module_module_registration_hook(_built)
        nn.modules.module.register_module_parameter_registration_hook(_built)
    return list(registry.modules.values())


def note(module: nn.Module) -> None:
    registry.modules[id(module)] = module


@_torch.only_inline  # a forward pass may make modules
def _built(module: nn.Module, name: str, member: Any) -> None:
    if not torch.compiler.is_compiling():
        note(module)


def _scan() -> None:
    for found in gc.get_objects():
        if issubclass(type(found), nn.Module):
            note(found)


if dist.is_initialized():  # so a wrapper may exist already, and be frozen by now or later
    if frozen := gc.get_freeze_count():
        gc.unfreeze()
    _scan()
    if frozen:
        gc.freeze()
