"""``overlap_gather``: step() returns early, and no read sees an old weight."""

import copy
import functools
import time

import pytest
import torch
from torch import nn

from tests.harness import cpu_only, ranks
from tests.reference import ADAMW, clip, compare, mlp, rank, train, use_native_transport
from zero1_optim import ShardedAdamW
from zero1_optim.comm.link import Link


class Tangled(nn.Module):
    """Reads weights without calling their modules, and runs its layers in a changing order."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(28, 2)
        self.layers = nn.ModuleList(nn.Linear(28, 28) for _ in range(2))
        self.embedding = nn.Linear(28, 7)
        self.strided = nn.Parameter(torch.randn(28, 28).t() / 5)
        self.shortcut = [self.embedding.weight]
        self.turn = 0

    def forward(self, x):
        x = x @ self.shortcut[0] @ self.strided
        self.turn += 1
        for layer in list(self.layers)[:: 1 - 2 * (self.turn % 2)]:
            x = layer(x).tanh()
        return self.attention(x, x, x)[0]


def slow_down_parameters():
    """Holds rank 1's parameters back, so that an unguarded read on rank 0 would be early."""
    post = Link.post

    def late(link, tag, sends=(), receives=()):
        if rank() == 1 and tag > 4 and (tag - 4) % 3 == 2:
            time.sleep(0.005)
        return post(link, tag, sends, receives)

    Link.post = late


def overlapped(job, read, compiled=False):
    if compiled:
        job.model = torch.compile(job.model, backend="aot_eager")
    if job.sharded:
        job.opt.overlap_gather(job.model)
    seen = []
    for step in range(3):
        job.backward(job.loss(step))
        clip(job)
        job.opt.step()
        job.opt.zero_grad()
        if job.sharded:
            assert any(type(p) is not nn.Parameter for p in job.module.parameters())
        seen.append(read(job))
    return seen


@pytest.mark.parametrize("native", [False, True], ids=["pairwise", "native"])
@ranks(2)
def test_no_read_is_early(native):
    use_native_transport() if native else slow_down_parameters()
    for read in [
        lambda job: None,
        lambda job: {k: v.clone() for k, v in job.module.state_dict().items()},
        lambda job: [p.data.sum() for p in job.module.parameters()],
        lambda job: copy.deepcopy(job.module).state_dict(),
        lambda job: copy.deepcopy(job.opt.state_dict()) if rank() == 0 else None,
    ]:
        compare(functools.partial(overlapped, read=read), Tangled, ADAMW(), tol=1e-5)


@ranks(2, simulated=True)
def test_ranks_need_not_all_overlap():
    def loop(job):
        if job.sharded and rank() == 0:
            job.opt.overlap_gather(job.model)
        train(job, between=clip)

    compare(loop)


@ranks(2)
def test_with_ddp_and_with_a_compiled_model():
    slow_down_parameters()
    loop = functools.partial(overlapped, read=lambda job: None)
    compare(loop, wrap=True, grad_sync="reduce_scatter")
    compare(functools.partial(loop, compiled=True))


@ranks(2)
def test_phases_show_in_a_profile():
    job = compare()
    with torch.profiler.profile() as profile:
        train(job, 1)
        job.opt.overlap_gather(job.model)
        train(job, 2)
    phases = {event.name.removeprefix("zero1_optim.") for event in profile.events()}
    assert {"reduce_bucket", "finish_backward", "update", "gather", "await_parameter"} <= phases


@pytest.mark.parametrize("partition", ["elements", "tensors"])
@pytest.mark.parametrize("native", [False, True], ids=["pairwise", "native"])
@cpu_only
@ranks(2)
def test_a_profile_may_end_while_parameters_travel(native, partition):
    def loop(job):
        if job.sharded:
            job.opt.overlap_gather(job.model)
        for _ in range(10):
            with torch.profiler.profile() as profile:
                train(job, 1)
            # Such a range would write to the profile's freed memory when it ends.
            late = {"gloo:send", "gloo:recv", "gloo:all_gather", "gloo:broadcast"}
            assert not late & {event.name for event in profile.events()}

    if native:
        use_native_transport()
    compare(loop, partition=partition)


def test_another_model_is_refused():
    with pytest.raises(ValueError, match="the model whose parameters the optimizer updates"):
        ShardedAdamW(mlp().parameters()).overlap_gather(mlp())
