"""How planning, construction, staging memory and threads grow with the model and the ranks.

python -m benchmarks.scale
"""

import os
import time
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.local import Figures, print_table, run_job
from benchmarks.memory import PeakMeter
from benchmarks.model import SHAPES, build_model, make_batch, parameter_bytes
from zero1_optim import ShardedAdamW
from zero1_optim.layout.options import Options
from zero1_optim.layout.plan import Spec, make_plan, part_numel

# The tensors of a 6.7-billion-parameter decoder with 32 layers of width 4,096.
_LAYER = [4096 * 4096] * 4 + [4096 * 11008] * 3 + [4096] * 2
_NUMELS = [32000 * 4096, *_LAYER * 32, 4096, 32000 * 4096]


def _plan(ranks: int) -> Figures:
    specs = [Spec(numel, 2, on_cpu=False) for numel in _NUMELS]
    start = time.perf_counter()
    plan = make_plan(specs, ranks, "elements", Options().bucket_bytes)
    plan.parts(0)
    seconds = time.perf_counter() - start
    owned = [sum(map(part_numel, plan.parts(rank).values())) for rank in range(ranks)]
    spread = 100 * (max(owned) - min(owned)) * ranks / sum(owned)
    return {"plan s": seconds, "spread of shards, %": spread}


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
    print_table("6.7B parameters in bf16", "ranks", {n: _plan(n) for n in (8, 1024)})
    jobs = [("27m", 2), ("27m", 4), ("273m", 4)]
    rows = {f"{name}, {size}": run_job(size, partial(_train, name)) for name, size in jobs}
    print_table("The worst rank, with fused AdamW", "model, ranks", rows)


if __name__ == "__main__":
    main()
