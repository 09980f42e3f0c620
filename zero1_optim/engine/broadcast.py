"""Starts all ranks from the first one's weights, as DDP does when it is built.

It is needed only for parameters that no wrapper has. Ranks usually have equal weights already, so
they compare checksums, and only tensors that differ somewhere travel.
"""

import itertools

import torch
from torch import Tensor

from .. import ddp
from ..comm.all_gather import Gather
from ..comm.peer_channel import PeerChannel
from ..layout.checksum import checksums
from ..layout.dtensors import locals_of
from ..layout.options import Options
from ..layout.parameters import Layout, Parameters

_AWAITED = "the comparison of the ranks' weights"


def broadcast_weights(
    channel: PeerChannel,
    options: Options,
    tensors: list[Tensor],
    overwritten: ddp.OverwrittenWeights | None,
) -> None:
    """``overwritten`` keeps this rank's own values, if a wrapper may yet ask for them."""
    if not tensors:
        return
    mine = b"".join(n.to_bytes(8, "little", signed=True) for n in checksums(locals_of(tensors)))
    first = channel.bitwise_or(mine if channel.rank == 0 else bytes(len(mine)), _AWAITED)
    differs = [mine[at : at + 8] != first[at : at + 8] for at in range(0, len(mine), 8)]
    own = locals_of(itertools.compress(tensors, differs)) if overwritten else []
    values = [tensor.detach().to("cpu", copy=True) for tensor in own]
    anywhere = itertools.compress(tensors, channel.anywhere(differs, _AWAITED))
    params = Parameters([{"params": list(anywhere)}])
    layout = Layout.make(params, options, None, channel.topology)
    for device in dict.fromkeys(params.devices):
        for transport in channel.broadcasters(device):
            gather = Gather(layout, 2 * layout.bucket_bytes)
            with torch.no_grad():
                for bucket in layout.plan.buckets:
                    if layout.device(bucket) == device:
                        gather.share([bucket._replace(owner=0)], transport)
                gather.finish_all()
    if overwritten:
        overwritten.keep(own, values, list(map(id, tensors)))
