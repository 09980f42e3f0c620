"""Between backward and step, ``p.grad`` is the averaged gradient."""

import copy
import functools
import gc
import io
import math
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.harness import ranks
from tests.reference import ADAMW, batch, clip, compare, count_fetches, rank, size, train
from zero1_optim.comm.transport.pairwise import Pairwise
from zero1_optim.gradients.store import GradientStore

SETUPS = pytest.mark.parametrize(
    "setup",
    [{}, {"partition": "tensors"}, {"wrap": True, "grad_sync": "reduce_scatter"}, {"wrap": True}],
    ids=["bare", "tensors", "taken", "ddp"],
)


def each(action):
    """A loop that does something to every parameter between backward and step."""
    return functools.partial(
        train, steps=2, between=lambda job, step: [action(p) for p in job.module.parameters()]
    )


def with_all(action):
    return functools.partial(
        train, steps=2, between=lambda job, step: action(list(job.module.parameters()))
    )


def round_trip(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assign(p, value):
    p.grad = value


def assign_data(p, value):
    p.grad.data = value


def halve_in_place(p):
    p.grad.data /= 2
    p.grad *= 3


def swapped_and_back(p):
    kept = p.grad.data
    p.grad.data = torch.ones_like(p)
    seen = kept.clone(), p.grad.clone()
    p.grad.data = kept
    return seen


@torch.inference_mode()
def under_inference_mode(p):
    return p.grad.data.norm(), p.grad.detach().view(-1).max()


def by_hand(p):
    dist.all_reduce(p.grad.data)
    p.grad.data /= size()


LOCAL = [
    with_all(lambda ps: nn.utils.clip_grad_norm_(ps, 0.05, foreach=False)),
    with_all(lambda ps: nn.utils.clip_grad_norm_(ps[1:4], 0.01, error_if_nonfinite=True)),
    each(lambda p: (p.grad.norm(), p.grad.data.norm(2).item(), p.grad.detach().flatten().norm())),
    each(lambda p: torch.linalg.vector_norm(p.grad.mul_(-2).div_(torch.tensor(3.0)))),
    each(lambda p: assign(p, p.grad / 4)),
    each(halve_in_place),
    each(lambda p: p.grad.zero_().norm() if p.dim() == 1 else None),
    each(lambda p: assign(p, None) if p.dim() == 1 else None),
]
FETCHING = [
    with_all(lambda ps: nn.utils.clip_grad_norm_(ps, 0.01, norm_type=math.inf)),
    with_all(lambda ps: nn.utils.clip_grad_norm_(ps, 0.3, norm_type=1, foreach=False)),
    with_all(lambda ps: nn.utils.clip_grad_value_(ps, 0.005)),
    with_all(lambda ps: torch.cat([p.grad.view(-1) for p in ps])),
    each(lambda p: (p.grad.mul_(2).std(), p.grad.abs().max(), p.grad.isfinite().all())),
    each(lambda p: (p.grad.numpy(force=True).copy(), p.grad.tolist(), len(repr(p.grad)) > 0)),
    each(lambda p: (copy.deepcopy(p.grad), p.grad.clone(), round_trip(p.grad), p.grad.double())),
    each(lambda p: p.grad.add_(p.detach(), alpha=0.1).norm()),
    each(lambda p: p.grad.view(-1)[::2].zero_().sum()),
    each(lambda p: p.grad.data.clamp_(-0.01, 0.01).sum()),
    each(lambda p: p.grad.numpy().fill(0.01) if p.is_cpu else None),
    each(lambda p: torch.sin(p.detach(), out=p.grad).sum()),
    each(lambda p: assign(p, p.grad.sign())),
    each(lambda p: assign_data(p, p.grad.data.tanh())),
    each(swapped_and_back),
    each(under_inference_mode),
    each(by_hand),
]


@SETUPS
@ranks(2, slow=(3,))
def test_reads_and_writes(setup):
    fetched = count_fetches()
    for index, loop in enumerate(LOCAL + FETCHING):
        print("loop", index)
        compare(loop, **setup)
        if index < len(LOCAL):
            assert not fetched
    assert fetched


@SETUPS
@ranks(3, simulated=True)
def test_one_rank_reads_while_the_others_wait_or_run_ahead(setup):
    def loop(job):
        seen = []
        for step in range(6):
            job.backward(job.loss(step))
            clip(job)
            if rank() == step % 3:  # the gradient is then plain here, and sharded elsewhere
                seen.append([p.grad.clone() for p in job.module.parameters()])
            if step == 0:
                dist.barrier()
            if step % 2:
                job.opt.step()
                if rank() == 0:
                    seen.append([p.grad.sum() for p in job.module.parameters()])
            if step == 3:
                job.opt.zero_grad()
        return seen

    compare(loop, **setup)


@ranks(2)
def test_a_fetched_gradient_is_freed_without_a_collection():
    def loop(job):
        gc.disable()
        job.backward(job.loss(0))
        weight = job.module[0].weight
        memory = weakref.ref(weight.grad.clamp_(-0.01, 0.01).untyped_storage())
        job.opt.step()
        job.opt.zero_grad()
        assert memory() is None

    compare(loop)


@ranks(2)
def test_a_read_waits_for_a_peer_whose_shard_is_still_landing():
    land = GradientStore.land

    def late(*args):
        time.sleep(0.2 * (rank() == 0))
        land(*args)

    GradientStore.land = late
    total = Pairwise.total  # NCCL's exchange of norms does not stop the host either
    Pairwise.total = lambda self, sums: sums if sums.is_floating_point() else total(self, sums)
    compare(each(lambda p: p.grad.clone()), bucket_cap_mb=1)


@SETUPS
@ranks(2, simulated=True)
def test_every_way_to_zero_and_to_step(setup):
    def loop(job):
        for step, zero in enumerate(
            [
                job.opt.zero_grad,
                job.module.zero_grad,
                lambda: job.opt.zero_grad(set_to_none=False),
                lambda: job.module.zero_grad(set_to_none=False),
                lambda: None,
            ]
        ):
            job.backward(job.loss(step))  # a backward with no step
            zero()
            with job.no_sync():
                job.backward(job.loss(step + 10))
            job.backward(job.loss(step + 20))
            job.opt.step()
            job.opt.step()
            zero()
            job.opt.step()  # a step with no backward

    compare(loop, **setup)


@ranks(3)
def test_without_a_wrapper_assigned_gradients_are_averaged_by_the_step():
    def loop(job):
        params = list(job.module.parameters())
        for step in range(2):
            for param, grad in zip(params, torch.autograd.grad(job.loss(step), params)):
                param.grad = grad
            if not job.sharded:
                job.average()
            job.opt.step()

    for grad_sync in ("auto", "all_reduce"):
        compare(loop, grad_sync=grad_sync)


@ranks(2)
def test_a_gradient_that_was_kept_stays_what_it_was():
    def loop(job):
        kept = []
        for step in range(3):
            job.opt.zero_grad()
            job.backward(job.loss(step))
            kept.append((job.module[0].weight.grad.detach(), job.module[2].weight.grad * 2))
            job.opt.step()
        return [(a.clone(), b.clone()) for a, b in kept]

    compare(loop)


@ranks(2)
def test_gradients_that_are_views_of_the_users_own_buffer():
    def loop(job):
        params = list(job.module.parameters())
        flat = torch.zeros(sum(p.numel() for p in params))
        for param, view in zip(params, flat.split([p.numel() for p in params])):
            param.grad = view.view_as(param)
        for step in range(3):
            flat.zero_()
            job.backward(job.loss(step))
            flat.div_(flat.norm())
            job.opt.step()
        return flat

    compare(loop)
    compare(loop, grad_sync="all_reduce")


@pytest.mark.parametrize("scale", [2.0**10, 2.0**90], ids=["usual", "squares-overflow"])
@SETUPS
@ranks(2)
def test_grad_scaler_with_an_overflow_on_one_rank(setup, scale):
    def loop(job):
        scaler, scales = torch.amp.GradScaler("cpu", scale, growth_interval=2), []
        for step in range(5):
            job.opt.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=step == 0):
                loss = job.loss(step).float()
            job.backward(scaler.scale(loss * (math.inf if (step, rank()) == (2, 1) else 1)))
            if step % 2:
                scaler.unscale_(job.opt)
                clip(job)
            scaler.step(job.opt)
            scaler.update()
            scales.append(scaler.get_scale() / scale)
        assert scales == [1, 2, 1, 1, 2]

    fetched = count_fetches()
    compare(loop, **setup)
    assert not fetched


@SETUPS
@ranks(1, 2)
def test_grad_scaler_calls_a_fused_step_after_an_overflow_too(setup):
    """Accelerate and Trainer advance the scheduler if it does."""

    def loop(job):
        scaler, calls = torch.amp.GradScaler(batch(0).device.type, 1024.0), []
        job.opt.register_step_post_hook(lambda *args: calls.append(scaler.get_scale()))
        for step in range(6):
            job.opt.zero_grad()
            overflow = step in (0, 3) and rank() == 0
            job.backward(scaler.scale(job.loss(step) * (math.inf if overflow else 1)))
            if step % 2:
                scaler.unscale_(job.opt)
                clip(job)
            scaler.step(job.opt)
            scaler.update()
        assert len(calls) == 6
        return calls

    job = compare(loop, optimizer=ADAMW(fused=True), **setup)
    assert not job.opt._step_supports_amp_scaling, "Lightning would refuse to clip"


@ranks(2)
def test_the_users_hooks_see_and_change_the_local_gradient():
    def loop(job):
        seen = []

        def hook(param):
            seen.append(param.grad.clamp_(-0.01, 0.01).sum())

        for param in job.module.parameters():
            param.register_post_accumulate_grad_hook(hook)
        train(job)
        return seen

    compare(loop)
