"""How planning, connections and messages grow with the ranks.

python -m benchmarks.traffic.scale
"""

import math
import time
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.common.local import Figures, print_table, run_job, wants_tiny
from benchmarks.traffic import tcp_sockets
from tests import simdevice
from zero1_optim import ShardedAdamW
from zero1_optim.comm.link import NOTICE_TAG, Link
from zero1_optim.layout.options import Options
from zero1_optim.layout.plan import Spec, make_plan, part_numel

_HANDSHAKES = 3  # in a step
# The tensors of a 6.7-billion-parameter decoder with 32 layers of width 4,096.
_LAYER = [4096 * 4096] * 4 + [4096 * 11008] * 3 + [4096] * 2
_NUMELS = [32000 * 4096, *_LAYER * 32, 4096, 32000 * 4096]


def _plan(ranks: int) -> Figures:
    specs = [Spec(numel, 2, on_cpu=False) for numel in _NUMELS]
    start = time.perf_counter()
    plan = make_plan(
        specs, ranks, Options().bucket_bytes(ranks, sum(s.numel * s.itemsize for s in specs))
    )
    plan.parts(0)
    seconds = time.perf_counter() - start
    owned = [sum(map(part_numel, plan.parts(rank).values())) for rank in range(ranks)]
    spread = 100 * (max(owned) - min(owned)) * ranks / sum(owned)
    rounds = math.ceil(math.log2(ranks))
    return {
        "plan s": seconds,
        "spread of shards, %": spread,
        "bucket MiB": Options().bucket_bytes(ranks) >> 20,
        "connections": rounds,
        "host messages": _HANDSHAKES * rounds,
        "collectives": 2 * len(plan.buckets) + 1,  # and one for the norms
    }


def _connect() -> Figures:
    """On the simulated device, whose own collectives connect every rank to every other."""
    seconds, build, sends, post = [], Link.__init__, [], Link.post

    def timed(link: Link, *args: Any) -> None:
        dist.barrier()
        start = time.perf_counter()
        build(link, *args)
        seconds.append(time.perf_counter() - start)

    def counted(link: Link, tag: int, messages: Any = (), receives: Any = ()) -> Any:
        sends.extend(messages if tag != NOTICE_TAG else ())  # a slow machine makes ranks ping
        return post(link, tag, messages, receives)

    model = torch.nn.Linear(64, 64, device=simdevice.DEVICE)
    before, Link.__init__ = len(list(tcp_sockets())), timed
    optimizer = ShardedAdamW(model.parameters())
    connections = len(list(tcp_sockets())) - before - (dist.get_world_size() - 1)
    for step in range(3):
        Link.post = counted if step == 2 else post
        simdevice.load().reset()
        model(model.weight.detach()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    Link.post = post
    return {
        "connections": connections,
        "set-up s": seconds[0],
        "host messages": len(sends),
        "collectives": simdevice.counts()["collectives"],
    }


def main() -> None:
    sizes = (4,) if wants_tiny(__doc__) else (4, 16, 32)
    simdevice.build()
    rows = {size: run_job(size, _connect, simulated=True) for size in sizes}
    print_table("Real processes on the simulated device, one bucket", "ranks", rows)
    print_table(
        "By calculation, 6.7B parameters in bf16", "ranks", {n: _plan(n) for n in (8, 1024)}
    )


if __name__ == "__main__":
    main()
