"""Beside DistributedDataParallel: who averages what, and how many bytes travel."""

import functools
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from tests.harness import cpu_only, ranks
from tests.reference import (
    SGD,
    Job,
    assert_same,
    average_by_hand,
    batch,
    bytes_sent,
    clip,
    compare,
    mlp,
    rank,
    train,
)
from zero1_optim import ShardedAdamW, ShardedOptimizer

MODES = pytest.mark.parametrize("grad_sync", ["auto", "all_reduce"])


@cpu_only
@pytest.mark.skipif(sys.platform != "linux", reason="counts bytes in /proc")
@ranks(2, 4)
def test_traffic():
    def wide():
        return nn.Sequential(nn.Linear(7, 700), nn.Linear(700, 900), nn.Linear(900, 77))

    def sent(sharded, wrap, **options):
        job = Job(sharded, wide, wrap, options)
        job.opt = job.optimizer(job.module.parameters(), **SGD())
        train(job, 2, clip)
        dist.barrier()
        start = bytes_sent()
        train(job, 2, clip)
        dist.barrier()
        dist.all_reduce(total := torch.tensor(bytes_sent() - start))
        return int(total)

    ddp = sent(False, True)
    assert ddp > 4 * 700 * 900
    for expected, wrap, options in [
        (1, False, {}),
        (1, False, {"partition": "tensors"}),
        (1, True, {}),
        (0.75, False, {"reduce_dtype": torch.bfloat16}),
        (1.5, True, {"grad_sync": "external"}),
        (1.5, True, {"grad_sync": "all_reduce"}),
    ]:
        assert sent(True, wrap, **options) / ddp == pytest.approx(expected, rel=0.02), options


@MODES
@ranks(2)
def test_wrapped_after_the_optimizer_was_built_or_has_stepped(grad_sync):
    def loop(job, steps_before, **ddp_options):
        train(job, steps_before)
        job.model, job.wrapped = DDP(job.module, **ddp_options), True
        return train(job, between=clip)

    compare(functools.partial(loop, steps_before=0), grad_sync=grad_sync)
    for option in ("gradient_as_bucket_view", "find_unused_parameters"):
        compare(functools.partial(loop, steps_before=2, **{option: True}), grad_sync=grad_sync)


@MODES
@ranks(2, simulated=True)
def test_parameters_that_ddp_does_not_cover(grad_sync):
    def loop(job):
        job.module[0].requires_grad_(False)
        job.model, job.wrapped = DDP(job.module), True
        job.module[0].requires_grad_(True)
        temperature = job.module.temperature = nn.Parameter(torch.tensor(2.0))
        job.opt.add_param_group({"params": temperature})
        for step in range(3):
            job.opt.zero_grad()
            with job.no_sync():
                job.backward(job.loss(step + 9) * temperature)
            job.backward(job.loss(step) * temperature)
            if not job.sharded:
                average_by_hand([temperature, *job.module[0].parameters()])
            clip(job)
            job.opt.step()
        return temperature.detach()

    compare(loop, grad_sync=grad_sync)


@ranks(2)
def test_a_takeover_keeps_buffers_and_the_sync_flag_working():
    def loop(job):
        for step in range(6):
            job.model.require_backward_grad_sync = step % 2 == 1
            job.backward(job.loss(step))
            if step % 2:
                job.opt.step()
                job.opt.zero_grad()
        if job.sharded:
            assert "reduce_scatter, in place of DistributedDataParallel" in job.opt.summary()

    compare(
        loop, lambda: nn.Sequential(nn.BatchNorm1d(7), mlp()), wrap=True, grad_sync="reduce_scatter"
    )


@ranks(2)
def test_ddp_keeps_its_reduction_where_a_takeover_would_change_the_result():
    def with_a_hook(job):
        job.model.register_comm_hook(None, fp16_compress_hook)
        train(job)

    def with_another_optimizer(job):
        other = torch.optim.SGD(job.module[0].parameters(), lr=0.1)
        train(job, between=lambda job, step: (other.step(), other.zero_grad()))

    for loop, groups in (
        (with_a_hook, None),
        (with_another_optimizer, lambda m: m[2:].parameters()),
    ):
        with pytest.warns(UserWarning, match="keeps averaging"):
            compare(loop, groups=groups, wrap=True, grad_sync="reduce_scatter")
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            assert "external, by" in compare(loop, groups=groups, wrap=True).opt.summary()


@MODES
@ranks(2)
def test_a_forward_that_goes_around_the_wrappers_hooks(grad_sync):
    def loop(job):
        for step in range(3):
            job.opt.zero_grad(set_to_none=False)
            job.backward(job.model.forward(batch(step)).square().mean())
            clip(job)
            job.opt.step()

    compare(loop, wrap=True, grad_sync=grad_sync)


@ranks(4)
def test_ddp_on_another_process_group():
    pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank() // 2]
    model = DDP(mlp())
    optimizer = ShardedAdamW(model.parameters(), process_group=pair)
    with pytest.raises(ValueError, match="averages over ranks 0, 1, 2, 3 but the optimizer is"):
        model(batch(0)).sum().backward()
    del optimizer
    compare(wrap=True, process_group=pair, grad_sync="external")


@ranks(4)
def test_an_optimizer_over_the_replicas_of_what_ddp_ignores():
    """It follows the wrapper's no_sync(), also where the other optimizer is a plain one."""
    pair = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank() % 2]
    seen = []
    for make in (torch.optim.AdamW, functools.partial(ShardedAdamW, process_group=pair)):
        torch.manual_seed(rank() % 2)
        module = mlp()
        DDP._set_params_and_buffers_to_ignore_for_model(module, ["2.weight"])
        expert = module[2].weight
        optimizer, model, reads = make([expert]), DDP(module), []
        for step in range(3):
            with model.no_sync():
                model(batch(step + 9)).sum().backward()
            reads.append(expert.grad.clone())
            model(batch(step)).sum().backward()
            if make is torch.optim.AdamW:
                average_by_hand([expert], pair)
            reads.append(expert.grad.clone())
            optimizer.step()
            model.zero_grad()
        seen.append((reads, expert.detach()))
    assert_same(*seen, tol=1e-5)


@cpu_only
@ranks(2)
def test_sparse_gradients():
    def embedding():
        return nn.Embedding(50, 6, sparse=True)

    def loop(job):
        for step in range(3):
            job.opt.zero_grad()
            job.backward(job.model(torch.tensor([step, 30 + rank()])).square().sum())
            job.opt.step()

    for cls in (torch.optim.SparseAdam, torch.optim.Adagrad):
        compare(loop, embedding, {"cls": cls, "lr": 0.1, "eps": 0.1}, wrap=True)
    compare(loop, embedding, SGD(weight_decay=0), wrap=True)

    model = embedding()
    optimizer = ShardedOptimizer(torch.optim.SparseAdam, model.parameters())
    with pytest.raises(RuntimeError, match=r"\(weight\) has a sparse gradient.*sparse=False"):
        model(torch.tensor([1])).sum().backward()
    del optimizer


@cpu_only
@ranks(2)
def test_ddp_keeps_averaging_sparse_gradients():
    def loop(job):
        for step in range(3):
            job.opt.zero_grad()
            job.model(torch.tensor([step, 30 + rank()])).square().sum().backward()
            job.opt.step()

    with pytest.warns(UserWarning, match="keeps averaging.*sparse"):
        embedding = functools.partial(nn.Embedding, 50, 6, sparse=True)
        compare(loop, embedding, SGD(weight_decay=0), wrap=True, grad_sync="reduce_scatter")


@MODES
@ranks(2, simulated=True)
def test_a_pass_through_the_bare_module_is_local(grad_sync):
    """As for per-sample gradients, or the ascent of sharpness-aware minimization."""

    def loop(job):
        seen = []
        for step in range(4):
            for _ in range(1 + rank()):
                job.module(batch(step + 9)).square().mean().backward()
                seen.append([param.grad.clone() for param in job.module.parameters()])
                job.opt.zero_grad()
            loss = job.loss(step) + (job.loss(step + 5) if step == 1 else 0)
            loss.backward(retain_graph=step == 2)
            clip(job)
            job.opt.step()
            job.opt.zero_grad()
        return seen

    compare(loop, wrap=True, grad_sync=grad_sync)


class Heads(nn.ModuleList):
    def __init__(self):
        super().__init__(mlp() for _ in range(3))

    def forward(self, inputs):
        return [head(inputs).square().mean() for head in self]


@MODES
@ranks(2, simulated=True)
def test_a_backward_pass_for_each_head(grad_sync):
    """DDP goes on waiting until every parameter has arrived."""

    def loop(job):
        for step in range(3):
            for loss in job.model(batch(step)):
                loss.backward()
            clip(job)
            job.opt.step()
            job.opt.zero_grad()

    compare(loop, Heads, wrap=True, grad_sync=grad_sync)


@MODES
@ranks(2)
def test_bare_passes_after_a_warm_up_and_beside_unused_parameters(grad_sync):
    def loop(job):
        def probe():
            if rank() == 0:
                job.module(batch(9)).mean().backward()
            seen.append([param.grad.clone() for param in job.module[0].parameters()])
            job.module.zero_grad()

        seen = []
        if job.sharded:
            job.opt.close()
        job.module.unused = nn.Parameter(torch.ones(3))
        job.model = DDP(job.module, find_unused_parameters=True)
        job.loss(0).backward()
        job.opt = job.optimizer(job.module.parameters(), **SGD())
        for step in range(3):
            probe()
            job.loss(step).backward()
            probe()
            job.loss(step).backward()
            job.opt.step()
        return seen

    compare(loop, grad_sync=grad_sync)


@MODES
@ranks(2)
def test_a_wrapper_inside_a_reentrant_checkpoint(grad_sync):
    """Its forward pass with gradients comes when the backward pass is under way."""

    def loop(job):
        inner, outer = DDP(job.module[:2]), DDP(job.module[2:])
        job.wrapped = True

        def run(step):
            hidden = checkpoint(inner, batch(step).requires_grad_(), use_reentrant=True)
            outer(hidden).square().mean().backward()

        for step in range(4):
            if step % 2:
                with inner.no_sync(), outer.no_sync():
                    run(step + 9)
            run(step)
            clip(job)
            job.opt.step()
            job.opt.zero_grad()

    compare(loop, grad_sync=grad_sync)


@MODES
@ranks(2)
def test_an_optimizer_is_replaced_between_forward_and_backward(grad_sync):
    def loop(job):
        for step in range(3):
            loss = job.loss(step)
            if job.sharded:
                job.opt.close()
            job.opt = job.optimizer(job.module.parameters(), **SGD())
            job.opt.zero_grad()
            loss.backward()
            clip(job)
            job.opt.step()

    warnings.simplefilter("error", UserWarning)
    compare(loop, wrap=True, grad_sync=grad_sync)


@ranks(2)
def test_every_pass_through_the_wrappers_graphs_is_averaged():
    """DDP would average only the first, and its replicas would drift apart."""

    def loop(job):
        model = DDP(job.module) if job.sharded else job.module
        for step in range(3):
            first, second = (model(batch(step + shift)) for shift in (0, 9))
            job.backward(first.mean(), retain_graph=True)
            job.backward(second.square().mean())
            job.backward(first.square().mean())
            clip(job)
            job.opt.step()
            job.opt.zero_grad()

    compare(loop, grad_sync="reduce_scatter")
