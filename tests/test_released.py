"""What the releases wrote still opens, and trains on: v1 is of aa8dcd4, and v2 of 6ce8d78."""

from pathlib import Path

import pytest
import torch

from tests.fixtures import make_checkpoint_v2, make_pickles, make_pickles_v2
from tests.fixtures.make_checkpoint_v2 import WEIGHT
from tests.fixtures.make_pickles_v2 import Normalized, build, step
from tests.harness import cpu_only, ranks
from tests.reference import assert_same, rank, size
from zero1_optim import ShardedAdamW, World, load_checkpoint

FIXTURES = Path(__file__).parent / "fixtures"
OPTIMIZERS = {"v1": make_pickles.OPTIMIZERS, "v2": make_pickles_v2.OPTIMIZERS}


def load(name, release="v1"):
    return torch.load(FIXTURES / f"pickles_{release}/{name}.pt", weights_only=False)


def after_two_steps(name, make):
    optimizer = make((model := build(name)).parameters())
    for _ in range(2):
        step(model, optimizer)
    return model, optimizer


def assert_trains_on(resumed, expected):
    step(*resumed)
    for actual, wanted in zip(resumed, expected):
        assert_same(actual.state_dict(), wanted.state_dict())


def test_a_world_and_an_estimate():
    assert load("world") == World(0, 0, 2, torch.device("cpu"))
    estimate = load("estimate")
    assert (estimate.state_bytes, estimate.unsharded.total_bytes) == (250_000_004, 2_000_000_004)
    assert "optimizer state" in str(estimate)


@cpu_only
@ranks(1, 3)
def test_optimizers():
    for name, make in OPTIMIZERS["v2"].items():
        expected = after_two_steps(name, make)
        for release in (release for release, known in OPTIMIZERS.items() if name in known):
            resumed = load(name, release)
            assert type(resumed[1]) is type(expected[1])
            assert_trains_on(resumed, expected)


@cpu_only
@ranks(2)
def test_state_dicts():
    saved = torch.load(FIXTURES / "pickles_v2/state_dicts.pt", weights_only=True)
    for name, make in OPTIMIZERS["v2"].items():
        resumed = (model := build(name)), make(model.parameters())
        for owner, state_dict in zip(resumed, saved[name]):
            owner.load_state_dict(state_dict)
        assert_trains_on(resumed, after_two_steps(name, Normalized if "foreign" in name else make))


@cpu_only
@pytest.mark.parametrize("name", ["ddp", "overlap"])
@ranks(2)
def test_models_that_carry_our_hooks(name):
    for release in OPTIMIZERS:
        model, fresh = load(name, release), build(name)
        assert model._forward_pre_hooks
        step(fresh, torch.optim.AdamW(fresh.parameters()))
        step(fresh, torch.optim.AdamW(fresh.parameters()))
        step(model, ShardedAdamW(model.parameters(), grad_sync="reduce_scatter"))
        assert_same(list(model.parameters()), list(fresh.parameters()))


@cpu_only
@ranks(2, slow=[4])
def test_checkpoints_of_format_version_2():
    for kind, writers in [("owners", 4), ("slices", 2)]:
        sliced = kind == "slices"
        model, optimizer = make_checkpoint_v2.build(sliced, lr=1.0)
        extra = load_checkpoint(FIXTURES / "checkpoint_v2" / kind, model, optimizer)
        home = rank() if size() == writers else rank() % 2 * sliced
        assert extra == {"step": 1, "rank": home}
        assert optimizer.param_groups[0]["lr"] == 0.125
        found = [model[0].detach(), optimizer.state_dict()["state"][0]["momentum_buffer"]]
        assert_same([t.full_tensor() if sliced else t for t in found], [-WEIGHT / 8, WEIGHT], 0)
