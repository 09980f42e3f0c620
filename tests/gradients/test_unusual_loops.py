"""Loops that reach around autograd: they give DDP's result, or are told why not."""

import contextlib
import copy
import gc
import os
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.dlpack import to_dlpack

from tests.harness import cpu_only, ranks
from tests.reference import SGD, Job, assert_same, compare, mlp, rank, train
from zero1_optim import NotShardedWarning, ShardedOptimizer


def started(**options):
    job = Job(True, mlp, False, options)
    job.opt = job.optimizer(job.module.parameters(), **SGD())
    return job


@ranks(2, simulated=True)
def test_hooks_see_and_edit_the_sum_of_the_passes():
    def loop(job):
        seen = []

        def look_and_clamp(param):
            seen.append(param.grad.clone())
            param.grad.clamp_(-0.01, 0.01)

        job.module[4].bias.register_post_accumulate_grad_hook(look_and_clamp)
        job.module[0].weight.register_post_accumulate_grad_hook(look_and_clamp)
        node = torch.autograd.graph.get_gradient_edge(job.module[2].weight).node
        node.register_hook(lambda *_: seen.append(job.module[2].weight.grad.clone()))
        for step in range(6):
            job.backward(job.loss(step))
            if step % 3 == 2:
                job.opt.step()
                job.opt.zero_grad(set_to_none=False)
        return seen

    compare(loop)
    compare(loop, wrap=True, grad_sync="reduce_scatter")


@ranks(2)
def test_new_data_reaches_a_kept_gradient_but_not_its_views():
    def loop(job):
        train(job, 1)
        weight = job.module[0].weight
        kept = [weight.grad, weight.grad.detach(), weight.grad.view(-1)]
        with job.no_sync():  # which puts a plain tensor in p.grad
            job.backward(job.loss(1))
        weight.grad.data = weight.grad + 1
        return [tensor.clone() for tensor in kept]

    compare(loop)


@ranks(2, simulated=True)
def test_a_gradient_assigned_as_data():
    def between(job, step):
        other = mlp()
        other(torch.ones(7)).sum().backward()
        scaled, grad = torch.zeros(1), job.module[0].weight.grad
        scaled.data = grad * 0.1
        other[2].weight.grad.data = job.module[2].weight.grad.data
        other[2].weight.grad.mul_(2)  # the two share their memory
        return scaled + 1, other[2].weight.grad.clone()

    compare(lambda job: train(job, between=between))


@cpu_only
@ranks(2)
def test_no_method_crashes_on_a_sharded_gradient():
    warnings.simplefilter("ignore")
    job = started()
    job.backward(job.loss(0))
    grad = job.module[2].weight.grad
    expected = (grad * 1).clone()
    with pytest.raises(RuntimeError, match="data pointer"):
        to_dlpack(grad * 1)
    assert torch.equal(torch.from_dlpack(grad * 1), expected)
    worked = 0
    for name in dir(torch.Tensor) if rank() == 0 else ():
        for call in (
            lambda g, n: getattr(g, n)(),
            lambda g, n: getattr(torch.Tensor, n)(g),
            lambda g, n: getattr(torch.Tensor, n)(expected.clone(), g),
            lambda g, n: getattr(torch.Tensor, n)(g, expected.clone()),
            lambda g, n: getattr(torch.Tensor, n)(g, lambda x: x),
            lambda g, n: getattr(torch.Tensor, n).__get__(g).tolist(),
            lambda g, n: getattr(torch.Tensor, n).__set__(g, expected.clone()),
        ):
            with contextlib.suppress(Exception):
                repr(call(grad * 1, name))
                worked += 1
    assert rank() or worked > 500
    job.opt.step()


@ranks(2)
def test_a_table_grows_through_data():
    def loop(job):
        weight = job.module.weight
        for rows in (30, 30, 34, 34):
            weight.data = torch.cat([weight.data, torch.ones(rows - len(weight), 8)])
            for _ in range(2):
                job.backward(job.module(torch.tensor([rank(), rows - 1])).square().sum())
            job.opt.step()
            job.opt.zero_grad()

    compare(loop, lambda: nn.Embedding(30, 8), SGD(momentum=0))
    with pytest.raises((ValueError, RuntimeError), match=r"\(weight\) has shape .* resize both"):
        job = Job(True, lambda: nn.Embedding(30, 8), False, {})
        job.opt = job.optimizer(job.module.parameters(), **SGD())
        loop(job)


@ranks(2)
def test_assigned_gradients_keep_their_size_under_join():
    param = nn.Parameter(torch.zeros(40))
    optimizer = ShardedOptimizer(torch.optim.SGD, [param], lr=1)
    with Join([optimizer]):
        for _ in range(1 + 2 * rank()):
            param.grad = torch.ones(40)
            optimizer.step()
    assert_same(param.detach(), torch.full((40,), -3.0))


@ranks(2)
def test_wrappers_are_found_with_one_scan_of_the_heap():
    for make in (lambda: DDP(mlp()), lambda: DDP(mlp()), lambda: copy.deepcopy(DDP(mlp()))):
        model = make()
        gc.freeze()  # which hides the first until its forward pass
        optimizer = ShardedOptimizer(torch.optim.SGD, model.parameters())
        model(torch.ones(7))
        assert "in place of DistributedDataParallel" in optimizer.summary()
    scans = []
    gc.get_objects = gc.collect = lambda: scans.append(1)
    jobs = [started() for _ in range(3)]
    assert not scans and jobs[-1].opt._engine.params.label(1) == "parameter 1 (0.bias)"


@ranks(2)
def test_parameters_tied_later_through_data():
    job = Job(True, lambda: nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7)), False, {})
    job.opt = job.optimizer(job.module.parameters(), **SGD())
    train(job, 1)
    job.module[1].weight.data = job.module[0].weight.data
    with pytest.warns(NotShardedWarning, match="two tensors over the same memory"):
        train(job, 1)
    assert "nothing is sharded" in job.opt.summary()


@cpu_only
@ranks(2)
def test_a_forked_child_cannot_read_a_gradient():
    job = started()
    job.backward(job.loss(0))
    if (child := os.fork()) == 0:
        try:
            job.module[2].weight.grad.sum()
        except RuntimeError as error:
            os._exit(7 * ("forked child" in str(error)))
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    job.opt.step()


@cpu_only
@ranks(2)
def test_hundreds_of_optimizers_step_and_exit():
    params = [nn.Parameter(torch.ones(8)) for _ in range(280)]
    optimizers = [ShardedOptimizer(torch.optim.SGD, [param], lr=0.5) for param in params]
    torch.cat(params).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    assert torch.cat(params).eq(0.5).all()


@ranks(2)
def test_gradients_with_a_graph():
    def loop(job):
        params = list(job.module.parameters())
        model = DDP(job.module) if job.sharded and wrap else job.module  # DDP itself would raise
        job.backward(model(torch.full((7,), 1.0 + rank())).square().sum(), create_graph=True)
        curvature = torch.autograd.grad(sum(p.grad.square().sum() for p in params), params)
        job.opt.step()
        return curvature

    for wrap in (False, True):  # noqa: B007
        compare(loop, tol=1e-4)
