"""How the peak above the level between steps, and the set-up, grow with the model. On CPU ranks.

python -m benchmarks.memory.staging
"""

import os
import time
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.common.local import Figures, print_table, run_job, wants_tiny
from benchmarks.common.model import SHAPES, build_model, make_batch, parameter_bytes
from benchmarks.memory import PeakMeter
from zero1_optim import ShardedAdamW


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
    jobs = [("tiny", 2)] if wants_tiny(__doc__) else [("27m", 2), ("27m", 4), ("273m", 4)]
    rows = {f"{name}, {size}": run_job(size, partial(_train, name)) for name, size in jobs}
    print_table("The worst rank, with fused AdamW", "model, ranks", rows)


if __name__ == "__main__":
    main()
