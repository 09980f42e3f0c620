"""Uneven inputs and subgroups."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from tests.harness import ranks
from tests.reference import (
    ADAMW,
    SGD,
    TINY_BUCKETS,
    Job,
    assert_replicated,
    assert_same,
    clip,
    compare,
    mlp,
    rank,
    train,
)

INPUTS = [2, 8, 5]  # rank 0 runs out first, and rank 2 in the middle of an accumulation


def uneven(job, joinables, **join_options):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(job.opt, 0.7)
    with Join(joinables, **join_options):
        for index in range(INPUTS[rank()]):
            if index % 4 == 0:
                with job.no_sync():
                    job.loss(index).backward()
            else:
                job.loss(index).backward()
            if index % 2:
                clip(job)
                if index == 5:
                    job.module[0].weight.grad.clamp_(-0.001, 0.001)
                job.opt.step()
                job.opt.zero_grad()
                scheduler.step()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("divide_by_all", [True, False])
@ranks(3)
def test_join_gives_what_ddp_under_join_gives(divide_by_all):
    options = {"divide_by_initial_world_size": divide_by_all}
    reference = Job(False, mlp, True, {})
    reference.opt = reference.optimizer(reference.module.parameters(), **ADAMW())
    uneven(reference, [reference.model], **options)
    for wrap, grad_sync, partition, overlap in [
        (False, "auto", "elements", False),
        (False, "auto", "elements", True),
        (False, "all_reduce", "tensors", False),
        (True, "auto", "elements", False),
        (True, "reduce_scatter", "tensors", False),
    ]:
        print(wrap, grad_sync, overlap)
        job = Job(
            True,
            mlp,
            wrap,
            {"grad_sync": grad_sync, "partition": partition, "bucket_cap_mb": TINY_BUCKETS},
        )
        job.opt = job.optimizer(job.module.parameters(), **ADAMW())
        if overlap:  # which a rank that has run out does without
            job.opt.overlap_gather(job.model)
        uneven(job, [job.model, job.opt] if wrap else [job.opt], **options)
        assert_same(job.module.state_dict(), reference.module.state_dict())
        job.opt.param_groups[0]["lr"] = 0.01  # the schedulers have taken different numbers of steps
        train(job, 1)
        assert_replicated(job.module)


@ranks(2)
def test_join_with_two_optimizers_twice():
    results = []
    for sharded in (False, True):
        job = Job(sharded, mlp, not sharded, {})
        optimizers = [
            job.optimizer(part.parameters(), **SGD(momentum=0))
            for part in (job.module[:1], job.module[1:])
        ]
        for epoch in range(2):
            with Join(optimizers if sharded else [job.model]):
                for step in range(1 + 2 * ((rank() + epoch) % 2)):
                    job.module.zero_grad()
                    job.loss(step).backward()
                    for optimizer in optimizers:
                        optimizer.step()
        results.append(job.module.state_dict())
    assert_same(*results)


@ranks(2)
def test_the_model_must_come_first():
    job = Job(True, mlp, False, {})
    job.opt = job.optimizer(job.module.parameters(), **SGD())
    job.model = DistributedDataParallel(job.module)
    with pytest.raises(ValueError, match="list the model first"), Join([job.opt, job.model]):
        train(job, 1)


@ranks(4)
def test_subgroups_with_only_their_members_calling():
    odd, trio = dist.new_group([1, 3]), dist.new_group([0, 2, 3])
    if rank() in (1, 3):
        compare(process_group=odd)
    if rank() != 1:
        compare(lambda job: train(job, between=clip), process_group=trio, grad_sync="all_reduce")
    else:
        with pytest.raises(ValueError, match="on the group's members only"):
            compare(process_group=trio)
