"""The demo model's loss in fp32, and in bf16 with and without master weights.

python -m benchmarks.accuracy.precision
"""

import statistics
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.common.local import Figures, print_table, run_job, wants_tiny
from zero1_optim import ShardedAdamW
from zero1_optim.demo.model import Transformer
from zero1_optim.demo.text import batches, read_text

_RATE = 1e-4  # at which many updates are too small for bf16
_WINDOWS = 4


def loss_curve(dtype: torch.dtype, master_dtype: torch.dtype | None, steps: int) -> list[float]:
    """The loss at each step, averaged over the ranks."""
    torch.manual_seed(0)
    model = Transformer().to(dtype)
    optimizer = ShardedAdamW(model.parameters(), lr=_RATE, master_dtype=master_dtype)
    losses = torch.zeros(steps)
    for step, batch in zip(range(steps), batches(read_text(), dist.get_rank())):
        loss = model(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.detach() / dist.get_world_size()
    dist.all_reduce(losses)
    return losses.tolist()


def _windows(window: int, dtype: torch.dtype, master_dtype: torch.dtype | None) -> Figures:
    losses = loss_curve(dtype, master_dtype, _WINDOWS * window)
    starts = range(0, len(losses), window)
    return {f"{i + 1}-{i + window}": statistics.mean(losses[i : i + window]) for i in starts}


def main() -> None:
    window = 1 if wants_tiny(__doc__) else 75
    runs = {
        "fp32": (torch.float32, None),
        "bf16, fp32 masters": (torch.bfloat16, torch.float32),
        "bf16": (torch.bfloat16, None),
    }
    rows = {name: run_job(2, partial(_windows, window, *dtypes)) for name, dtypes in runs.items()}
    print_table(f"Mean loss over ranges of steps, on 2 ranks at a rate of {_RATE}", "weights", rows)


if __name__ == "__main__":
    main()
