"""``state_dict()`` and ``load_state_dict()`` in the plain format, from any rank at any time."""

import copy
import io
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from tests.harness import ranks, run
from tests.reference import ADAMW, SGD, TINY_BUCKETS, Job, assert_same, compare, mlp, rank, train
from zero1_optim import ShardedOptimizer

OPTIMIZERS = [
    ADAMW(),
    SGD(),
    {"cls": torch.optim.Adafactor},
    {"cls": torch.optim.NAdam, "eps": 0.1},
]


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def start(sharded, optimizer, make_model=mlp, **options):
    job = Job(sharded, make_model, False, {"bucket_cap_mb": TINY_BUCKETS, **options})
    job.opt = job.optimizer(job.module.parameters(), **optimizer)
    return job


@ranks(1, 2, slow=(3,), simulated=True)
def test_resuming_in_both_directions():
    for optimizer in OPTIMIZERS:
        ends = []
        for first, second in ((False, False), (False, True), (True, False), (True, True)):
            train(job := start(first, optimizer), 2)
            job.opt.param_groups[0]["lr"] *= 0.5
            weights, saved = through_a_file((job.module.state_dict(), job.opt.state_dict()))
            untouched = copy.deepcopy(saved)
            job = start(second, optimizer, partition="tensors" if first else "auto")
            job.module.load_state_dict(weights)
            job.opt.load_state_dict(saved)
            train(job, 2)
            if second:
                assert_same(saved, untouched, tol=0)
            ends.append((job.module.state_dict(), job.opt.state_dict()))
        assert_same(ends[1:], ends[:1] * 3)


@ranks(3)
def test_one_rank_alone_at_any_point_of_the_loop():
    def loop(job):
        saved = []

        def save(who):
            if rank() in who:
                time.sleep(0.02)  # the others run ahead
                saved.append(through_a_file(job.opt.state_dict()))

        for step in range(3):
            job.opt.zero_grad()
            loss = job.loss(step)
            save([0])
            job.backward(loss)
            save([1, 2])
            job.opt.step()
            save([2])
            dist.barrier()
        return saved

    compare(loop, optimizer=ADAMW())


def test_after_the_other_ranks_have_finished():
    def body():
        train(reference := start(False, ADAMW()))
        train(job := start(True, ADAMW()))
        mine = rank()
        dist.destroy_process_group()
        if mine == 0:
            time.sleep(2.5)
            assert_same(job.opt.state_dict(), reference.opt.state_dict())

    run(3, body)


@ranks(2)
def test_the_state_dict_functions_of_torch_distributed_checkpoint():
    def loop(job):
        get_optimizer_state_dict(job.model, job.opt)  # takes a step at a rate of zero
        train(job, 2)
        saved = copy.deepcopy(get_optimizer_state_dict(job.model, job.opt))
        train(job, 1)
        job.opt = job.optimizer(job.module.parameters(), **ADAMW())
        job.opt.zero_grad()
        set_optimizer_state_dict(job.model, job.opt, copy.deepcopy(saved))
        train(job, 2)
        return saved

    compare(loop, optimizer=ADAMW())
    compare(loop, optimizer=ADAMW(), wrap=True, partition="tensors")


@ranks(1, 2)
def test_a_refused_state_dict_changes_nothing():
    train(job := start(True, ADAMW()), 2)
    good = copy.deepcopy(job.opt.state_dict())
    train(sgd := start(False, SGD()), 1)
    reshaped, regrouped = copy.deepcopy(good), copy.deepcopy(good)
    reshaped["state"][2]["exp_avg"] = torch.zeros(37, 29)
    reshaped["param_groups"][0]["lr"] = 9.0
    regrouped["param_groups"][0]["params"].pop()
    for bad, message in [
        (
            reshaped,
            r"'exp_avg' has shape \(37, 29\) in the state dict, but parameter 2.* \(29, 37\)",
        ),
        (regrouped, r"groups of sizes \[5\] but the optimizer has \[6\]"),
        (sgd.opt.state_dict(), "lacks .*betas.* not from AdamW"),
        (job.module.state_dict(), 'must have the keys "state" and "param_groups"'),
    ]:
        with pytest.raises(ValueError, match=message):
            job.opt.load_state_dict(bad)
        with pytest.raises((ValueError, RuntimeError), match=message):
            job.opt.load_state_dict(good if rank() else bad)
        assert_same(job.opt.state_dict(), good, tol=0)
    train(job, 1)


@ranks(1, 2)
def test_from_optimizer_keeps_state_groups_and_schedulers():
    def loop(job):
        sharded, job.sharded = job.sharded, False
        if sharded:
            job.opt.close()
        job.opt = job.optimizer(job.module.parameters(), **ADAMW(amsgrad=True))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(job.opt, 0.5)
        steps = []
        job.opt.register_step_post_hook(lambda *args: steps.append(1))
        train(job, 2)
        if sharded:
            job.opt, job.sharded = ShardedOptimizer.from_optimizer(job.opt, **job.options), True
        train(job, 3, lambda job, step: scheduler.step())
        if sharded:
            job.opt.consolidate_state_dict()
        return job.opt.state_dict()["param_groups"], steps

    compare(loop)
