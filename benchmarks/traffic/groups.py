"""What crosses between the groups of ``shard_size``, beside what DDP sends. On CPU ranks.

python -m benchmarks.traffic.groups
"""

from functools import partial

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.common.local import Figures, print_table, run_job, wants_tiny
from benchmarks.common.model import SHAPES, build_model, make_batch
from benchmarks.common.training import Loop
from benchmarks.traffic import tcp_bytes_sent, tcp_sockets
from zero1_optim import ShardedAdamW


def _crossing(model_name: str, shard_size: int, sharded: bool) -> Figures:
    shape, rank = SHAPES[model_name], dist.get_rank()
    model = DistributedDataParallel(build_model(shape))
    options = {"shard_size": shard_size, "grad_sync": "reduce_scatter"} if sharded else {}
    loop = Loop(
        model,
        (ShardedAdamW if sharded else torch.optim.AdamW)(model.parameters(), fused=True, **options),
    )
    step = partial(loop.step, [make_batch(shape, 16, rank)])
    for _ in range(2):  # DDP rebuilds its buckets in the second
        step()
    ends: list = [None] * dist.get_world_size()
    dist.all_gather_object(ends, [(remote, local) for local, remote, _ in tcp_sockets()])
    abroad = {e for r, own in enumerate(ends) if r // shard_size != rank // shard_size for e in own}
    before = tcp_bytes_sent(), tcp_bytes_sent(abroad)
    step()
    dist.barrier()
    after = tcp_bytes_sent(), tcp_bytes_sent(abroad)
    names = "sent MB", "to other groups MB"
    return {name: (now - then) / 1e6 for name, now, then in zip(names, after, before)}


def main() -> None:
    model = "tiny" if wants_tiny(__doc__) else "27m"
    rows = {}
    for ranks, shard_size in ((4, 2), (8, 4)):
        for label, sharded in (("DDP", False), ("shard_size", True)):
            job = partial(_crossing, model, shard_size, sharded)
            rows[f"{label}, {ranks} ranks in groups of {shard_size}"] = run_job(ranks, job)
    print_table(f"The rank that sends most in a step, {model} model", "contender", rows)


if __name__ == "__main__":
    main()
