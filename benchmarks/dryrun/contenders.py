"""Each way to train the model, and the step that they share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from benchmarks.dryrun.cells import DTYPES, Case, Contender
from benchmarks.dryrun.model import Model, build_model
from benchmarks.dryrun.muon import MuonWithAdamW
from tests import simdevice
from zero1_optim import ShardedOptimizer, WeightAverage

# What only one contender needs, and is slow to import.
IMPORTS = {"fsdp2": "torch.distributed.fsdp", "zero": "torch.distributed.optim"}


class Trainer:
    def __init__(self, case: Case, contender: Contender, device: str = simdevice.DEVICE) -> None:
        model = build_model(case.shape, getattr(torch, case.dtype), device)
        self.parameters = sum(param.numel() for param in model.parameters())
        self._net, no_sync = (_fully_shard if contender.kind == "fsdp2" else _wrap)(model)
        self._accumulating = nullcontext if contender.always_sync else no_sync
        self._optimizers: list[Any] = [
            _optimizer(contender, *part) for part in recipe(model, case.muon) if part[1]
        ]
        for optimizer in self._optimizers if contender.overlap else ():
            optimizer.overlap_gather(self._net)
        for optimizer in self._optimizers if contender.average else ():
            WeightAverage(optimizer, 0.999)
        self._ids = torch.zeros(case.tokens, dtype=torch.long, device=device)
        self._micro_batches = case.micro_batches

    @torch.no_grad()
    def fill(self, vocabulary: int) -> None:
        """Gives the weights and the tokens values, alike on all ranks, for a real device."""
        torch.manual_seed(0)
        for param in self._net.parameters():
            param.normal_(0, 0.02)
        self._ids.random_(vocabulary)

    def step(self, mark: Callable[[str], None]) -> None:
        for left in reversed(range(self._micro_batches)):
            with self._accumulating() if left else nullcontext():
                mark("forward")
                loss = self._net(self._ids)
                mark("backward")
                loss.backward()
        mark("clipping")
        nn.utils.clip_grad_norm_(self._net.parameters(), 1.0)
        mark("update")
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()


def _wrap(model: Model) -> tuple[nn.Module, Any]:
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return ddp, ddp.no_sync


def _fully_shard(model: Model) -> tuple[nn.Module, Any]:
    """As ZeRO-2, which is its fastest setting without mixed precision."""
    from torch.distributed.fsdp import fully_shard

    mesh = dist.DeviceMesh.from_group(dist.group.WORLD, simdevice.DEVICE)
    for module in (*model.blocks, model):
        root = fully_shard(module, mesh=mesh, reshard_after_forward=False)

    @contextmanager
    def no_sync() -> Iterator[None]:
        root.set_requires_gradient_sync(False)
        root.set_reshard_after_backward(False)
        yield
        root.set_requires_gradient_sync(True)
        root.set_reshard_after_backward(True)

    return model, no_sync


def recipe(model: Model, muon: str | None) -> Iterator[tuple[Any, list[Any], dict[str, Any]]]:
    """The optimizer classes, each with its parameters and keywords."""
    matrices = {p for p in model.blocks.parameters() if muon and p.ndim == 2}
    inside = [p for p in model.parameters() if p in matrices]
    rest = [p for p in model.parameters() if p not in matrices]
    if muon == "muonadam":
        yield MuonWithAdamW, [{"params": inside}, {"params": rest, "use_muon": False}], {}
        return
    yield torch.optim.AdamW, rest, {"fused": True}
    if muon:
        yield torch.optim.Muon, inside, {}


def _optimizer(
    contender: Contender, cls: Any, params: list[nn.Parameter], keywords: dict[str, Any]
) -> Optimizer:
    if contender.kind == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(params, cls, parameters_as_bucket_view=True, **keywords)
    if contender.kind == "ours":
        options = {name: _option(name, value) for name, value in contender.options.items()}
        return ShardedOptimizer(cls, params, **keywords | options)
    return cls(params, **keywords)


def _option(name: str, value: Any) -> Any:
    if name.endswith("_dtype") and isinstance(value, str):
        return getattr(torch, DTYPES.get(value, value.removeprefix("torch.")), value)
    return value
