"""Optimizers that were built before there was a process group, and wait for one."""

import multiprocessing
import os
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..comm.launch import launched_ranks
from ..comm.team import all_arrive

_ARRIVAL_SECONDS = 10.0


class Waiting(Protocol):
    def connect_late(self, share_weights: bool) -> None: ...


_waiting: list[Waiting] = []  # oldest first, which is the same order on every rank
_forward_hook: list[RemovableHandle] = []


def wait_for_group(engine: Waiting) -> None:
    """The last chance to share the first rank's weights is just before the first forward pass."""
    _waiting.append(engine)
    # A hook on every module makes torch.compile warn, so a lone process is spared it.
    one_of_several = launched_ranks(os.environ) > 1 or multiprocessing.parent_process() is not None
    if one_of_several and not _forward_hook:
        _forward_hook.append(nn.modules.module.register_module_forward_pre_hook(_before_forward))


def forget(engine: Waiting) -> None:
    if engine in _waiting:
        _waiting.remove(engine)
    if not _waiting:
        _remove_hook()


def connect_all(share_weights: bool) -> None:
    _remove_hook()
    while _waiting:
        _waiting.pop(0).connect_late(share_weights)


def check_not_launched() -> None:
    ranks = launched_ranks(os.environ)
    if ranks > 1:
        raise RuntimeError(
            f"the launcher started {ranks} ranks but there is no process group, so each would "
            "train alone; call zero1_optim.init_distributed() or "
            "torch.distributed.init_process_group() before training"
        )


def _remove_hook() -> None:
    while _forward_hook:
        _forward_hook.pop().remove()


def _before_forward(module: nn.Module, args: Any) -> None:
    if torch.compiler.is_compiling() or not (_forward_hook and torch.is_grad_enabled()):
        return
    if dist.group.WORLD is not None:
        _remove_hook()
        # One rank alone may run a forward pass. Then the weights are only compared, in step().
        if all_arrive(dist.group.WORLD, _ARRIVAL_SECONDS):
            connect_all(share_weights=True)
