"""A step under Join, when some ranks have run out of inputs.

Such a rank still updates its shard, but its loop has stopped: it has no scheduler, no clipping and
no edits. So the first rank that has inputs *leads*, and the others fetch those from it. That costs
two more exchanges a step, and the data of whatever the loop has made whole.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..comm import codec
from ..comm.control import Operation
from ..comm.peer_channel import PeerChannel
from ..gradients.step_gradients import StepGradients
from ..layout.parameters import hyperparameters
from ..state.edits import Edits
from ..state.local_state import LocalState
from ..update.values import map_value


def lead(
    channel: PeerChannel,
    local: LocalState,
    gradients: StepGradients,
    edits: Edits | None,
    written: list[int],
) -> None:
    """In a step, offers the ranks that have run out all that the loop has done meanwhile.

    ``written`` are the parameters that it may have edited.
    """
    params, owners = local.layout.params, local.layout.owners
    state = {
        n: map_value(entry, copy.deepcopy) for n, entry in (edits.entries if edits else {}).items()
    }

    @contextlib.contextmanager
    def serve(sender: int, owner: int) -> Iterator[dict[str, Any]]:
        told = gradients.for_follower(owner)
        told["groups"] = [codec.encodable(hyperparameters(group)) for group in params.groups]
        told["state"] = {n: entry for n, entry in state.items() if owner in owners[n]}
        told["weights"] = {n: params.locals[n].detach() for n in written if owner in owners[n]}
        channel.mark(set(params.devices))
        yield told

    for device in set(params.devices) if not params.on_cpu else ():
        torch.get_device_module(device).synchronize(device)  # `serve` runs on another stream
    channel.serve("step", serve)
    try:
        _find_leader(channel)
        channel.barrier(Operation.STEP.value)  # until the followers have their copies
    finally:
        channel.withdraw("step")


def follow(
    channel: PeerChannel, local: LocalState, gradients: StepGradients
) -> tuple[StepGradients, Edits | None]:
    """The other side of `lead`."""
    params, edits = local.layout.params, local.stage()
    leader, owner = _find_leader(channel), channel.topology.owner
    told = channel.ask(leader, "step", "its step, under Join", owner=owner)
    if told["state"]:
        edits = local.edits((edits.entries if edits else {}) | told["state"])
    channel.barrier(Operation.STEP.value)
    for number, weights in told["weights"].items():
        params.locals[number].data.copy_(weights)
    for group, values in zip(params.groups, told["groups"]):
        for key, value in values.items():
            old = group.get(key)
            group[key] = old.copy_(value) if isinstance(old, Tensor) else value
    return gradients.from_leader(told), edits


def _find_leader(channel: PeerChannel) -> int:
    active = bytearray(channel.size)
    active[channel.rank] = not channel.following
    return channel.bitwise_or(bytes(active), Operation.STEP.value).index(1)
