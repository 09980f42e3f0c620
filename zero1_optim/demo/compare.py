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
# Where the sharded run rounds to 16 bits, and the plain one does not.
_ROUGH_STEPS, _ROUGH_TOLERANCE = 5, 0.1
_ADAMW: dict[str, Any] = {"lr": 2e-3, "eps": 1e-6}


@dataclass(frozen=True)
class Setup:
    """How the sharded run is built. The plain one is always the same."""

    options: dict[str, Any] = field(default_factory=dict)
    ddp: bool = False
    overlap_gather: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if "master_dtype" in self.options else torch.float32

    @property
    def rough(self) -> bool:
        return min(self.dtype.itemsize, self.options.get("reduce_dtype", self.dtype).itemsize) < 4

    def __str__(self) -> str:
        words = [f"{name}={value}" for name, value in self.options.items()]
        return ", ".join(words + ["DDP"] * self.ddp + ["overlap_gather"] * self.overlap_gather)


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
        return torch.cat([p.flatten().float() for p in self.model.state_dict().values()])

    def momentum(self) -> Tensor:
        state = self.optimizer.state_dict()["state"]
        return torch.cat([state[index]["exp_avg"].flatten().cpu() for index in sorted(state)])

    def state_bytes(self) -> int:
        """What this rank holds of the optimizer's state."""
        held = getattr(self.optimizer, "local_state", lambda: self.optimizer.state)()
        values = (value for state in held.values() for value in state.values())
        return sum(value.nbytes for value in values if isinstance(value, Tensor))


def compare(world: World, text: bytes, steps: int, setup: Setup) -> bool:
    """Trains for ``steps`` steps, prints a report on rank 0, and says whether the runs agree."""
    torch.manual_seed(0)
    model = Transformer().to(world.device, setup.dtype)
    twin = copy.deepcopy(model).float()
    sharded = _sharded_run(model, setup)
    plain = _Run(DistributedDataParallel(twin), torch.optim.AdamW(twin.parameters(), **_ADAMW))
    _say(
        world,
        f"Training {len(plain.weights()):,} parameters on {len(text):,} bytes of text, "
        f"on {world.size} {world.device.type} rank{'s' * (world.size > 1)}.",
    )

    if str(setup):
        _say(world, f"The sharded run has {setup}.")

    data, first_weights = batches(text, world.rank), plain.weights() if setup.rough else None
    checked_step = min(steps, _ROUGH_STEPS if setup.rough else CHECKED_STEPS)
    tolerance = _ROUGH_TOLERANCE if setup.rough else _TOLERANCE
    with trange(1, steps + 1, unit="step", disable=not world.is_master) as progress:
        for step in progress:
            tokens = next(data).to(world.device)
            sharded.step(tokens)
            plain.step(tokens)
            progress.set_postfix(loss=f"{sharded.losses[-1]:.3f}", refresh=False)
            if step == checked_step:
                differences = _differences(world, sharded, plain, first_weights)

    _say(world, _table(world, {"ShardedAdamW": sharded, "DDP + AdamW": plain}))
    _say(world, f"\nAfter step {checked_step}, on the worst rank (limit {tolerance:.0e}):")
    agree = True
    for name, difference in differences.items():
        close = difference <= tolerance  # False for NaN
        agree &= close
        _say(world, f"  {name:<36}{difference:9.1e}{'' if close else '  too large'}")
    _say(world, "\nThe two runs agree." if agree else "\nThe two runs DISAGREE.")
    world.barrier()  # launchers end every rank once one has failed: let rank 0 finish its report
    return agree


def _sharded_run(model: nn.Module, setup: Setup) -> _Run:
    wrapped = DistributedDataParallel(model) if setup.ddp else model
    options = {"grad_sync": "reduce_scatter", **setup.options, **_ADAMW}
    optimizer = ShardedAdamW(model.parameters(), **options)
    if setup.overlap_gather:
        optimizer.overlap_gather(model)
    return _Run(wrapped, optimizer)


def _differences(
    world: World, sharded: _Run, plain: _Run, first_weights: Tensor | None
) -> dict[str, float]:
    """Adam's update hides a wrongly scaled gradient, so the weights alone prove too little.

    The norm shows the gradient's scale before clipping, and the momentum as the update saw it.
    With ``first_weights`` the weights are compared as a whole, as rounding can turn any one of
    Adam's updates round.
    """
    norm_ratios = torch.tensor(sharded.grad_norms) / torch.tensor(plain.grad_norms)
    momentum = plain.momentum()
    apart = sharded.weights() - plain.weights()
    if first_weights is None:
        mine = {"largest weight difference": apart.abs().max()}
    else:
        moved = plain.weights() - first_weights
        mine = {"relative update difference": apart.norm() / moved.norm()}
    mine |= {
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
