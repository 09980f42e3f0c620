"""The model stays an ordinary model, and the optimizer leaves nothing behind."""

import copy
import gc
import os
import time
import weakref

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.harness import cpu_only, init_group, ranks, run
from tests.reference import ADAMW, SGD, Job, assert_same, batch, clip, compare, mlp, rank, train
from zero1_optim import ShardedAdamW


@pytest.mark.parametrize("partition", ["elements", "tensors"])
@ranks(3)
def test_cast_loaded_and_edited_after_the_optimizer_was_built(partition):
    def loop(job):
        job.module.double().to("cpu:0")
        torch.manual_seed(5)
        job.module.load_state_dict(mlp().state_dict())
        train(job, 2, clip)
        job.module.float().double()  # new accumulation nodes, with gradients in place
        job.backward(job.loss(3))
        job.backward(job.loss(4))
        job.opt.step()
        for param in job.module.parameters():
            param.data = param.data.clamp(-0.2, 0.2)
        average = torch.optim.swa_utils.AveragedModel(job.module)
        train(job, 2, lambda job, step: average.update_parameters(job.module))
        return average.state_dict()

    compare(loop, optimizer=ADAMW(), partition=partition)


@ranks(2)
def test_channels_last_is_kept():
    def convolutions():
        return nn.Sequential(nn.Conv2d(3, 20, 3), nn.Tanh(), nn.Conv2d(20, 4, 2))

    def loop(job):
        job.module.to(memory_format=torch.channels_last)
        for step in range(3):
            job.opt.zero_grad()
            job.backward(job.model(batch(step, 75).view(5, 3, 5, 5)).square().mean())
            job.opt.step()
        weight, moment = job.module[0].weight, job.opt.state_dict()["state"][0]["exp_avg"]
        return weight.stride(), weight.grad.stride(), weight.grad.clone(), moment.stride()

    compare(loop, convolutions, ADAMW(fused=True))


@pytest.mark.parametrize("wrap", [False, True], ids=["bare", "ddp"])
@ranks(2, backend=None)
def test_the_process_group_may_come_later(wrap):
    torch.manual_seed(rank_ := int(os.environ["TEST_RANK"]))
    model = mlp()
    optimizer = ShardedAdamW(model.parameters(), lr=0.05, eps=0.1)
    init_group()
    job = Job(True, lambda: model, wrap, {})
    job.opt = optimizer
    norms = train(job, between=clip)

    reference = Job(False, mlp, wrap, {})
    reference.opt = reference.optimizer(reference.module.parameters(), **ADAMW())
    assert_same(norms, train(reference, between=clip))
    assert_same(model.state_dict(), reference.module.state_dict())
    assert "over 2 ranks" in optimizer.summary() and rank() == rank_


def test_several_ranks_without_a_process_group_are_an_error():
    def body():
        os.environ.update(
            RANK="0", LOCAL_RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="1"
        )
        model = mlp()
        optimizer = ShardedAdamW(model.parameters())
        with pytest.raises(RuntimeError, match=r"started 2 ranks.*init_distributed\(\)"):
            model(batch(0)).sum().backward()
        del optimizer

    run(1, body, backend=None)


class ThroughData(torch.optim.SGD):
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.data -= 0.1 * param.grad


class NewData(torch.optim.SGD):
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.data = param.data - 0.1 * param.grad


@ranks(2)
def test_a_graph_whose_old_weights_are_gone_raises():
    """The plain step leaves it the old memory, but ours writes there."""
    job = compare(optimizer={"cls": NewData})
    kept = job.loss(0)
    train(job, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        kept.backward()


@cpu_only
@ranks(2)
def test_a_graph_outlives_a_step_that_autograd_misses():
    def loop(job):
        kept = job.loss(0)
        train(job, 2)
        job.backward(kept)
        return clip(job)

    compare(loop, optimizer={"cls": ThroughData})
    compare(loop, optimizer=ADAMW(fused=True))


@ranks(2)
def test_a_graph_that_a_step_made_stale_raises():
    def loop(job):
        stale = job.loss(0)
        train(job, 1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()
        train(job, 1)

    compare(loop)


@ranks(2)
def test_hooks_fire_once():
    def loop(job):
        fired = []
        acts = ("step", "state_dict", "load_state_dict")
        for event in [f"{act}_{when}" for act in acts for when in ("pre", "post")]:
            register = getattr(job.opt, f"register_{event}_hook")
            register(lambda opt, *rest, event=event: fired.append((event, opt is job.opt)))
        with register_optimizer_step_post_hook(lambda *args: fired.append(("global", True))):
            train(job, 1)
        job.opt.load_state_dict(job.opt.state_dict())
        assert len(fired) == 7
        return list(fired)

    compare(loop)


@ranks(2)
def test_state_takes_edits_and_moves_to_a_new_parameter():
    def loop(job):
        weight = job.module[2].weight
        train(job, 2)
        job.opt.state[weight]["exp_avg"].zero_()
        job.opt.state[weight]["step"].fill_(7)
        del job.opt.state[job.module[0].weight]
        train(job, 2)
        for value in (value for state in job.opt.state.values() for value in state.values()):
            value.data = value.data * 2
        train(job, 2)
        old, new = job.module[4].weight, nn.Parameter(job.module[4].weight.detach().clone())
        job.module[4].weight = job.opt.param_groups[0]["params"][4] = new
        job.opt.state[new] = job.opt.state.pop(old)
        train(job, 2)
        saved = copy.deepcopy(job.opt.state_dict())
        dist.barrier()
        job.opt.state = {} if job.sharded else type(job.opt.state)(dict)
        train(job, 2)
        return saved

    compare(loop, optimizer=ADAMW())


def resources():
    process = psutil.Process()
    return process.num_threads(), process.num_fds()


@pytest.mark.parametrize("how", ["close", "drop"])
@pytest.mark.parametrize("grad_sync", ["reduce_scatter", "all_reduce"])
@ranks(3)
def test_nothing_is_left_behind(how, grad_sync):
    job = Job(True, mlp, True, {"grad_sync": grad_sync})
    job.backward(job.loss(0))
    gc.collect()
    gc.disable()
    before = resources()
    for _ in range(3):
        job.opt = job.optimizer(job.module.parameters(), **ADAMW())
        job.opt.overlap_gather(job.module)
        train(job, 2)
        norm = job.module[0].weight.grad.norm()
        moments = [weakref.ref(s["exp_avg"]) for s in job.opt.local_state().values()]
        if how == "close":
            job.opt.close()
            assert_same(job.module[0].weight.grad.norm(), norm)
            with pytest.raises(RuntimeError, match="has been closed"):
                job.opt.step()
        else:
            job.opt = None
            job.backward(job.loss(0))  # which shows that all ranks have dropped it
            job.module.zero_grad()
    if how == "drop" and not job.module[0].weight.is_cpu:  # its communicator stays for the next
        job.optimizer(job.module.parameters(), **ADAMW()).close()
    deadline = time.monotonic() + 10
    while resources() != before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert resources() == before
    assert moments and not any(moment() is not None for moment in moments)
    assert not any(p._post_accumulate_grad_hooks for p in job.module.parameters())
    assert not any(m._forward_pre_hooks or m._forward_hooks for m in job.model.modules())
    assert len(nn.modules.module._global_module_registration_hooks) == 1  # for the process
    job.module.double()
    dist.barrier()  # a peer that exits closes sockets here


@ranks(2)
def test_a_copy_of_model_and_optimizer_trains_on():
    def loop(job):
        train(job, 2)
        if rank() == 0:
            copy.deepcopy(job.opt)
        job.module, job.opt = copy.deepcopy((job.module, job.opt))
        job.model, job._averaged = job.module, [job.opt]
        train(job, 2, clip)

    compare(loop, optimizer=ADAMW())


def test_the_number_of_threads_does_not_depend_on_the_world_size():
    def added_threads():
        before = resources()[0]
        job = compare()
        added = resources()[0] - before
        job.opt.close()
        return added

    assert len({*run(2, added_threads), *run(4, added_threads)}) == 1


@pytest.mark.parametrize("successor", ["sharded", "ddp"])
@ranks(2)
def test_an_optimizer_in_a_reference_cycle_goes_on_all_ranks_together(successor):
    gc.disable()
    job = Job(True, mlp, False, {})
    job.opt = job.optimizer(job.module.parameters(), **SGD())
    train(job, 1)
    job.opt.cycle, old, job.opt = job.opt, weakref.ref(job.opt), None
    if rank() == 0:
        gc.collect()
    if successor == "ddp":
        job.model = DistributedDataParallel(job.module)
        job.opt = torch.optim.SGD(job.module.parameters())
    else:
        job.opt = job.optimizer(job.module[4].parameters(), **SGD())
    train(job, 2)
    assert old() is None
