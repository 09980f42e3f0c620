"""Hearing of each wrapper that is built, and of each of its forward passes.

torch has no hook for either that survives a copy, so two of DDP's methods are wrapped when the
first optimizer is built. Wrappers that exist by then are found among the process's modules.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .. import _torch
from ..comm.context import in_order
from ..comm.control import Operation
from ..layout.modules import live_modules
from . import discovery, overwritten
from .wrapper import Intent, Takeover, Wrapper


@functools.cache
def watch(takeover: Takeover) -> None:
    """For the life of the process."""

    @_torch.compiler.never_compile
    def notice(ddp: nn.Module) -> None:
        if discovery.wrapper_of(ddp) is None and hasattr(ddp, "reducer"):
            takeover.before_new_wrapper(set(map(id, ddp.parameters())))
            discovery.add(ddp, Wrapper(ddp, takeover))
            overwritten.note_wrapper()

    @_torch.compiler.never_compile
    def forward(ddp: nn.Module) -> None:
        notice(ddp)  # gc.freeze() hides one from the search
        if (wrapper := discovery.wrapper_of(ddp)) is not None:
            _before_forward(wrapper, takeover)

    _torch.ddp.on_reducer_made(notice)
    _torch.ddp.on_forward(forward)
    for module in live_modules():
        if isinstance(module, DistributedDataParallel) and "_modules" in vars(module):
            notice(module)


@functools.cache
def watch_outputs(
    after: Callable[[nn.Module, Any], None], on_error: Callable[[RuntimeError], None]
) -> None:
    """``after`` gets each wrapped module and its output, for the life of the process."""
    _torch.ddp.around_module(after, on_error)


def _before_forward(wrapper: Wrapper, takeover: Takeover) -> None:
    ddp, tracking = wrapper.ddp(), torch.is_grad_enabled()
    if not takeover.hears(wrapper.holds_any):
        wrapper.announced = None
        return wrapper.stop_listening()
    wrapper.listen()
    syncs = tracking and ddp.require_backward_grad_sync
    takeover.before_forward(syncs)
    if syncs:
        wrapper.choose()  # now, so that the buckets are not part of the peak
        if _torch.ddp.averages_in_python(ddp):
            wrapper.note_forward(Intent.DDP)
    elif tracking:
        wrapper.note_forward(Intent.LOCAL)
    rebuilds = tracking and wrapper.own_passes == _torch.ddp.rebuilds_after(ddp)
    if (rebuilds or ddp.will_sync_module_buffers()) and not (wrapper.joining or takeover.is_busy()):
        # DDP is about to broadcast. A rank that waits for that, or fills its launch queue behind
        # it, blocks inside CUDA's driver, and could not answer a peer that still reads its state.
        for context in in_order(takeover.contexts_on_accelerators(wrapper.holds_any)):
            if set(context.monitor.ranks) <= set(wrapper.ranks):
                context.control.handshake(Operation.DDP_FORWARD)
