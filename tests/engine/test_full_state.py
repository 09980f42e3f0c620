"""``full_state()``, and the ways in which loops move, free and reset the state."""

import collections
import copy
import io
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.harness import cpu_only, ranks
from tests.reference import ADAMW, SGD, Job, assert_same, batch, compare, mlp, rank, train, whole
from zero1_optim import ShardedOptimizer


def moments(job):
    return [v for entry in job.opt.state.values() for v in entry.values() if v.dim()]


@ranks(1, 3, simulated=True)
def test_rows_are_reset_and_norms_logged():
    warnings.simplefilter("error", UserWarning)

    def loop(job):
        train(job, 2)
        with whole(job):
            seen = [copy.deepcopy(job.opt.state[p]) for p in job.module.parameters()]
            seen += [job.opt.state[p]["exp_avg"].norm() for p in job.module.parameters()]
            job.opt.state[job.module[0].weight]["exp_avg"][:20] = 0
            del job.opt.state[job.module[2].bias]
            entry = job.opt.state[job.module[2].weight]
            entry["exp_avg"] = entry["exp_avg"].flip(0)
            seen.append(copy.deepcopy(job.opt.state_dict()["state"]))
        train(job, 2)
        return seen

    for options in ({}, {"partition": "tensors"}, {"bucket_cap_mb": 1}):
        compare(loop, optimizer=ADAMW(), **options)


@ranks(2)
def test_only_the_given_parameters_are_gathered():
    job = compare(optimizer=ADAMW())
    first, second = job.module[0].weight, job.module[2].weight
    expected = job.opt.state_dict()
    with job.opt.full_state(first):
        assert type(job.opt.state[first]["exp_avg"]) is torch.Tensor
        assert type(job.opt.state[second]["exp_avg"]) is not torch.Tensor
        if rank() == 0:
            assert_same(job.opt.state_dict(), expected, 0)
    assert type(job.opt.state[first]["exp_avg"]) is not torch.Tensor
    with pytest.raises(ValueError, match="item 0 given to full_state"):
        job.opt.full_state([torch.ones(1)]).__enter__()
    assert_same(job.opt.state_dict(), expected, 0)


@ranks(2)
def test_an_exception_on_one_rank_leaves_the_state_usable():
    def loop(job):
        train(job, 2)
        try:
            with whole(job):
                job.opt.state[job.module[0].weight]["exp_avg"][3] = 1
                if rank() == 1:
                    raise KeyError
        except KeyError:
            pass
        train(job, 2)

    compare(loop, optimizer=ADAMW())


@ranks(2)
def test_a_parameter_grows_with_its_state():
    def loop(job):
        weight = job.module.weight
        for step in range(4):
            if step == 2:
                with whole(job):
                    weight.data = torch.cat([weight.data, weight.data[:5]])
                    buffer = job.opt.state[weight]["momentum_buffer"]
                    job.opt.state[weight]["momentum_buffer"] = torch.cat([buffer, buffer[:5]])
            job.backward(job.module(batch(step)).square().mean())
            job.opt.step()
            job.opt.zero_grad()

    compare(loop, lambda: nn.Linear(7, 40, bias=False))


@ranks(2)
def test_elementwise_edits_and_moves_are_silent():
    warnings.simplefilter("error", UserWarning)

    def between(job, step):
        for entry in job.opt.state.values():
            for key, value in entry.items():
                if value.dim():
                    value.mul_(0.5)
                    value[value > 0.01] = 0.01
                    value[:] = value.clamp(min=-0.01)
                    value.data = value.data.cpu().to(value.device)
                    entry[key] = value.cpu().clone().to(value.device) if step % 2 else value

    job = compare(lambda job: train(job, between=between), optimizer=ADAMW())
    file = io.BytesIO()
    torch.save([moments(job), copy.deepcopy(moments(job))], file)
    file.seek(0)
    assert {type(v) for v in sum(torch.load(file, weights_only=True), [])} == {torch.Tensor}


@cpu_only
@ranks(2)
def test_storage_is_freed_and_refilled():
    def loop(job):
        train(job, 2)
        held = moments(job)
        for _ in range(2):
            parked = [tensor.clone() for tensor in held]
            for tensor in held:
                tensor.untyped_storage().resize_(0)
            for tensor, values in zip(held, parked):
                tensor.untyped_storage().resize_(values.nbytes)
                tensor.copy_(values)
            train(job, 2)

    compare(loop, optimizer=ADAMW(), bucket_cap_mb=1)


@ranks(2)
def test_all_ranks_save_after_edits_that_only_the_owner_sees():
    """Each rank has made more edits than its peer to one of two optimizers."""
    params = [nn.Parameter(torch.ones(size)) for size in (90, 80, 70, 60)]
    optimizers = [
        ShardedOptimizer(torch.optim.AdamW, pair, partition="tensors")
        for pair in (params[:2], params[2:])
    ]
    for between in (dist.barrier, lambda: sum(map(torch.sum, params)).backward()):
        sum(map(torch.sum, params)).backward()
        for optimizer in optimizers:
            optimizer.step()
        dist.barrier()
        dist.barrier()
        optimizers[0].state.pop(params[0], None)
        optimizers[1].state.pop(params[3], None)
        between()
        assert [[*optimizer.state_dict()["state"]] for optimizer in optimizers] == [[1], [0]]


@ranks(2)
def test_state_that_the_loop_replaces_is_freed():
    for master_dtype in (None, torch.float64):
        for partition in ("elements", "tensors"):
            job = Job(True, mlp, False, {"master_dtype": master_dtype, "partition": partition})
            job.opt = job.optimizer(job.module.parameters(), **SGD())
            for _ in range(2):
                train(job, 2)
                held = (v for entry in job.opt.local_state().values() for v in entry.values())
                old = [weakref.ref(tensor.untyped_storage()) for tensor in held]
                for entry in job.opt.state.values():
                    entry.update({key: value * 1 for key, value in entry.items()})
                train(job, 1)
                assert old and not any(storage() is not None for storage in old)


@ranks(1, 2)
def test_a_whole_state_is_saved_with_its_parameters_strides():
    conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last).bfloat16()
    options = {"master_dtype": torch.float32, "shard_size": 1}
    optimizer = ShardedOptimizer(torch.optim.AdamW, conv.parameters(), **options)
    conv.weight.sum().backward()
    optimizer.step()
    assert optimizer.state_dict()["state"][0]["exp_avg"].stride() == conv.weight.stride()


@ranks(1, 2)
def test_state_is_reset_through_setstate():
    def loop(job):
        train(job, 2)
        job.opt.__setstate__({"state": collections.defaultdict(dict)})
        train(job, 2)

    compare(loop, optimizer=ADAMW())


@ranks(2)
def test_what_is_computed_from_a_step_count_is_a_plain_tensor():
    """torch.compile would not trace a subclass."""
    job = compare(optimizer=ADAMW())
    step = next(filter(None, job.opt.state.values()))["step"]
    assert type(torch.clamp(step / 10, max=1)) is torch.Tensor


@ranks(2)
def test_state_is_read_in_inference_mode():
    job = compare(optimizer=ADAMW())
    with torch.inference_mode():
        for tensor in moments(job):
            assert (tensor.abs().add_(1) >= 1).all()
    train(job, 1)
