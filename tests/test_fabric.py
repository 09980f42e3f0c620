"""Fabric(strategy="zero1") must end where strategy="ddp" does, with the same loop."""

import os
import warnings

import pytest
import torch
from lightning.fabric import Fabric
from torch import nn

from tests.accumulation import LocalPass
from tests.harness import cpu_only, ranks
from tests.reference import assert_same, batch, mlp, rank
from zero1_optim import ShardedOptimizer
from zero1_optim.lightning import Zero1FabricStrategy


def together(fabric, model, optimizer):
    return fabric.setup(model, optimizer)


def optimizer_first(fabric, model, optimizer):
    optimizer = fabric.setup_optimizers(optimizer)
    return fabric.setup_module(model), optimizer


def two_models(fabric, model, optimizer):
    head, optimizer = fabric.setup(model[:2], optimizer)
    return nn.Sequential(head, fabric.setup(model[2:])), optimizer


def half_set_up(fabric, model, optimizer):
    head, optimizer = fabric.setup(model[:2], optimizer)
    return nn.Sequential(head, model[2:]), optimizer


def train(strategy, set_up=together, save=None, resume=None):
    os.environ["LOCAL_RANK"] = str(rank())  # Fabric then starts no processes of its own
    fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()
    torch.manual_seed(1 if resume else 0)
    module = mlp()
    plain = torch.optim.AdamW(module.parameters(), lr=0.05, eps=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(plain, 0.8)
    model, optimizer = set_up(fabric, module, plain)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if resume:
        fabric.load(resume, state)
    for step in range(2 if resume else 0, 4):
        if set_up is together:
            watch = LocalPass(module)
            with fabric.no_backward_sync(model):
                fabric.backward(model(batch(step + 9)).square().mean())
            watch.gradients()
        model(batch(step)).square().mean().backward()
        norm = fabric.clip_gradients(model, optimizer, max_norm=0.05)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if save and step == 1:
            fabric.save(save, state)
    result = module.state_dict(), plain.state_dict(), norm
    summary = plain.summary() if isinstance(plain, ShardedOptimizer) else None
    fabric.barrier()
    return result, summary


@cpu_only
@ranks(2, timeout=120)
def test_fabric(tmp_path):
    warnings.filterwarnings("error", ".*(lr_scheduler.step|optimizer.step|keeps averaging)")
    expected, _ = train("ddp", save=tmp_path / "ddp")
    actual, summary = train("zero1", save=tmp_path / "zero1")
    assert_same(actual, expected)
    assert "reduce_scatter, in place of DistributedDataParallel" in summary
    assert_same(train("zero1", resume=tmp_path / "ddp")[0], expected)
    assert_same(train("ddp", resume=tmp_path / "zero1")[0], expected)

    for set_up in (optimizer_first, two_models):
        actual, summary = train(Zero1FabricStrategy(partition="tensors"), set_up)
        assert_same(actual, train("ddp", set_up)[0])
        assert "partition: tensors" in summary

    with pytest.warns(UserWarning, match="AdamW leaves .* of its tensors to each rank") as caught:
        actual, _ = train("zero1", half_set_up)
    assert sum("leaves" in str(warning.message) for warning in caught) == 1
    assert_same(actual, train("ddp", half_set_up)[0])
