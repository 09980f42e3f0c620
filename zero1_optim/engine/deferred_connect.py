"""Optimizers that were built before there was a process group, and wait for one."""

import multiprocessing
import os
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from .._registry import registry
from ..comm.context import all_arrive
from ..comm.launch import launched_ranks

if TYPE_CHECKING:
    from .engine import Engine

_ARRIVAL_SECONDS = 10.0


def wait_for_group(engine: "Engine") -> None:
    """The last chance to share the first rank's weights is just before the first forward pass."""
    registry.unconnected.append(engine)
    # A hook on every module makes torch.compile warn, so a lone process is spared it.
    one_of_several = launched_ranks(os.environ) > 1 or multiprocessing.parent_process() is not None
    if one_of_several and not registry.connect_hook:
        registry.connect_hook = nn.modules.module.register_module_forward_pre_hook(_before_forward)


def forget(engine: "Engine") -> None:
    if engine in registry.unconnected:
        registry.unconnected.remove(engine)
    if not registry.unconnected:
        _remove_hook()


def connect_all(share_weights: bool) -> None:
    _remove_hook()
    while registry.unconnected:
        registry.unconnected.pop(0).connect_late(share_weights)


def check_not_launched() -> None:
    ranks = launched_ranks(os.environ)
    if ranks > 1:
        raise RuntimeError(
            f"the launcher started {ranks} ranks but there is no process group, so each would "
            "train alone; call zero1_optim.init_distributed() or "
            "torch.distributed.init_process_group() before training"
        )


def _remove_hook() -> None:
    if registry.connect_hook is not None:
        registry.connect_hook.remove()
        registry.connect_hook = None


def _before_forward(module: nn.Module, args: Any) -> None:
    if torch.compiler.is_compiling() or not (registry.connect_hook and torch.is_grad_enabled()):
        return
    if dist.group.WORLD is not None:
        _remove_hook()
        # One rank alone may run a forward pass. Then the weights are only compared, in step().
        if all_arrive(dist.group.WORLD, _ARRIVAL_SECONDS):
            connect_all(share_weights=True)
