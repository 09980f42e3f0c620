"""A loop that reads whole gradients at every step gets them from collectives."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.harness import cpu_only, ranks
from tests.reference import (
    SGD,
    Job,
    bytes_sent,
    clip,
    compare,
    count_fetches,
    mlp,
    rank,
    train,
)
from zero1_optim.gradients.stand_in import unfetched


def gradients(job):
    return [param.grad for param in job.module.parameters()]


HABITS = [
    lambda job: nn.utils.clip_grad_value_(job.module.parameters(), 0.01),
    lambda job: [clip(job), *(grad.nan_to_num_().sum() for grad in gradients(job))],
    lambda job: [(grad * 2).square().sum() + grad.sum() for grad in gradients(job)],
    lambda job: [grad.isfinite().all() for grad in gradients(job)[2:4] if rank() == 1],
]


@ranks(3, slow=[4], simulated=True)
def test_nothing_is_fetched_from_the_third_step_on():
    fetched = count_fetches()

    def loop(job, habit):
        seen = []
        for step in range(4):
            fetched.clear()
            job.opt.zero_grad()
            for micro in range(2):
                job.loss(step + 9 * micro).backward()
            seen.append(habit(job))
            job.opt.step()
            assert step < 2 or not fetched
        return seen

    def strided():
        model = mlp()
        model[0].weight.data = model[0].weight.data.t().contiguous().t()
        return model

    for habit, partition in zip(HABITS, ["elements", "tensors"] * 2):
        compare(lambda job: loop(job, habit), strided, wrap=True, partition=partition)  # noqa: B023


@cpu_only
@ranks(2)
def test_only_a_habit_costs_bytes_and_only_while_it_lasts():
    job = Job(True, lambda: nn.Sequential(nn.Linear(7, 600), nn.Linear(600, 600)), True, {})
    job.opt = job.optimizer(job.module.parameters(), **SGD())
    model = sum(param.nbytes for param in job.module.parameters())

    def sent(reads):
        dist.barrier()
        start = bytes_sent()
        train(job, 1, lambda job, step: HABITS[0](job) if reads else clip(job))
        dist.barrier()
        return (bytes_sent() - start) / model

    expected = [1, 1.5, 1, 1, 1.5, 1.5, 1.5, 1.5, 1]
    assert list(map(sent, [0, 1, 0, 0, 1, 1, 1, 0, 0])) == pytest.approx(expected, abs=0.02)


@ranks(2)
def test_clipping_and_then_averaging_by_hand_needs_the_local_gradients():
    def flat_average(job):
        dist.all_reduce(flat := torch.cat([grad.view(-1) for grad in gradients(job)]))
        for grad, mean in zip(
            gradients(job), (flat / 2).split([g.numel() for g in gradients(job)])
        ):
            grad.copy_(mean.view_as(grad))

    def average(job):
        for grad in gradients(job):
            dist.all_reduce(grad.data.div_(2))

    for averaging in (average, flat_average):
        compare(lambda job: train(job, between=lambda job, _: averaging(job)))  # noqa: B023
        for clipping in (clip, HABITS[0]):

            def loop(job):
                train(job, between=lambda job, _: [clipping(job), averaging(job)])  # noqa: B023

            compare(loop, wrap=True)
            with pytest.raises(RuntimeError, match='clips .* then averages.*grad_sync="external"'):
                compare(loop)


@ranks(2, simulated=True)
def test_slices_of_a_gradient_behave_as_views():
    def loop(job):
        weight, seen = job.module[2].weight, []
        for step in range(3):
            job.opt.zero_grad()
            job.backward(job.loss(step))
            row, block = weight.grad[1], weight.grad.view(-1)[3:9:2]
            job.backward(job.loss(step + 5))  # accumulates into what they show
            weight.grad.mul_(0.5)
            seen += [row[2:].clone(), block * 2, row.data.sum(), copy.deepcopy(row)[1].item()]
            seen += [row.norm(), torch.tensor(block.tolist()), row.stride(), block.shape]
            assert not job.sharded or unfetched(weight.grad)
            if step == 0:
                weight.grad[2, 1:] = 1
                row += block.sum()
            elif step == 1:
                row.unsqueeze(0).neg_()
                dist.all_reduce(weight.grad[3])
            else:
                torch.add(row, 1, out=weight.grad[0])
                weight.grad[:, 4].data.zero_()
            seen += [weight.grad.clone(), row.clone()]
            job.opt.step()
        return seen

    assert "nothing is sharded" not in compare(loop, wrap=True).opt.summary()
