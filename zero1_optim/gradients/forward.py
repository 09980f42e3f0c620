"""What happens before a DDP wrapper's forward pass."""

import torch

from .. import _torch
from .._registry import registry
from ..comm.context import in_order
from ..comm.control import Operation
from ..ddp.wrapper import Intent, Wrapper
from .backward import BackwardPass


def before_forward(wrapper: Wrapper) -> None:
    ddp = wrapper.ddp()
    for session in list(registry.joining.values()):
        if any(ddp is joinable for joinable in session.joinables):
            session.take_turn()
    averagers = [a for a in registry.averagers if wrapper.holds_any(a.hooks.params)]
    if not averagers:
        wrapper.announced = None
        return wrapper.stop_listening()
    wrapper.listen()
    BackwardPass.settle()
    if torch.is_grad_enabled() and not ddp.require_backward_grad_sync:
        wrapper.note_forward(Intent.LOCAL)
    elif torch.is_grad_enabled():
        if registry.backward is not None:
            registry.backward.make_way()
        wrapper.choose()  # now, so that the buckets are not part of the peak
        if _torch.ddp_averages_in_python(ddp):
            wrapper.note_forward(Intent.DDP)
    rebuilds = torch.is_grad_enabled() and wrapper.own_passes == _torch.ddp_rebuilds_after(ddp)
    if (rebuilds or ddp.will_sync_module_buffers()) and not wrapper.joining:
        # DDP is about to broadcast. A rank that waits for that, or fills its launch queue behind
        # it, blocks inside CUDA's driver, and could not answer a peer that still reads its state.
        reducers = [a.reducer for a in averagers if a.reducer and not a.params.on_cpu]
        contexts = {reducer.channel.context for reducer in reducers}
        for context in in_order(contexts) if registry.backward is None else ():
            if set(context.monitor.ranks) <= set(wrapper.ranks):
                context.control.handshake(Operation.DDP_FORWARD)
