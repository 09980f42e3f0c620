"""A DDP wrapper's no_sync() holds at every step, also where the optimizer does the averaging."""

import functools
import warnings

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.accumulation import LocalPass
from tests.gradients.loops import Chain, Loop, Setup, Term
from tests.harness import ranks
from tests.reference import assert_same, clip, compare, rank
from zero1_optim import ShardedOptimizer

STEPS = 3
MODES = pytest.mark.parametrize("grad_sync", ["reduce_scatter", "all_reduce"])


def compare_taken_over(loop, grad_sync):
    job = compare(loop, wrap=True, grad_sync=grad_sync)
    assert f"{grad_sync}, in place of DistributedDataParallel" in job.opt.summary()


def under_no_sync(job, seed):
    with job.model.no_sync():
        job.loss(seed).backward()


def with_the_flag_off(job, seed):
    job.model.require_backward_grad_sync = False
    job.loss(seed).backward()
    assert not job.model.require_backward_grad_sync
    job.model.require_backward_grad_sync = True


def synced(job, seed):
    job.loss(seed).backward()


def accumulate(job, local=under_no_sync, last=synced, count=lambda step: 2, set_to_none=True):
    """Returns the gradients after each of a step's ``count(step)`` local micro-batches."""
    seen = []
    for step in range(STEPS):
        job.opt.zero_grad(set_to_none)
        for micro in range(count(step)):
            watch = LocalPass(job.module)
            local(job, 10 * step + micro)
            seen.append(watch.gradients())
        last(job, 10 * step + 9)
        clip(job)
        job.opt.step()
    return seen


@MODES
@ranks(2, simulated=True)
def test_accumulation(grad_sync):
    for options in ({}, {"local": with_the_flag_off}, {"set_to_none": False}):
        compare_taken_over(functools.partial(accumulate, **options), grad_sync)


@MODES
@ranks(3, simulated=True)
def test_ranks_with_different_numbers_of_micro_batches(grad_sync):
    compare_taken_over(lambda job: accumulate(job, count=lambda s: (s + rank()) % 3), grad_sync)


@MODES
@ranks(2)
def test_the_forward_pass_decides(grad_sync):
    def forward_inside(job, seed):
        with job.model.no_sync():
            loss = job.loss(seed)
        loss.backward()

    def backward_inside(job, seed):
        loss = job.loss(seed)
        with job.model.no_sync():
            loss.backward()

    for options in ({"local": forward_inside}, {"last": backward_inside}):
        compare_taken_over(functools.partial(accumulate, **options), grad_sync)


@MODES
@ranks(2)
def test_sharpness_aware_minimization(grad_sync):
    """Each rank climbs along its own gradient, and the gradients from up there are averaged."""

    def loop(job):
        params, seen = list(job.module.parameters()), []
        for step in range(STEPS):
            watch = LocalPass(job.module)
            under_no_sync(job, step)
            seen.append(watch.gradients())
            weights = [p.detach().clone() for p in params]
            scale = 0.5 / nn.utils.get_total_norm([p.grad for p in params])
            with torch.no_grad():
                for param in params:
                    param.add_(param.grad * scale)
            job.opt.zero_grad()
            synced(job, step)
            with torch.no_grad():
                for param, weight in zip(params, weights):
                    param.copy_(weight)
            job.opt.step()
            job.opt.zero_grad()
        return seen

    compare_taken_over(loop, grad_sync)


@MODES
@ranks(2)
def test_after_ctrl_c_in_a_forward_pass(grad_sync):
    def interrupt(*_):
        raise KeyboardInterrupt

    def loop(job):
        with job.module.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            job.loss(0)
        seen = accumulate(job)
        assert job.model.require_backward_grad_sync is True
        return seen

    compare_taken_over(loop, grad_sync)


@ranks(2, simulated=True)
def test_the_last_micro_batch_misses_a_whole_optimizer():
    """Odd parameters have an optimizer of their own, and only local passes reach them."""

    def train(setup, sharded, who):
        loop = Loop(setup, sharded)
        loop.used = lambda seed, of_rank: {1, 3} if seed else {2}
        actions = [("local_backward", {"seed": 2, "who": who}), ("backward", {"seed": 0})]
        actions += [(name, {}) for name in ("clip", "read_gradients", "step", "zero")]
        return loop.run(actions * 2).seen

    warnings.simplefilter("error", UserWarning)
    for wrap, grad_sync, who in [
        ("before", "reduce_scatter", None),
        ("before", "reduce_scatter", 2),
        ("before", "all_reduce", 1),
        ("before", "auto", None),
        (None, "auto", None),
    ]:
        setup = Setup({"grad_sync": grad_sync}, optimizers=2, wrap=wrap)
        assert_same(train(setup, True, who), train(setup, False, who), 2e-5)


@ranks(2)
def test_another_wrappers_pass_leaves_local_gradients_alone():
    jobs = [compare(wrap=True, grad_sync="reduce_scatter") for _ in range(2)]
    jobs[0].opt.zero_grad()
    under_no_sync(jobs[0], 0)
    local = [param.grad.clone() for param in jobs[0].module.parameters()]
    synced(jobs[1], 0)
    assert_same([param.grad for param in jobs[0].module.parameters()], local, 0)


@ranks(2)
def test_an_optimizer_that_is_missed_is_averaged_by_wrapper():
    """It holds a frozen part of the wrapper that averages, and all of one that does not."""

    def run(make):
        torch.manual_seed(0)
        shared, other = Chain(Term((3,), False) for _ in range(2)), Chain([Term((3,), False)])
        models = [DDP(module, find_unused_parameters=True) for module in (shared, other)]
        missed = [shared[1].weight, other[0].weight]
        optimizers = [make(params, lr=0.1) for params in ([shared[0].weight], missed)]
        x = torch.tensor(1.0 + rank())
        with models[0].no_sync(), models[1].no_sync():
            (models[0](x, [0, 1]) + models[1](x, [0])).backward()
        for param in missed:
            param.requires_grad_(False)
        models[0](x, [0]).backward()
        return [param.grad.clone() for param in missed], len(optimizers)

    ours = functools.partial(ShardedOptimizer, torch.optim.SGD, grad_sync="reduce_scatter")
    assert_same(run(ours), run(torch.optim.SGD))
