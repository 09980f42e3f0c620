"""shard_size: state is sharded within groups of ranks, and copied between them."""

import os
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join

from tests import simdevice
from tests.harness import SIMULATED, cpu_only, ranks
from tests.reference import (
    ADAMW,
    SGD,
    Job,
    assert_replicated,
    assert_same,
    clip,
    compare,
    mlp,
    rank,
    size,
    train,
    use_native_transport,
)
from zero1_optim import ShardedAdamW, load_checkpoint, save_checkpoint
from zero1_optim.comm.link import Link


def accumulate(job):
    for step in range(6):
        job.backward(job.loss(step))
        if step % 2:
            clip(job)
            if step == 3 and rank() == size() - 1:
                job.module[2].weight.grad.abs().max()
            job.opt.step()
            job.opt.zero_grad()


def start(make_model=mlp, optimizer=None, **options):
    job = Job(True, make_model, False, {"bucket_cap_mb": 0.002, **options})
    job.opt = job.optimizer(job.module.parameters(), **(optimizer or ADAMW()))
    return job


@ranks(4, simulated=True)
def test_parity():
    compare(accumulate, shard_size=2)
    compare(accumulate, shard_size=2, wrap=True, grad_sync="reduce_scatter", partition="tensors")
    compare(accumulate, shard_size=1)
    job = compare(accumulate, optimizer=ADAMW(), shard_size=2, wrap=True)
    held = sum(entry["exp_avg"].numel() for entry in job.opt.local_state().values() if entry)
    assert held == pytest.approx(sum(p.numel() for p in job.module.parameters()) / 2, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("native", [False, True])
@ranks(6)
def test_other_shapes_and_modes(native):
    if native:
        use_native_transport()
    for shard_size in (2, 3, 6):
        compare(accumulate, shard_size=shard_size)
        compare(accumulate, shard_size=shard_size, grad_sync="all_reduce")
        compare(accumulate, shard_size=shard_size, reduce_dtype=torch.float16, tol=2e-3)


@ranks(4)
def test_nodes_and_sizes_that_do_not_fit():
    with pytest.raises(ValueError, match="shard_size=3 does not divide the 4 ranks"):
        start(shard_size=3)
    os.environ["GROUP_RANK"] = str(rank() // 3)
    with pytest.raises(ValueError, match="the nodes have 1 or 3"):
        start(shard_size="node")
    os.environ["GROUP_RANK"] = str(rank() % 2)
    job = compare(shard_size="node")
    assert job.opt._engine.channel.topology.groups == ((0, 2), (1, 3))


class Noisy(torch.optim.SGD):
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            param.data.add_(torch.randn_like(param) - param.grad, alpha=random.random() / 100)


@ranks(4, simulated=True)
def test_copies_start_from_the_first_rank_and_draw_alike():
    torch.manual_seed(rank())
    model = mlp()
    ShardedAdamW(model.parameters(), shard_size=2, bucket_cap_mb=0.002)
    assert_replicated(model)
    job = start(optimizer=SGD(cls=Noisy), shard_size=2)
    torch.manual_seed(rank())
    train(job, 3)
    assert_replicated(job.module)


@pytest.mark.slow
@ranks(4)
def test_join():
    results = []
    for shard_size in (2, None):
        job = start(shard_size=shard_size)
        with Join([job.opt]):
            train(job, [1, 3, 2, 1][rank()], clip)
        results.append(job.module.state_dict())
    assert_same(*results)


@cpu_only
@ranks(4)
def test_only_shards_cross_between_groups():
    job, crossed, post = (
        start(lambda: nn.Linear(7, 9000), shard_size=2, bucket_cap_mb=1),
        [],
        Link.post,
    )

    def counted(link, tag, sends=(), receives=()):
        sends = list(sends)
        crossed.extend(t.nbytes for peer, t in sends if peer // 2 != rank() // 2)
        return post(link, tag, sends, receives)

    train(job, 2)
    Link.post = counted
    train(job, 1, clip)
    ddp = 2 * 3 / 4 * sum(p.nbytes for p in job.module.parameters())
    assert ddp / 4 < sum(crossed) < ddp / 2


@ranks(4, backend=SIMULATED)
def test_the_rules_for_an_accelerator_hold():
    job, inputs = start(optimizer=ADAMW(fused=True), shard_size=2), torch.ones(5, 7)
    for _ in range(3):
        simdevice.load().reset()
        job.opt.zero_grad()
        job.model(inputs).sum().backward()
        clip(job)
        job.opt.step()
    counts = simdevice.counts()
    assert counts["syncs"] == counts["polls"] == counts["freed_in_use"] == 0
    dist.barrier()


@ranks(4)
def test_a_checkpoint_holds_each_shard_once(tmp_path):
    def state_bytes(name):
        return sum(file.stat().st_size for file in tmp_path.glob(f"{name}/*/rank-*/*.distcp"))

    os.environ["GROUP_RANK"] = str(rank() % 2)
    for name, (saving, loading) in enumerate([(None, 2), ("node", None)]):
        job = start(lambda: nn.Linear(7, 9000), shard_size=saving, bucket_cap_mb=1)
        train(job, 2)
        save_checkpoint(tmp_path / str(name), job.module, job.opt, rank())
        other = start(lambda: nn.Linear(7, 9000), shard_size=loading)
        assert load_checkpoint(tmp_path / str(name), other.module, other.opt) == rank()
        assert_same(other.opt.state_dict(), job.opt.state_dict(), 0)
        assert_same(other.module.state_dict(), job.module.state_dict(), 0)
    assert state_bytes(1) == pytest.approx(state_bytes(0), rel=0.05)
