"""Wrappers around a sharded optimizer, in the forms that timm and pytorch-optimizer give them."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.harness import ranks
from tests.reference import ADAMW, SGD, compare, mlp
from zero1_optim import ShardedOptimizer, load_checkpoint, save_checkpoint


class Lookahead(torch.optim.Optimizer):
    """Keeps the slow weights in the wrapped optimizer's state."""

    def __init__(self, base):
        self.base, self.param_groups = base, base.param_groups
        self.state_dict, self.load_state_dict = base.state_dict, base.load_state_dict

    @torch.no_grad()
    def step(self):
        self.base.step()
        for param in self.param_groups[0]["params"]:
            slow = self.base.state[param].setdefault("lookahead_slow_buff", param.clone())
            param.copy_(slow.lerp_(param, 0.5))


class Sharing(torch.optim.Optimizer):
    """Takes the wrapped optimizer's groups and state as its own, as a SAM does."""

    def __init__(self, base):
        super().__init__(base.param_groups, {})
        self.base, self.param_groups, self.state = base, base.param_groups, base.state

    def step(self):
        self.base.step()

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.base.param_groups, self.base.state = self.param_groups, self.state


def steps(job, wrapper, count=3):
    for step in range(count):
        job.opt.zero_grad()
        job.backward(job.loss(step))
        wrapper.step()


@ranks(1, 2, slow=(3,), simulated=True)
def test_wrappers_that_reach_into_the_state(tmp_path):
    def loop(job, cls):
        wrapper = cls(job.opt)
        steps(job, wrapper)
        dist.barrier()
        saved = copy.deepcopy(wrapper.state_dict())
        steps(job, wrapper)
        wrapper.load_state_dict(copy.deepcopy(saved))
        steps(job, wrapper)
        if job.sharded:
            save_checkpoint(tmp_path, job.module, job.opt)
            steps(job, wrapper)
            load_checkpoint(tmp_path, job.module, job.opt)
        steps(job, wrapper)
        dist.barrier()
        return saved["state"], wrapper.state_dict()["state"]

    for cls in (Lookahead, Sharing):
        compare(partial(loop, cls=cls), optimizer=ADAMW(), wrap=True)
        compare(partial(loop, cls=cls), optimizer=SGD(), partition="tensors", offload_state=True)


def test_from_optimizer_says_which_way_round():
    with pytest.raises(TypeError, match=r"give Lookahead a ShardedOptimizer\(SGD, ...\)"):
        ShardedOptimizer.from_optimizer(Lookahead(torch.optim.SGD(mlp().parameters())))
