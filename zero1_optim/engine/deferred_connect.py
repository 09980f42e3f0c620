"""Optimizers that were built before there was a process group, and wait for one.

The last chance to share the first rank's weights is just before the first forward pass. So in a
process that is one of several, a hook on all modules looks for the group until then.
"""

import multiprocessing
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..comm.attempts import group_store
from ..comm.launch import launched_ranks
from ..comm.rendezvous import ALL_CAME, counted_turn, rendezvous

Connect = Callable[[bool], None]  # takes whether to share the first rank's weights

_ARRIVAL_SECONDS = 10.0
_waiting: list[Connect] = []  # oldest first, which is the same on every rank
_hooks: list[RemovableHandle] = []


def wait_for_group(connect: Connect) -> None:
    _waiting.append(connect)
    # A hook on every module makes torch.compile warn, so a lone process is spared it.
    one_of_several = launched_ranks(os.environ) > 1 or multiprocessing.parent_process() is not None
    if one_of_several and not _hooks:
        _hooks.append(nn.modules.module.register_module_forward_pre_hook(_before_forward))


def forget(connect: Connect) -> None:
    if connect in _waiting:
        _waiting.remove(connect)
    if not _waiting:
        _remove_hook()


def connect_all(share_weights: bool) -> None:
    _remove_hook()
    while _waiting:
        _waiting.pop(0)(share_weights)


def check_not_launched() -> None:
    ranks = launched_ranks(os.environ)
    if ranks > 1:
        raise RuntimeError(
            f"the launcher started {ranks} ranks but there is no process group, so each would "
            "train alone; call zero1_optim.init_distributed() or "
            "torch.distributed.init_process_group() before training"
        )


def _remove_hook() -> None:
    while _hooks:
        _hooks.pop().remove()


def _before_forward(module: nn.Module, args: Any) -> None:
    if torch.compiler.is_compiling() or not (_hooks and torch.is_grad_enabled()):
        return
    if (group := dist.group.WORLD) is not None:
        _remove_hook()
        # One rank alone may run a forward pass. Then the weights are only compared, in step().
        turn = counted_turn(dist.PrefixStore("arrival", group_store(group)), group.rank())
        if rendezvous(turn, group.size(), _ARRIVAL_SECONDS) == ALL_CAME:
            connect_all(share_weights=True)
