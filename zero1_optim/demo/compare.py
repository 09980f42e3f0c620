"""Trains the model both ways, side by side, and reports whether the results agree."""

import copy
import statistics
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import trange

from ..optimizer import ShardedAdamW
from ..world import World
from .model import Transformer
from .text import batches

# Training magnifies rounding, so two correct runs drift apart in the end. Compare before that.
CHECKED_STEPS = 40
_TOLERANCE = 1e-3
_ADAMW: dict[str, Any] = {"lr": 2e-3, "eps": 1e-6}


@dataclass
class _Run:
    """A model, its optimizer, and what each step measured."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    def step(self, tokens: Tensor) -> None:
        start = time.perf_counter()
        loss = self.model(tokens)
        loss.backward()
        grad_norm = nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())  # on a GPU this also waits for the step to finish
        self.seconds.append(time.perf_counter() - start)
        self.grad_norms.append(grad_norm.item())

    def weights(self) -> Tensor:
        return torch.cat([p.detach().flatten() for p in self.model.parameters()])

    def momentum(self) -> Tensor:
        state = self.optimizer.state_dict()["state"]
        return torch.cat([state[index]["exp_avg"].flatten().cpu() for index in sorted(state)])

    def state_bytes(self) -> int:
        """What this rank holds of the optimizer's state."""
        values = (value for state in self.optimizer.state.values() for value in state.values())
        return sum(value.nbytes for value in values if isinstance(value, Tensor))


def compare(world: World, text: bytes, steps: int) -> bool:
    """Trains for ``steps`` steps, prints a report on rank 0, and says whether the runs agree."""
    torch.manual_seed(0)
    model = Transformer().to(world.device)
    twin = copy.deepcopy(model)
    sharded = _Run(model, ShardedAdamW(model.parameters(), **_ADAMW))
    plain = _Run(DistributedDataParallel(twin), torch.optim.AdamW(twin.parameters(), **_ADAMW))
    _say(
        world,
        f"Training {len(plain.weights()):,} parameters on {len(text):,} bytes of text, "
        f"on {world.size} {world.device.type} rank{'s' * (world.size > 1)}.",
    )

    data, checked_step = batches(text, world.rank), min(steps, CHECKED_STEPS)
    with trange(1, steps + 1, unit="step", disable=not world.is_master) as progress:
        for step in progress:
            tokens = next(data).to(world.device)
            sharded.step(tokens)
            plain.step(tokens)
            progress.set_postfix(loss=f"{sharded.losses[-1]:.3f}", refresh=False)
            if step == checked_step:
                differences = _differences(world, sharded, plain)

    _say(world, _table(world, {"ShardedAdamW": sharded, "DDP + AdamW": plain}))
    _say(world, f"\nAfter step {checked_step}, on the worst rank (limit {_TOLERANCE:.0e}):")
    agree = True
    for name, difference in differences.items():
        close = difference <= _TOLERANCE  # False for NaN
        agree &= close
        _say(world, f"  {name:<36}{difference:9.1e}{'' if close else '  too large'}")
    _say(world, "\nThe two runs agree." if agree else "\nThe two runs DISAGREE.")
    world.barrier()  # launchers end every rank once one has failed: let rank 0 finish its report
    return agree


def _differences(world: World, sharded: _Run, plain: _Run) -> dict[str, float]:
    """Adam's update hides a wrongly scaled gradient, so the weights alone prove too little.

    The norm shows the gradient's scale before clipping, and the momentum as the update saw it.
    """
    norm_ratios = torch.tensor(sharded.grad_norms) / torch.tensor(plain.grad_norms)
    momentum = plain.momentum()
    mine = {
        "largest weight difference": (sharded.weights() - plain.weights()).abs().max(),
        "relative gradient norm difference": (norm_ratios - 1).abs().max(),
        "relative momentum difference": (sharded.momentum() - momentum).norm() / momentum.norm(),
    }
    return {name: world.all_gather(value).max().item() for name, value in mine.items()}


def _table(world: World, runs: dict[str, _Run]) -> str:
    labels = ("", "first loss", "last loss", "optimizer state per rank", "median step time")
    columns = [(name, *_figures(world, run)) for name, run in runs.items()]
    return "".join(
        f"\n{label:<26}" + "".join(f"{cell:>15}" for cell in cells)
        for label, *cells in zip(labels, *columns)
    )


def _figures(world: World, run: _Run) -> list[str]:
    first, last = world.all_reduce(torch.tensor([run.losses[0], run.losses[-1]]), "mean").tolist()
    state_bytes = max(world.all_gather_object(run.state_bytes()))
    return [
        f"{first:.5f}",
        f"{last:.5f}",
        f"{state_bytes / 1e6:.2f} MB",
        f"{statistics.median(run.seconds) * 1e3:.1f} ms",
    ]


def _say(world: World, text: str) -> None:
    if world.is_master:
        print(text, flush=True)
