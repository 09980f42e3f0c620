"""What a checkpoint brings back, with the same set-up and with another."""

import copy
import functools
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.fixtures import make_checkpoint
from tests.harness import ON_GPU, cpu_only, ranks, run
from tests.reference import ADAMW, SGD, TINY_BUCKETS, assert_same, batch, mlp, rank, size
from zero1_optim import ShardedOptimizer, load_checkpoint, save_checkpoint


def build(seed, make_model=mlp, optimizer=ADAMW, params=nn.Module.parameters, **options):
    torch.manual_seed(seed)
    model = make_model()
    options = {"bucket_cap_mb": TINY_BUCKETS} | optimizer() | options
    return model, ShardedOptimizer(options.pop("cls"), params(model), **options)


def train(model, optimizer, steps, scheduler=None, of_rank=None):
    for step in steps:
        optimizer.zero_grad()
        inputs = batch(step, of_rank=of_rank).to(next(model.parameters()).dtype)
        model(inputs).square().mean().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def snapshot(model, optimizer):
    saved = optimizer.state_dict()
    state = {key: value for key, value in saved["state"].items() if value}
    return copy.deepcopy([dict(model.state_dict()), state, saved["param_groups"]])


def assert_identical(actual, expected):
    assert_same(actual, expected, tol=0)


def bf16_mlp():
    return mlp().bfloat16()


def normed():
    return nn.Sequential(nn.Linear(7, 9), nn.BatchNorm1d(9), nn.Linear(9, 3))


SETUPS = {
    "adamw": {},
    "sgd": {"optimizer": SGD, "grad_sync": "all_reduce"},
    "whole tensors": {"optimizer": functools.partial(dict, cls=torch.optim.Adafactor, lr=0.05)},
    "masters": {"make_model": bf16_mlp, "master_dtype": torch.float32},
    "fp32 scalars beside bf16": {"make_model": bf16_mlp, "cls": torch.optim.NAdam},
    "buffers of each rank's own": {"make_model": normed},
}


@ranks(1, 3)
def test_a_resumed_run_is_bit_identical(tmp_path):
    for name, setup in SETUPS.items():
        model, optimizer = build(0, **setup)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
        train(model, optimizer, range(3), scheduler)
        save_checkpoint(tmp_path / name, model, optimizer, {"scheduler": scheduler.state_dict()})
        train(model, optimizer, range(3, 6), scheduler)
        expected = snapshot(model, optimizer)

        model, optimizer = build(1, **setup)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)
        scheduler.load_state_dict(load_checkpoint(tmp_path / name, model, optimizer)["scheduler"])
        train(model, optimizer, range(3, 6), scheduler)
        assert_identical(snapshot(model, optimizer), expected)


@pytest.mark.parametrize("setup", ["adamw", "masters"])
def test_resumes_at_any_world_size_bucket_size_and_partition(tmp_path, setup):
    def leg(step, **options):
        model, optimizer = build(step, **SETUPS[setup], **options)
        if step:
            assert load_checkpoint(tmp_path, model, optimizer) == step
        found = snapshot(model, optimizer)
        train(model, optimizer, [step], of_rank=0)
        save_checkpoint(tmp_path, model, optimizer, step + 1)
        return found, snapshot(model, optimizer)

    def unbroken():
        model, optimizer = build(0, **SETUPS[setup])
        train(model, optimizer, range(5))
        return dict(model.state_dict())

    legs = [
        run(3, lambda: leg(0)),
        run(2, lambda: leg(1, bucket_cap_mb=0.0005)),
        run(2, lambda: leg(2, partition="tensors")),
        run(1, lambda: leg(3)) if ON_GPU else [leg(3)],
        run(4, lambda: leg(4, bucket_cap_mb=1)),
    ]
    for before, after in zip(legs, legs[1:]):
        for found, _ in after:
            assert_identical(found, before[0][1])
    weights, state, _ = legs[-1][0][1]
    assert_same(weights, run(1, unbroken)[0], 2e-6 if setup == "adamw" else 4e-3)
    assert ("master_param" in state[0]) == (setup == "masters")


@ranks(2)
def test_masters_can_be_switched_on_and_off(tmp_path):
    for before, after in [(None, torch.float32), (torch.float32, None)]:
        model, optimizer = build(0, bf16_mlp, master_dtype=before)
        train(model, optimizer, range(2))
        save_checkpoint(tmp_path, model, optimizer)
        weights, state, _ = snapshot(model, optimizer)
        model, optimizer = build(1, bf16_mlp, master_dtype=after)
        load_checkpoint(tmp_path, model, optimizer)
        found = snapshot(model, optimizer)
        assert_identical(found[0], weights)
        assert_identical(found[1][0]["exp_avg"], state[0]["exp_avg"].to(after or torch.bfloat16))
        train(model, optimizer, [2])
        assert ("master_param" in optimizer.state_dict()["state"][0]) == bool(after)


@ranks(2)
def test_another_dtype_is_cast(tmp_path):
    model, optimizer = build(0)
    train(model, optimizer, range(2))
    save_checkpoint(tmp_path, model, optimizer)
    weights, state, _ = snapshot(model, optimizer)
    model, optimizer = build(1, bf16_mlp, grad_sync="all_reduce")
    load_checkpoint(tmp_path, model, optimizer)
    found = snapshot(model, optimizer)
    assert_identical(found[0], {name: value.bfloat16() for name, value in weights.items()})
    assert_identical(found[1][0]["exp_avg"], state[0]["exp_avg"].bfloat16())


@ranks(2)
def test_wrappers_leave_no_trace_in_the_names(tmp_path):
    def named_like_a_wrapper():
        return nn.ModuleDict({"module": mlp()})

    def wrap(model):
        model["module"][2] = torch.compile(model["module"][2], backend="eager")
        return torch.compile(DistributedDataParallel(model), backend="eager")

    for wrappers in [(wrap, lambda model: model), (lambda model: model, wrap)]:
        model, optimizer = build(0, named_like_a_wrapper)
        names = list(model.state_dict())
        train(model["module"], optimizer, range(2))
        expected = snapshot(model, optimizer)
        save_checkpoint(tmp_path, wrappers[0](model), optimizer)
        assert list(json.loads((tmp_path / "manifest.json").read_text())["weights"]) == names
        model, optimizer = build(1, named_like_a_wrapper)
        load_checkpoint(tmp_path, wrappers[1](model), optimizer)
        assert_identical(list(model.parameters()), list(expected[0].values()))
        assert_identical(snapshot(model, optimizer)[1:], expected[1:])


@ranks(2, simulated=True)
def test_resumes_under_ddp_and_with_an_overlapped_gather(tmp_path):
    for ddp in (True, False):
        results = []
        for seed in (0, 1):
            model, optimizer = build(seed, optimizer=SGD)
            if ddp:
                model = DistributedDataParallel(model)
            else:
                optimizer.overlap_gather(model)
            train(model, optimizer, range(2))
            (load_checkpoint if seed else save_checkpoint)(tmp_path, model, optimizer)
            train(model, optimizer, range(2, 4))
            results.append(snapshot(model, optimizer))
        assert_identical(*results)


@ranks(2)
def test_state_follows_its_parameter_into_another_order(tmp_path):
    def twins():
        return nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7))

    model, optimizer = build(0, twins, params=nn.Module.named_parameters)
    train(model, optimizer, range(2))
    save_checkpoint(tmp_path, model, optimizer)
    expected = snapshot(model, optimizer)[1]
    model, optimizer = build(1, twins, params=lambda m: list(m.named_parameters())[::-1])
    load_checkpoint(tmp_path, model, optimizer)
    assert_identical(snapshot(model, optimizer)[1], {3 - n: s for n, s in expected.items()})
    assert optimizer.param_groups[0]["param_names"][0] == "1.bias"


class Odd(nn.Module):
    """Has one of everything that is not a plain trained matrix."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last)
        self.scalar = nn.Parameter(torch.randn(()))
        self.empty = nn.Parameter(torch.randn(0, 3))
        self.complex = nn.Parameter(torch.randn(40, dtype=torch.complex64))
        self.frozen = nn.Parameter(torch.randn(50), requires_grad=False)
        self.register_buffer("mask", torch.randn(6, 4).t() > 0)
        self.register_buffer("sparse", torch.randn(3, 3).to_sparse())
        self.outside = [nn.Parameter(torch.randn(33))]
        self.history = torch.zeros(0)

    def everything(self):
        return [*self.parameters(), *self.outside]

    def forward(self, inputs):
        self.history = torch.cat([self.history, inputs[0]])
        return inputs * sum(p.abs().sum() for p in self.everything())

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state


@cpu_only
@ranks(1, 2)
def test_unusual_tensors_and_parameters_outside_the_model(tmp_path):
    model, optimizer = build(0, Odd, params=Odd.everything)
    train(model, optimizer, range(2))
    save_checkpoint(tmp_path, model, optimizer)
    other, its_optimizer = build(1, Odd, params=Odd.everything)
    load_checkpoint(tmp_path, other, its_optimizer)
    assert_identical(other.outside, model.outside)
    assert_identical(snapshot(other, its_optimizer), snapshot(model, optimizer))
    assert other.conv.weight.stride() == model.conv.weight.stride()


@ranks(2)
def test_a_checkpoint_from_before_the_first_step_clears_the_state(tmp_path):
    model, optimizer = build(0)
    expected = snapshot(model, optimizer)
    save_checkpoint(tmp_path, model, optimizer)
    train(model, optimizer, range(2))
    assert load_checkpoint(tmp_path, model, optimizer) is None
    assert_identical(snapshot(model, optimizer), expected)


def test_what_differs_between_ranks_returns_to_its_rank_or_comes_from_the_first(tmp_path):
    def save():
        model, optimizer = build(0, normed, params=lambda model: model[:2].parameters())
        model[1].running_mean.fill_(10 + rank())
        model[2].bias.data.fill_(10 + rank())
        save_checkpoint(tmp_path, model, optimizer, 10 + rank())
        return load()

    def load():
        model, optimizer = build(1, normed, params=lambda model: model[:2].parameters())
        extra = load_checkpoint(tmp_path, model, optimizer)
        return {extra, model[1].running_mean[0].item(), model[2].bias[0].item()}

    assert run(2, save) == [{10}, {11}]
    assert run(3, load) == [{10}] * 3


@ranks(3)
def test_each_rank_writes_its_share_and_the_model_is_written_once(tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(7, 256), *(nn.Linear(256, 256) for _ in range(8)))
        model[7].weight = model[8].weight = model[6].weight
        model.register_buffer("table", torch.ones(3, 256, 256)[0])
        return model

    model, optimizer = build(0, tied, bucket_cap_mb=1)
    train(model, optimizer, [0])
    save_checkpoint(tmp_path, model, optimizer)

    def written(pattern):
        return sum(file.stat().st_size for file in tmp_path.glob(f"data-*/{pattern}/*"))

    trained = sum(param.nbytes for param in model.parameters())
    assert written("weights-*") == pytest.approx(trained + model.table.nbytes, rel=0.05)
    assert written(f"weights-{rank()}") < written("weights-*") / 2
    assert written(f"rank-{rank()}") == pytest.approx(2 * trained / size(), rel=0.1)
    other, its_optimizer = build(1, tied)
    load_checkpoint(tmp_path, other, its_optimizer)
    assert_identical(snapshot(other, its_optimizer), snapshot(model, optimizer))


@ranks(3)
def test_a_subgroup_saves_and_loads_without_the_other_ranks(tmp_path):
    group = dist.new_group([1, 2])
    if rank():
        model, optimizer = build(0, process_group=group)
        train(model, optimizer, range(2))
        save_checkpoint(tmp_path, model, optimizer, rank())
        other, its_optimizer = build(1, process_group=group)
        assert load_checkpoint(tmp_path, other, its_optimizer) == rank()
        assert_identical(snapshot(other, its_optimizer), snapshot(model, optimizer))
    dist.barrier()


@ranks(1, 3)
def test_still_reads_format_version_1():
    model, optimizer = make_checkpoint.build(lr=1.0)
    extra = load_checkpoint(Path(__file__).parents[1] / "fixtures/checkpoint_v1", model, optimizer)
    assert extra == {"step": 7, "rank": 0}
    assert optimizer.param_groups[0]["lr"] == 0.125
    weights, state, _ = snapshot(model, optimizer)
    assert_identical((weights, state), make_checkpoint.contents())
