"""What the first release pickled still opens, and trains on."""

from pathlib import Path

import pytest
import torch

from tests.fixtures.make_pickles import OPTIMIZERS, build, step
from tests.harness import cpu_only, ranks
from tests.reference import assert_same
from zero1_optim import ShardedAdamW, World


def load(name):
    path = Path(__file__).parent / f"fixtures/pickles_v1/{name}.pt"
    return torch.load(path, weights_only=False)


def test_a_world_and_an_estimate():
    assert load("world") == World(0, 0, 2, torch.device("cpu"))
    estimate = load("estimate")
    assert (estimate.state_bytes, estimate.unsharded.total_bytes) == (250_000_004, 2_000_000_004)
    assert "optimizer state" in str(estimate)


@cpu_only
@ranks(1, 3)
def test_optimizers():
    for name, make in OPTIMIZERS.items():
        model, optimizer = load(name)
        fresh = build()
        step(fresh, expected := make(fresh.parameters()))
        step(fresh, expected)
        step(model, optimizer)
        assert type(optimizer) is type(expected)
        assert_same(model.state_dict(), fresh.state_dict())
        assert_same(optimizer.state_dict(), expected.state_dict())


@cpu_only
@pytest.mark.parametrize("name", ["ddp", "overlap"])
@ranks(2)
def test_models_that_carry_our_hooks(name):
    model, fresh = load(name), build()
    assert model._forward_pre_hooks
    step(fresh, torch.optim.AdamW(fresh.parameters()))
    step(fresh, torch.optim.AdamW(fresh.parameters()))
    step(model, ShardedAdamW(model.parameters(), grad_sync="reduce_scatter"))
    assert_same(list(model.parameters()), list(fresh.parameters()))
