"""What it costs a loop to read whole gradients, beside DDP: 24 linear layers on 2 CPU ranks.

python -m benchmarks.speed.habits
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.common.local import wants_tiny
from benchmarks.traffic import tcp_bytes_sent
from tests.harness import run
from zero1_optim import ShardedOptimizer

_WIDTH, _ROUNDS, _STEPS = 512, 4, 5

Habit = Callable[[list[Tensor], list[Tensor], int], object]  # parameters, gradients and the step

HABITS: dict[str, Habit] = {
    "clip_grad_norm_": lambda params, grads, step: nn.utils.clip_grad_norm_(params, 1.0),
    "a read once in 50 steps": lambda _, grads, step: step % 50 or [g.abs().max() for g in grads],
    "clip_grad_value_": lambda params, grads, step: nn.utils.clip_grad_value_(params, 1.0),
    "nan_to_num": lambda params, grads, step: [g.nan_to_num_() for g in grads],
    "a test for finite values": lambda params, grads, step: all(g.isfinite().all() for g in grads),
    "a sum of squares": lambda params, grads, step: sum(g.square().sum() for g in grads),
    "a decay by hand": lambda params, grads, step: [
        g.add_(p.detach(), alpha=0.01) for p, g in zip(params, grads)
    ],
}


class _Loop:
    def __init__(self, sharded: bool, habit: Habit, depth: int) -> None:
        torch.manual_seed(0)
        layers = (nn.Linear(_WIDTH, _WIDTH) for _ in range(depth))
        self._model = DistributedDataParallel(nn.Sequential(*layers))
        self._params, self._habit, self._steps = list(self._model.parameters()), habit, 0
        cls = torch.optim.AdamW
        self._optimizer = ShardedOptimizer(cls, self._params) if sharded else cls(self._params)
        self.seconds: list[float] = []
        self.sent = 0

    def train(self, steps: int) -> None:
        dist.barrier()
        self.sent -= tcp_bytes_sent() or 0
        for _ in range(steps):
            start, self._steps = time.perf_counter(), self._steps + 1
            self._model(torch.randn(16, _WIDTH)).square().mean().backward()
            self._habit(self._params, [param.grad for param in self._params], self._steps + 40)
            self._optimizer.step()
            self._optimizer.zero_grad()
            self.seconds.append(time.perf_counter() - start)
        dist.barrier()
        self.sent += tcp_bytes_sent() or 0


def _measure(depth: int) -> list[str]:
    rows = []
    for name, habit in HABITS.items():
        ddp, ours = loops = _Loop(False, habit, depth), _Loop(True, habit, depth)
        for loop in loops:
            loop.train(2)
            loop.seconds, loop.sent = [], 0
        for loop in loops * _ROUNDS:
            loop.train(_STEPS)
        plain, sharded = (1000 * statistics.median(loop.seconds) for loop in loops)
        ratios = f"{sharded / plain:10.2f} {ours.sent / max(ddp.sent, 1):11.2f}"
        rows.append(f"{name:26} {plain:7.0f} {sharded:8.0f} {ratios}")
    return rows


def main() -> None:
    depth = 1 if wants_tiny(__doc__) else 24
    print(f"{'Habit':26} DDP, ms Ours, ms Time ratio Bytes ratio")
    print("\n".join(run(2, partial(_measure, depth), backend="gloo", timeout=600)[0]))


if __name__ == "__main__":
    main()
