"""The optimizer is an object of the user's class: its code, its attributes and its random draws."""

import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.harness import ranks
from tests.reference import Job, compare, count_fetches, mlp, obstacle, rank, train
from zero1_optim import ShardedOptimizer


def all_params(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


class Guarded(torch.optim.AdamW):
    """Clips from some step on, and skips a step whose norm is over a limit."""

    def __init__(self, params, clip=0.05, start=0, limit=1e9):
        super().__init__(params, lr=0.05, eps=0.1)
        self.clip, self.start, self.limit, self.norms = clip, start, limit, []

    def step(self, closure=None):
        clip = self.clip if len(self.norms) >= self.start else 1e9
        self.norms.append(nn.utils.clip_grad_norm_(all_params(self), clip))
        if self.norms[-1] < self.limit:
            super().step(closure)

    def moment_norm(self):
        return sum(entry["exp_avg"].square().sum() for entry in self.state.values())


@ranks(2, simulated=True)
def test_code_around_torchs_step_sees_the_whole():
    warnings.simplefilter("error", UserWarning)
    fetched = count_fetches()

    def loop(job):
        train(job, 3)
        job.opt.limit = 0
        train(job, 1)
        job.opt.limit, job.opt.clip = 1e9, 0.01
        train(job, 2)
        return job.opt.norms, job.opt.moment_norm() if rank() == 0 else None

    for start in (0, 2):
        job = compare(loop, optimizer={"cls": Guarded, "start": start})
        assert isinstance(job.opt, Guarded) and not fetched
        assert job.opt.local_state()[job.module[2].weight]["exp_avg"].numel() < 37 * 29


@ranks(2)
def test_a_step_that_is_set_on_the_object():
    def loop(job):
        step = job.opt.step

        def clipping_step():
            job.norms.append(nn.utils.clip_grad_norm_(all_params(job.opt), 0.05))
            step()

        job.opt.step = clipping_step
        train(job)

    compare(loop)


class Scratch(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})
        self.rate, self.calls = 0.05, 0

    def change(self, param):
        return param.grad

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        for param in all_params(self):
            if param.grad is not None:
                self.state[param]["step"] = self.state[param].get("step", 0) + 1
                param -= self.rate * self.change(param)

    def clip_grad_norm(self, limit):
        return nn.utils.clip_grad_norm_(all_params(self), limit)


@ranks(2)
def test_attributes_and_methods_of_a_class_with_its_own_step():
    def between(job, step):
        job.opt.rate *= 2
        return job.opt.calls, job.opt.clip_grad_norm(0.05)

    compare(lambda job: train(job, between=between), optimizer={"cls": Scratch})


def total_norm(optimizer):
    return torch.stack([p.grad.norm() for p in all_params(optimizer) if p.grad is not None]).norm()


class ClipsHugeNorms(Scratch):
    def change(self, param):
        return param.grad * (1e6 / total_norm(self)).clamp(max=1)


class SkipsInfinities(Scratch):
    def change(self, param):
        return param.grad if total_norm(self).isfinite() else 0


class CouplesAfterAWarmUp(Scratch):
    def change(self, param):
        return param.grad / (total_norm(self) if self.state[param]["step"] > 5000 else 1)


@pytest.mark.parametrize("cls", [ClipsHugeNorms, SkipsInfinities, CouplesAfterAWarmUp])
def test_coupling_is_found_whatever_the_values_are(cls):
    assert "depends on the whole model" in obstacle(cls) and obstacle(Scratch) is None


class Noisy(Scratch):
    def change(self, param):
        return torch.randn_like(param) + random.random()


@ranks(2)
def test_each_tensor_has_noise_of_its_own_and_generators_stay_in_step():
    random.seed(0)
    params = [nn.Parameter(torch.zeros(n)) for n in (50, 50, 9)]
    optimizer = ShardedOptimizer(Noisy, params)
    changes = []
    for _ in range(3):
        before = [param.detach().clone() for param in params[:2]]
        sum(map(torch.sum, params)).backward()
        optimizer.step()
        changes += [param.detach() - old for param, old in zip(params, before)]
    assert (torch.corrcoef(torch.stack(changes).cpu()) - torch.eye(6, device="cpu")).max() < 0.7
    dist.all_gather_object(draws := [None, None], (torch.rand(1).item(), random.random()))
    assert draws[0] == draws[1]


@ranks(2)
def test_many_new_groups_share_one_new_layout():
    job = Job(True, mlp, False, {})
    job.opt = job.optimizer(job.module[0].parameters(), torch.optim.SGD, lr=0.1)
    layout = job.opt._engine.layout
    for param in job.module[1:].parameters():
        job.opt.add_param_group({"params": [param]})
    assert job.opt._engine.layout is layout
    train(job)
    assert len(job.opt._engine.layout.params) == 6
