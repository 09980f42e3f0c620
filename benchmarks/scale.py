"""How planning, connections, messages, staging memory and threads grow with the ranks.

python -m benchmarks.scale
"""

import math
import os
import time
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.local import Figures, print_table, run_job
from benchmarks.memory import PeakMeter
from benchmarks.model import SHAPES, build_model, make_batch, parameter_bytes
from benchmarks.traffic import tcp_sockets
from tests import simdevice
from zero1_optim import ShardedAdamW
from zero1_optim.comm.link import NOTICE_TAG, Link
from zero1_optim.layout.options import Options
from zero1_optim.layout.plan import Spec, make_plan, part_numel

_MEETINGS = 3  # in a step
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
        "host messages": _MEETINGS * rounds,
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


def _train(name: str) -> Figures:
    model = build_model(SHAPES[name])
    batch = make_batch(SHAPES[name], 16, dist.get_rank())
    dist.barrier()
    threads, start = len(os.listdir("/proc/self/task")), time.perf_counter()
    optimizer = ShardedAdamW(model.parameters(), fused=True)
    seconds = time.perf_counter() - start
    for _ in range(3):  # the last step counts, when the shard and the state exist
        meter = PeakMeter(torch.device("cpu"))
        loss = model(batch)
        activations = meter.take()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return {
        "model MB": parameter_bytes(model) / 1e6,
        "build s": seconds,
        "activations MB": activations / 1e6,
        "peak above rest MB": meter.take() / 1e6,
        "added threads": len(os.listdir("/proc/self/task")) - threads,
    }


def main() -> None:
    simdevice.build()
    rows = {size: run_job(size, _connect, simulated=True) for size in (4, 16, 32)}
    print_table("Real processes on the simulated device, one bucket", "ranks", rows)
    print_table(
        "By calculation, 6.7B parameters in bf16", "ranks", {n: _plan(n) for n in (8, 1024)}
    )
    jobs = [("27m", 2), ("27m", 4), ("273m", 4)]
    rows = {f"{name}, {size}": run_job(size, partial(_train, name)) for name, size in jobs}
    print_table("The worst rank, with fused AdamW", "model, ranks", rows)


if __name__ == "__main__":
    main()
