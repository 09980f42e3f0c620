"""What can hang on NCCL though not on CPU ranks, as jobs for the simulated device and for GPUs.

The tests run them, and so does ``python -m benchmarks.gpu_check``.
"""

import contextlib
import functools
import io
import os
import re
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.nn.parallel import DistributedDataParallel

from tests import simdevice
from tests.harness import launch, report
from tests.reference import ADAMW, SGD, Job, assert_same, batch, compare, mlp, rank, size, train
from zero1_optim.comm import monitor, watchdog
from zero1_optim.gradients.round import Round


@dataclass(frozen=True)
class Scenario:
    """One job. Rank 1 is the one that a fault strikes."""

    body: Callable[[], object]
    error: str | None = None  # with which all other ranks must end, if any
    dies: bool = True  # in that case; else rank 1 stays, and has to be killed
    size: int = 2
    on_device: bool = True  # whether new tensors go to the accelerator by default

    def run(self, backend, timeout=60):
        """Returns the ranks' values, or raises an AssertionError with their output."""
        main = functools.partial(self._main, backend)
        grace = timeout if self.error and self.dies else 3
        outcomes = launch(self.size, main, backend=backend, timeout=timeout, grace=grace)
        if self.error is None:
            assert not any(outcome.exit_code for outcome in outcomes), report(outcomes)
        for outcome in outcomes[:1] + outcomes[2:] if self.error else ():
            ended = outcome.exit_code and not outcome.hung
            assert ended and re.search(self.error, outcome.output), report(outcomes)
        return [outcome.value for outcome in outcomes]

    def _main(self, backend):
        if backend is not None:
            torch.set_default_device(device() if self.on_device else None)
        return self.body()


def simulated():
    return simdevice.COLLECTIVES in dist.get_backend()


def device():
    if simulated():
        return torch.device(simdevice.DEVICE, 0)
    return torch.device("cuda", torch.cuda.current_device())


def synchronize():
    torch.get_device_module(device()).synchronize()


def everyones(value):
    dist.all_gather_object(values := [None] * size(), value)
    return values


def with_buffer(model):
    model.register_buffer("seen", torch.zeros(3))
    return model


# A save on one rank.


def save_on_rank_0():
    """The peer runs ahead into DDP's broadcast of the buffers, and on a GPU fills its queue."""

    def deep():
        kernels = (nn.ReLU() for _ in range(0 if simulated() else 2000))
        return with_buffer(nn.Sequential(mlp(), *kernels))

    def lock_driver(on):
        if simulated():
            simdevice.load().lock_driver_while_waiting(on)

    def save(job):
        time.sleep(0.1)
        torch.save(job.opt.state_dict()["state"], file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")

    def loop(job):
        lock_driver(True)
        saved = [(train(job, 1), None if rank() else save(job)) for _ in range(3)]
        train(job, 1)
        lock_driver(False)  # the comparison has collectives of its own
        return saved

    monitor._STALL_SECONDS = 5
    for grad_sync in ("auto", "external"):
        compare(loop, deep, ADAMW(), wrap=True, grad_sync=grad_sync, bucket_cap_mb=0.1, tol=1e-5)


# Join.


class Counter(Joinable, JoinHook):
    """Another library's joinable, with two collectives in each iteration."""

    join_device = property(lambda self: device())
    join_process_group = property(lambda self: dist.group.WORLD)

    def __init__(self):
        super().__init__()

    def count(self):
        for _ in range(2):
            Join.notify_join_context(self)
            dist.all_reduce(torch.ones(1))

    def join_hook(self, **kwargs):
        return self

    def main_hook(self):
        for _ in range(2):
            dist.all_reduce(torch.zeros(1))


def _uneven(sharded, wrap, models, optimizers_each, counters=0):
    """Each iteration trains the models one after the other, as a GAN's does."""
    jobs = [
        Job(sharded, lambda: with_buffer(mlp()) if wrap else mlp(), wrap or not sharded, {})
        for _ in range(models)
    ]
    for job in jobs:  # without state, of which a plain optimizer that has run out misses some
        job.options = {"bucket_cap_mb": 0.002}
        params = list(job.module.parameters())
        parts = (params[start::optimizers_each] for start in range(optimizers_each))
        job.opt = [job.optimizer(part, **SGD(momentum=0)) for part in parts]
    others = [Counter() for _ in range(counters)]
    joinables = [job.model for job in jobs if job.wrapped] + others
    joinables += [optimizer for job in jobs for optimizer in job.opt if sharded]
    for epoch in range(2):
        if simulated():
            simdevice.load().reset()
        with Join(joinables):
            for step in range(1 + 2 * ((rank() + epoch) % size())):
                for job in jobs:
                    job.module.zero_grad()
                    job.loss(step).backward()
                    for optimizer in job.opt:
                        optimizer.step()
                for other in others:
                    other.count()
        if sharded and simulated():
            logs = everyones(simdevice.load().log())
            assert all(log == logs[0] for log in logs), logs
    return [job.module.state_dict() for job in jobs]


def uneven_inputs():
    for setup in [(True, 1, 1), (False, 1, 2), (True, 2, 1), (True, 1, 1, 1)]:
        expected = _uneven(False, *setup)
        assert_same(_uneven(True, *setup), expected, 1e-5)


# A rank that is lost.


def _before_a_fault(**options):
    job = Job(True, mlp, True, options)
    job.opt = job.optimizer(job.module.parameters(), **ADAMW())
    train(job, 2)
    synchronize()
    dist.barrier()
    if simulated():
        simdevice.load().hang_like_nccl()
        watchdog._BEAT_SECONDS, watchdog._STUCK_SECONDS = 0.1, 1.0
    return job


def _die():
    """Once the peers have launched what it will never answer."""
    time.sleep(0.3)
    os.kill(os.getpid(), signal.SIGKILL)


def death_while_the_peers_wait_for_the_device():
    job = _before_a_fault()
    if rank() == 1:
        _die()
    dist.all_reduce(loss := job.loss(0).detach())
    loss.item()
    os._exit(0)  # an abort would let the loop go on with garbage


def silence_while_the_peers_wait_for_the_device():
    job = _before_a_fault(timeout=timedelta(seconds=3 if simulated() else 10))
    if rank() == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    dist.all_reduce(loss := job.loss(0).detach())
    loss.item()
    os._exit(0)


def death_with_collectives_pending(cleans_up):
    job = _before_a_fault()
    if rank() == 1:
        _die()
    with pytest.raises(RuntimeError) if cleans_up else contextlib.nullcontext() as caught:
        dist.all_reduce(torch.ones(1), async_op=True)
        job.opt.step()
    synchronize()  # as a framework's teardown does
    raise RuntimeError(f"after the teardown: {caught.value}")


# A backward pass that raises.


def run_out_of_memory(*ignored):
    if simulated():
        raise torch.OutOfMemoryError("out of memory")
    torch.empty(1 << 45, dtype=torch.uint8, device=device())


@contextlib.contextmanager
def failing_at(layer):
    """Backward passes raise once they have come back to the output of a layer."""
    with layer.register_forward_hook(lambda m, x, y: y.register_hook(run_out_of_memory) and None):
        yield


def out_of_memory():
    """The ranks get unequally far. The handler runs a collective before it clears anything."""

    def in_a_layer(job):
        return failing_at(job.module[3 * (rank() % 2)])

    @contextlib.contextmanager
    def in_our_hook(job):
        pack, calls = Round.pack, iter(range(1 + 2 * (rank() % 2), -100, -1))
        Round.pack = lambda *args: pack(*args) if next(calls) else run_out_of_memory()
        yield
        Round.pack = pack

    def loop(job, wrap):
        if job.sharded and wrap:  # DDP itself would not survive
            job.model = DistributedDataParallel(job.module)
        for fault in (in_a_layer, in_our_hook, in_a_layer):
            if job.sharded:
                job.module.zero_grad()
                with fault(job), pytest.raises(torch.OutOfMemoryError):
                    job.model(batch(0)).sum().backward()
                synchronize()  # as empty_cache() does
                dist.all_reduce(failures := torch.ones(1))
                assert failures.item() == size()
            train(job, 2)

    if simulated():
        simdevice.load().hang_like_nccl()
    for wrap in (False, True):
        compare(functools.partial(loop, wrap=wrap), tol=1e-5)


_DEAD = "rank 1 has crashed, was killed or cannot be reached"
SCENARIOS = {
    "save-on-rank-0": Scenario(save_on_rank_0),
    "join": Scenario(uneven_inputs),
    "out-of-memory": Scenario(out_of_memory),
    "death-in-a-collective": Scenario(death_while_the_peers_wait_for_the_device, _DEAD),
    "death-then-exit": Scenario(functools.partial(death_with_collectives_pending, False), _DEAD),
    "death-then-teardown": Scenario(
        functools.partial(death_with_collectives_pending, True), f"after the teardown: {_DEAD}"
    ),
    "silence-in-a-collective": Scenario(
        silence_while_the_peers_wait_for_the_device,
        r"rank 1 has not answered for \d+ s",
        dies=False,
    ),
}
