"""From the recorder to the verdict, on ranks of the harness, which start faster than a command."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests import harness
from tests.reference import batch, mlp
from zero1_optim import ShardedOptimizer
from zero1_optim.compare import gaps, table, verdict
from zero1_optim.compare.recorder import PLAIN, SHARDED, Recorder
from zero1_optim.compare.records import Run, Step
from zero1_optim.run import watcher

slow = pytest.mark.slow


@dataclass
class Loop:
    ranks: int = 2
    backend: str = harness.BACKEND
    dtype: torch.dtype = torch.float32
    scale: float = 1.0  # of a sharded optimizer's gradients, from step 3
    rate: float = 1.0  # likewise, of its rate
    clip: bool = False
    closure: bool = False
    seeded: bool = True

    def train(self):
        torch.manual_seed(0)
        model = DistributedDataParallel(mlp().to(self.dtype))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

        def backward():
            optimizer.zero_grad()
            inputs = batch(step if self.seeded or step < 2 else os.getpid()).to(self.dtype)
            loss = model(inputs).square().mean()
            wrong = step >= 2 and isinstance(optimizer, ShardedOptimizer)
            (loss * (self.scale if wrong else 1)).backward()
            optimizer.param_groups[0]["lr"] = 0.01 * (self.rate if wrong else 1)
            if self.clip:
                nn.utils.clip_grad_norm_(model.parameters(), 1e-3)

        for step in range(7):  # noqa: B007
            optimizer.step(backward if self.closure else backward())

    def run(self, mode, label=""):
        def body():
            watcher.start({}, observer=Recorder(mode, folder, 99, os.getppid(), None))
            self.train()

        with tempfile.TemporaryDirectory() as folder:
            harness.run(self.ranks, body, backend=self.backend)
            steps = list(map(Step.read, Path(folder).glob("*.step")))
        assert len(steps) == 6 * self.ranks
        return Run({(s.rank, s.optimizer, s.number): s for s in steps}, [])


@pytest.mark.parametrize(
    "loop, status, said",
    [
        (Loop(ranks=3, closure=True), 0, "The runs agree"),
        (Loop(scale=1.01, clip=True), 1, "differ from step 3 on"),
        pytest.param(Loop(scale=2), 1, "differ from step 3 on", marks=slow),
        pytest.param(Loop(rate=1.05), 1, "differ from step 3 on", marks=slow),
        pytest.param(Loop(seeded=False), 3, "Two plain runs part at step 3", marks=slow),
        pytest.param(Loop(ranks=3, dtype=torch.bfloat16), 0, "this job amplifies", marks=slow),
        pytest.param(Loop(3, dtype=torch.bfloat16, scale=2), 1, "from step 3 on", marks=slow),
        pytest.param(Loop(backend=harness.SIMULATED, scale=2), 1, "from step 3 on", marks=slow),
    ],
)
def test_rounding_is_told_from_a_real_difference(loop, status, said):
    plain, sharded = loop.run(PLAIN), loop.run(SHARDED)
    found = gaps.measure(plain, sharded)
    judged = verdict.judge(loop, plain, found)
    shown = table.show(table.result(plain, sharded, found, judged))
    assert judged.status == status and said in shown, shown
