"""The modules of this process. An optimizer is given tensors only, and must find what holds them.

A scan of the heap is slow. So there is one, for the first optimizer, and after it modules are noted
as they are built.
"""

import functools
import gc
import weakref
from typing import Any

import torch
from torch import nn

from .. import _torch
from .parameters import Parameters

_modules = weakref.WeakValueDictionary[int, nn.Module]()  # by id()


def live_modules() -> list[nn.Module]:
    """All but those that were copied or unpickled since the scan, or were frozen before it."""
    _scan_and_watch()
    return list(_modules.values())


def renormalized(params: Parameters) -> str | None:
    """Such a layer rewrites the rows that its rank looks up, so the replicas differ by design."""
    for module in live_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and getattr(module, "max_norm", None):
            for param in module.parameters(recurse=False):
                if (number := params.numbers.get(id(param))) is not None:
                    return (
                        f"{params.label(number)} belongs to an embedding with max_norm, which "
                        "each rank's forward pass edits differently; give it a plain optimizer"
                    )
    return None


def _note(module: nn.Module) -> None:
    _modules[id(module)] = module


@_torch.compiler.only_inline  # a forward pass may make modules
def _built(module: nn.Module, name: str, member: Any) -> None:
    if not torch.compiler.is_compiling():
        _note(module)


@functools.cache
def _scan_and_watch() -> None:
    for found in gc.get_objects():
        if issubclass(type(found), nn.Module):
            _note(found)
    nn.modules.module.register_module_module_registration_hook(_built)
    nn.modules.module.register_module_parameter_registration_hook(_built)
