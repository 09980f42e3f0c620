"""The text of ``summary()``, worked out from the plan so that one rank alone can print it."""

from torch import Tensor

from ..layout.plan import part_numel
from ..update.offload import is_offloaded
from .engine import Engine

_ROWS = 16


def summarise(engine: Engine) -> str:
    engine.check_open()
    params, plan, reducer = engine.params, engine.layout.plan, engine.averager.reducer
    trainable = sum(p.numel() for p in params.tensors if p.requires_grad)
    lines = [
        f"{engine.inner_class.name} over {len(params)} tensors, {trainable:,} trainable elements"
    ]
    if engine.unsharded:
        lines.append(f"nothing is sharded: {engine.unsharded}")
    elif reducer is None:
        lines.append("one process: nothing is sharded")
    else:
        devices = [device for device in dict.fromkeys(params.devices) if device.type != "meta"]
        groups = reducer.channel.topology.groups
        copies = f", with a copy in each of {len(groups)} groups"
        cap = engine.options.bucket_bytes(plan.world_size, params.trainable_bytes())
        lines += [
            f"grad_sync: {engine.averager.describe()}",
            f"partition: {_partition(engine)}, over {plan.world_size} ranks"
            + copies * (len(groups) > 1),
            f"transport: {', '.join(reducer.channel.on(device).name for device in devices)}",
            f"buckets:   {len(plan.buckets)}, of up to {round(cap / 2**20, 4):g} MiB",
            f"{'rank':>6} {'tensors':>8} {'elements':>14} {'weight bytes':>14}",
        ]
        for rank in sorted({*range(min(plan.world_size, _ROWS)), engine.layout.rank}):
            parts = {
                param: part_numel(pieces)
                for param, pieces in plan.parts(rank).items()
                if params.tensors[param].requires_grad
            }
            nbytes = sum(numel * params.dtypes[param].itemsize for param, numel in parts.items())
            label = reducer.channel.ranks[reducer.channel.topology.sharing[rank]]
            lines.append(f"{label:>6} {len(parts):>8} {sum(parts.values()):>14,} {nbytes:>14,}")
        if plan.world_size > _ROWS:
            lines.append(f"{'...':>6}")
    shard = f" and {reducer.store.nbytes():,} of gradient" if reducer else ""
    lines.append(f"this rank holds {state_bytes(engine):,} bytes of optimizer state{shard}")
    places = dict.fromkeys(map(engine.options.state_device, params.devices))
    offloaded = " (offloaded)" * is_offloaded(engine.options, params)
    lines.append(f"the state is on {', '.join(map(str, places))}{offloaded}")
    if own := params.left_out():
        lines.append(f"{len(own)} more tensors are outside DistributedDataParallel, and unsharded")
    return "\n".join(lines)


def _partition(engine: Engine) -> str:
    by_elements = [
        str(index) for index, cut in enumerate(engine.planner.partition.by_elements) if cut
    ]
    if len(by_elements) == len(engine.planner.partition.by_elements):
        return "elements"
    return f"elements in group {', '.join(by_elements)}, else tensors" if by_elements else "tensors"


def state_bytes(engine: Engine) -> int:
    """What this rank holds."""
    values = (value for entry in engine.local.held().values() for value in entry.values())
    return sum(v.nbytes for v in values if type(v) is Tensor and not v.is_sparse)
