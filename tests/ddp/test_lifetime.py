"""We average when DDP would have, whatever becomes of the optimizer meanwhile."""

import copy
import gc
import signal
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.harness import cpu_only, ranks
from tests.reference import ADAMW, SGD, Job, assert_same, batch, clip, compare, mlp, rank, train
from zero1_optim.gradients import averager
from zero1_optim.state import stand_in
from zero1_optim.update.overlap import guard


@pytest.mark.parametrize("outer_reaches_a_parameter", [False, True])
@ranks(2, simulated=True)
def test_backward_passes_inside_a_hook(outer_reaches_a_parameter):
    """As the cached losses of sentence-transformers run them, with checkpointed layers too."""

    class Recomputed(nn.Sequential):
        def forward(self, inputs):
            return checkpoint(self[1], self[0](inputs), use_reentrant=True)

    def loop(job):
        @torch.enable_grad()
        def replay(_):
            with job.model.no_sync():
                job.loss(9).backward()
            job.loss(8).backward()
            clip(job)

        for _ in range(3):
            first = torch.zeros((), requires_grad=True).clone()
            first.register_hook(replay)
            if outer_reaches_a_parameter:
                job.module[0].bias.sum().mul(first + 1 + rank()).backward()
            else:
                first.backward()
            job.opt.step()
            job.opt.zero_grad()

    compare(loop, wrap=True)
    compare(loop, lambda: Recomputed(nn.Linear(7, 7), mlp()), wrap=True)


def plain_from_now(job):
    job.opt = torch.optim.SGD(job.module.parameters(), lr=0.1, momentum=0.5)


@pytest.mark.parametrize("how", ["dropped", "closed", "collected on one rank"])
@ranks(2, simulated=True)
def test_a_plain_optimizer_takes_over_between_forward_and_backward(how):
    def loop(job):
        train(job, 2)
        job.opt.zero_grad()
        loss = job.loss(5)
        if job.sharded and how == "closed":
            job.opt.close()
        job.opt.cycle = job.opt if how == "collected on one rank" else None
        plain_from_now(job)
        if rank() == 0:
            gc.collect()
        loss.backward()
        clip(job)
        job.opt.step()
        train(job, 2, clip)
        gc.collect()
        train(job, 2, clip)
        assert type(job.model.reducer) is dist.Reducer

    gc.disable()
    compare(loop, wrap=True)


@pytest.mark.parametrize("wrap", [False, True], ids=["bare", "ddp"])
@ranks(2, simulated=True)
def test_gradients_outlive_their_optimizer(wrap):
    def loop(job):
        train(job, 2)
        job.backward(job.loss(5))
        plain_from_now(job)
        time.sleep(0.05 * rank())
        clip(job)
        job.opt.step()

    compare(loop, wrap=wrap)


def is_freed(references):
    deadline = time.monotonic() + 10
    while any(reference() is not None for reference in references):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


@pytest.mark.parametrize("wrap", [False, True], ids=["bare", "ddp"])
@ranks(2)
def test_a_dropped_optimizer_frees_its_state_and_does_not_keep_the_model(wrap):
    job = Job(True, mlp, wrap, {})
    job.opt = job.optimizer(job.module.parameters(), **ADAMW())
    train(job, 2)
    state = [weakref.ref(entry["exp_avg"]) for entry in job.opt.local_state().values()]
    params = list(map(weakref.ref, job.module.parameters()))
    job.opt = None
    assert state and is_freed(state)
    assert job.module[0].weight.grad.abs().sum() > 0
    dist.barrier()
    del job
    deadline = time.monotonic() + 10
    while any(param() is not None for param in params):
        assert time.monotonic() < deadline
        gc.collect()


@ranks(2)
def test_the_model_is_cast_after_its_optimizer_was_dropped():
    job = Job(True, mlp, True, {})
    job.opt = job.optimizer(job.module.parameters(), **SGD())
    train(job, 2)
    job.opt = None
    job.module.double().zero_grad()
    job.model(batch(0).double()).sum().backward()
    dist.all_reduce(total := job.module[0].bias.grad.clone())
    torch.testing.assert_close(total, 2 * job.module[0].bias.grad)


@cpu_only
@ranks(2)
def test_a_time_out_of_the_users_own_reaches_the_loop():
    def alarm(*_):
        raise TimeoutError("watchdog")

    job = compare()
    job.backward(job.loss(0))
    signal.signal(signal.SIGALRM, alarm)
    if rank() == 0:
        signal.setitimer(signal.ITIMER_REAL, 0.15)
        with pytest.raises(TimeoutError, match="watchdog"):
            job.opt.step()
    dist.barrier()


@pytest.mark.parametrize("wrap", [False, True])
@ranks(2)
def test_an_optimizer_may_be_collected_on_a_thread_that_a_locks_holder_waits_for(wrap):
    gc.disable()
    job = Job(True, mlp, wrap, {})
    job.opt = job.optimizer(job.module.parameters(), **SGD())
    job.opt.overlap_gather(job.module)
    train(job, 3)
    kept, optimizer = job.opt.state_dict(), weakref.ref(job.opt)
    expected = copy.deepcopy(kept["state"][0])
    job.opt.cycle, job.opt = job.opt, None
    collector = threading.Thread(target=gc.collect)
    with stand_in.LOCK, averager.lock, guard._LOCK:
        collector.start()
        collector.join(20)
        assert not collector.is_alive() and optimizer() is None
    assert_same(kept["state"][0], expected)
