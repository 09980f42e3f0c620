"""Master weights, and the dtype in which gradients travel."""

import copy

import pytest
import torch
from torch import nn

from benchmarks.accuracy.precision import loss_curve
from tests.harness import cpu_only, ranks
from tests.reference import (
    ADAMW,
    SGD,
    TINY_BUCKETS,
    Job,
    assert_same,
    clip,
    compare,
    mlp,
    rank,
    train,
    use_native_transport,
)
from zero1_optim import ShardedOptimizer


def half_mlp():
    return mlp().bfloat16()


def start(optimizer=None, **options):
    job = Job(
        True,
        half_mlp,
        False,
        {"bucket_cap_mb": TINY_BUCKETS, "master_dtype": torch.float32, **options},
    )
    job.opt = job.optimizer(job.module.parameters(), **(optimizer or ADAMW()))
    return job


def masters(job):
    return [state["master_param"] for _, state in sorted(job.opt.state_dict()["state"].items())]


@pytest.mark.parametrize("partition", ["elements", "tensors"])
@ranks(1, 3, simulated=True)
def test_masters_follow_the_plain_optimizer_in_float32(partition):
    job = start(partition=partition)
    copies = [p.detach().float() for p in job.module.parameters()]
    plain = torch.optim.AdamW(copies, lr=0.05, eps=0.1)

    def step_the_copies(job, step):
        for master, param in zip(copies, job.module.parameters()):
            master.grad = param.grad.float()
        plain.step()

    train(job, 4, step_the_copies)
    assert_same(masters(job), copies)
    assert_same(
        [p.detach() for p in job.module.parameters()], [m.bfloat16() for m in masters(job)], tol=0
    )


@pytest.mark.parametrize("reduce_dtype", [None, torch.float32], ids=["widened", "wide"])
@ranks(2)
def test_a_scaled_gradient_reaches_the_masters_and_outlives_the_step(reduce_dtype):
    weight = nn.Parameter(torch.zeros(40, dtype=torch.bfloat16))
    options = {"master_dtype": torch.float32, "reduce_dtype": reduce_dtype}
    optimizer = ShardedOptimizer(torch.optim.SGD, [weight], lr=1, **options)
    (weight.sum() * (1 + 2 * rank())).backward()
    weight.grad.mul_(0.25)
    optimizer.step()
    optimizer.step()
    assert weight.eq(-1).all() and weight.grad.eq(0.5).all()


@pytest.mark.parametrize(("master_dtype", "expected"), [(None, 1.0), (torch.float32, 0.98)])
@ranks(1, 2)
def test_small_updates_accumulate_with_masters_only(master_dtype, expected):
    weight = nn.Parameter(torch.ones(40, dtype=torch.bfloat16))
    optimizer = ShardedOptimizer(torch.optim.SGD, [weight], lr=1e-3, master_dtype=master_dtype)
    for _ in range(20):
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()
    assert weight.eq(torch.tensor(expected).bfloat16()).all()


@ranks(1, 2, simulated=True)
def test_weights_written_from_outside_win():
    train(job := start(SGD(weight_decay=0)), 2)
    before = [master.to(torch.get_default_device(), copy=True) for master in masters(job)]
    weight = job.module[2].weight
    clamped = weight.detach().abs() > 0.1
    weight.data.clamp_(-0.1, 0.1)
    swapped, job.module[0].weight.data = job.module[0].weight.data, torch.zeros(37, 7).bfloat16()
    job.module[0].weight.data = swapped  # there and back, as for an evaluation of averaged weights
    job.opt.param_groups[0]["lr"] = 0
    train(job, 1)
    before[2][clamped] = weight.detach()[clamped].float()
    assert clamped.any() and weight.abs().max() <= torch.tensor(0.1).bfloat16()
    assert_same(masters(job), before, tol=0)


@ranks(3)
def test_masters_in_state_dicts():
    train(job := start(), 2)
    weights, saved = copy.deepcopy((job.module.state_dict(), job.opt.state_dict()))
    train(job, 2)

    resumed = start(partition="tensors")
    resumed.module.load_state_dict(weights)
    resumed.opt.load_state_dict(saved)
    assert_same(resumed.opt.state_dict(), saved, tol=0)
    train(resumed, 2)
    assert_same(masters(resumed), masters(job), tol=1e-3)

    plain = Job(False, half_mlp, False, {})
    plain.opt = plain.optimizer(plain.module.parameters(), **ADAMW())
    plain.opt.load_state_dict(copy.deepcopy(saved))
    train(plain, 1)
    without = plain.opt.state_dict()
    for state in without["state"].values():
        assert state.pop("master_param").dtype is torch.bfloat16 and state["step"] == 3
    resumed.opt.load_state_dict(without)
    train(resumed, 1)
    assert all(master.dtype is torch.float32 for master in masters(resumed))


@ranks(2)
def test_half_precision_without_masters_is_the_plain_optimizer():
    compare(make_model=half_mlp, tol=1e-3)
    compare(lambda job: train(job, between=clip), reduce_dtype=torch.bfloat16, tol=1e-3)


@pytest.mark.parametrize("native", [False, True], ids=["pairwise", "native"])
@ranks(4)
def test_sums_neither_overflow_nor_lose_what_a_wide_dtype_keeps(native):
    def step(dtype, slope, **options):
        weight = nn.Parameter(torch.zeros(50, dtype=dtype))
        optimizer = ShardedOptimizer(torch.optim.SGD, [weight], lr=1, **options)
        weight.backward(torch.full_like(weight, slope))
        optimizer.step()
        return -optimizer.state_dict()["state"].get(0, {}).get("master_param", weight.detach())

    if native:
        use_native_transport()
    for grad_sync in ("auto", "all_reduce"):
        assert step(torch.float16, 49152, grad_sync=grad_sync).eq(49152).all()
        assert (
            step(torch.float32, 98304, grad_sync=grad_sync, reduce_dtype=torch.float16)
            .eq(98304)
            .all()
        )
    wide = {"reduce_dtype": torch.float32, "master_dtype": torch.float32}
    assert step(torch.bfloat16, 1024 if rank() else 1, **wide).eq(768.25).all()


@pytest.mark.slow
@cpu_only
@ranks(2)
def test_bfloat16_with_masters_follows_the_float32_loss_curve():
    exact, mastered, rounded = (
        torch.tensor(loss_curve(dtype, master_dtype, steps=20))
        for dtype, master_dtype in [
            (torch.float32, None),
            (torch.bfloat16, torch.float32),
            (torch.bfloat16, None),
        ]
    )
    assert (mastered - exact)[10:].abs().mean() < 0.01 < (rounded - exact)[10:].abs().mean() / 3
