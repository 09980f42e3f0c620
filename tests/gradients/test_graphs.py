"""Any graph: unused parameters, checkpointing, several passes and several optimizers."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.harness import ranks
from tests.reference import (
    ADAMW,
    SGD,
    batch,
    clip,
    compare,
    generator,
    mlp,
    rank,
    train,
    use_native_transport,
)

MODES = pytest.mark.parametrize("grad_sync", ["auto", "all_reduce"])


def experts():
    return nn.ModuleList(
        nn.Sequential(nn.Linear(7, 40), nn.Tanh(), nn.Linear(40, 7)) for _ in range(5)
    )


def run_through(layers, step):
    x = batch(step).to(next(layers[0].parameters()).dtype)
    for layer in layers:
        x = layer(x)
    return x.square().mean()


@pytest.mark.parametrize("native", [False, True], ids=["pairwise", "native"])
@MODES
@ranks(3)
def test_unused_parameters_and_orders_that_differ_by_rank(grad_sync, native):
    def loop(job):
        seen = []
        for step in range(6):
            if step != 3:
                job.opt.zero_grad(set_to_none=step != 4)
            chosen = torch.randperm(4, generator=generator(step * 7 + rank()))
            job.backward(run_through([job.module[i] for i in chosen[: 1 + step % 3]], step))
            seen.append((clip(job), [p.grad is None for p in job.module.parameters()]))
            job.opt.step()
        assert job.module[4][0].weight.grad is None
        return seen

    if native:
        use_native_transport()
    for partition in ("elements", "tensors"):
        compare(loop, experts, ADAMW(), grad_sync=grad_sync, partition=partition)


@pytest.mark.parametrize("reentrant", [False, True])
@MODES
@ranks(2, simulated=True)
def test_activation_checkpointing_with_shared_weights(grad_sync, reentrant):
    def loop(job):
        first, second = job.module[:2]
        for step in range(4):
            if step != 2:
                job.opt.zero_grad()
            x = first(batch(step))
            for layer in (second, first, second):
                x = checkpoint(layer, x, use_reentrant=reentrant)
            job.backward(x.square().mean())
            clip(job)
            job.opt.step()

    compare(loop, experts, grad_sync=grad_sync)


@MODES
@ranks(2)
def test_retained_graphs_penalties_and_autograd_grad_on_one_rank(grad_sync):
    def loop(job):
        params = list(job.module.parameters())
        for step in range(3):
            job.opt.zero_grad()
            x = batch(step).requires_grad_()
            loss = job.model(x).square().mean()
            (slope,) = torch.autograd.grad(loss, x, create_graph=True)
            job.backward(loss, retain_graph=True)
            if rank() == 1:
                torch.autograd.grad(loss, params, retain_graph=True)
            job.backward(loss + 50 * slope.square().sum(), retain_graph=True)
            job.backward(loss, inputs=params[:2])
            job.opt.step()

    compare(loop, grad_sync=grad_sync)


@ranks(2, simulated=True)
def test_a_gan_and_an_optimizer_that_one_rank_never_reaches():
    def loop(job):
        generator, critic, rare = job.module[:3]
        others = [
            job.optimizer(critic.parameters(), **ADAMW()),
            job.optimizer(rare.parameters(), **SGD()),
        ]
        for step in range(4):
            job.module.zero_grad()
            job.backward(critic(generator(batch(step)).detach()).square().mean())
            others[0].step()
            critic.requires_grad_(step % 2 == 0)
            layers = [generator, critic, rare][: 2 + rank()][:: 1 - 2 * rank()]
            job.backward(run_through(layers, step))
            critic.requires_grad_(True)
            clip(job)
            job.opt.step()
            others[1].step()

    compare(loop, experts, groups=lambda module: module[0].parameters())


@pytest.mark.parametrize("origin", ["assigned", "frozen after no_sync"])
@ranks(2)
def test_accumulating_onto_an_average_that_no_pass_of_this_rank_made(origin):
    def loop(job):
        first, second = job.module[:2]
        if origin == "assigned":
            for param in first.parameters():
                param.grad = torch.full_like(param, 1 + rank())
        else:
            with job.no_sync():
                job.backward(run_through([first, second][rank() :], 0))
        first.requires_grad_(False)
        job.backward(run_through([second], 1))
        first.requires_grad_(True)
        job.backward(run_through([first, second], 2))
        clip(job)
        job.opt.step()

    compare(loop, experts)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=["cast", "and back"])
@ranks(2)
def test_accumulating_onto_a_peers_gradient_after_a_cast(dtype):
    def loop(job):
        train_on([0, 1], job, 0)
        job.opt.step()
        job.opt.zero_grad()
        job.module.double().to(dtype)
        train_on([rank()], job, 1)
        train_on([1 - rank()], job, 2)
        clip(job)
        job.opt.step()

    def train_on(chosen, job, step):
        job.backward(run_through([job.module[i] for i in chosen], step))

    compare(loop, experts, SGD(momentum=0))


@ranks(3)
def test_freezing_unfreezing_and_new_groups():
    def frozen_start():
        model = mlp()
        model[0].requires_grad_(False)
        return model

    def loop(job):
        train(job, 2)
        job.module[0].requires_grad_(True)
        train(job, 2)
        job.opt.add_param_group({"params": job.module[4].parameters(), "lr": 0.02})
        job.module[2].weight.requires_grad_(False)
        train(job, 2)
        job.backward(job.loss(9))
        job.opt.add_param_group({"params": []})  # between backward and step
        job.opt.step()
        return job.opt.state_dict()["param_groups"]

    for partition in ("elements", "tensors"):
        compare(loop, frozen_start, ADAMW(), lambda m: m[:3].parameters(), partition=partition)


@ranks(2)
def test_a_second_optimizer_over_the_same_parameters():
    def loop(job):
        train(job, 2)
        first = job.opt
        job.opt = job.optimizer(job.module.parameters(), **ADAMW())
        train(job, 2, clip)
        train(job, 2, lambda job, step: first.step())
        second, job.opt = job.opt, first
        train(job, 1)
        spare = job.optimizer(job.module.parameters(), **SGD())
        if rank() == 0:  # as if the collectors ran at different times
            del second, spare
        train(job, 2, clip)

    compare(loop)


class Summed(torch.autograd.Function):
    """Like SyncBatchNorm, runs a collective in both passes."""

    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, grad):
        return Summed.forward(ctx, grad)


@pytest.mark.parametrize("native", [False, True], ids=["pairwise", "native"])
@ranks(2)
def test_the_users_own_collectives(native):
    def loop(job):
        for step in range(3):
            job.opt.zero_grad()
            pending = dist.all_reduce(count := torch.ones(50_000), async_op=True)
            layers = [job.module[0], Summed.apply, *job.module[1 : 2 + 3 * rank()]]
            job.backward(run_through(layers, step))
            job.opt.step()
            pending.wait()
            assert count.eq(2).all()

    if native:
        use_native_transport()
    compare(loop, experts)


def fail(grad):
    raise torch.OutOfMemoryError("out of memory")


def failing_backward(job, depth):
    x = job.module[:depth](batch(0))
    x.register_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        job.module[depth:](x).sum().backward()


@MODES
@ranks(3, simulated=True)
def test_training_goes_on_after_a_backward_that_raised(grad_sync):
    def loop(job):
        for zero in (job.opt.zero_grad, functools.partial(job.module.zero_grad, False)):
            train(job, 2, clip)
            failing_backward(job, depth=2 + 2 * (rank() % 2))
            zero()
            job.backward(job.loss(7))
            job.opt.step()

    compare(loop, grad_sync=grad_sync)


@ranks(2)
def test_gradients_lost_to_a_failed_backward_must_be_zeroed():
    def loop(job):
        train(job, 2)
        failing_backward(job, depth=2)
        if job.sharded:
            with pytest.raises(RuntimeError, match=r"After an error, call zero_grad\(\)"):
                job.opt.step()
        train(job, 2)

    compare(loop)
