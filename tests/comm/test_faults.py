"""Mistakes and faults end in an error on every live rank, which says who did what."""

import copy
import os
import re
import signal
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.harness import cpu_only, launch, ranks, report
from tests.reference import ADAMW, SGD, Job, mlp, rank, train
from zero1_optim import ShardedAdamW, ShardedOptimizer
from zero1_optim.comm import monitor
from zero1_optim.comm.control import Operation
from zero1_optim.comm.host_copier import HostCopier


def start(wrap=False, **options):
    job = Job(True, mlp, wrap, options)
    job.opt = job.optimizer(job.module.parameters(), **ADAMW())
    train(job, 2)
    return job


def expect(size, body, message, speakers):
    """No rank hangs, and each of ``speakers`` fails with the message."""
    outcomes = launch(size, body, timeout=40)
    assert not any(outcome.hung for outcome in outcomes), report(outcomes)
    for speaker in speakers:
        assert outcomes[speaker].exit_code == 1, report(outcomes)
        assert re.search(message, outcomes[speaker].output), report(outcomes)
    return outcomes


@ranks(3)
def test_ranks_that_build_different_things():
    odd = rank() == 2
    twins = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    params = list(twins.parameters())
    for build, message in [
        (
            lambda: ShardedAdamW(nn.Linear(37, 40 if odd else 29).parameters()),
            r"parameter 0 has shape \(40, 37\) on rank 2 but shape \(29, 37\) on rank 0",
        ),
        (lambda: ShardedAdamW(params[: 2 - odd]), "has 1 parameters .* on rank 2 but 2 parameters"),
        (lambda: ShardedAdamW(params[:: 1 - 2 * odd]), "is '1.weight' on rank 2 but '0.weight'"),
        (lambda: ShardedAdamW([params[odd]]), "is '1.weight' on rank 2 but '0.weight'"),
        (
            lambda: ShardedAdamW(mlp().to(torch.float64 if odd else torch.float32).parameters()),
            r"has torch.float64 on \w+ 0 on rank 2 but torch.float32",
        ),
        (
            lambda: ShardedOptimizer(torch.optim.Adam if odd else torch.optim.AdamW, params),
            "the optimizer class is Adam on rank 2 but AdamW on rank 0",
        ),
        (lambda: ShardedAdamW(params, bucket_cap_mb=1 + odd), "bucket_cap_mb is 2.0 on rank 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            build()
    start()


@pytest.mark.parametrize("wrap", [False, True], ids=["bare", "ddp"])
@pytest.mark.parametrize("mistake", ["skips", "repeats", "leaves"])
def test_a_rank_out_of_step(mistake, wrap):
    def body():
        job = start(wrap)
        if rank() == 1:
            if mistake == "leaves":
                return
            job.backward(job.loss(0)) if mistake == "skips" else job.opt.step()
        train(job, 2)

    message = {
        "skips": r"after 2 steps: ranks 0, 2 in step\(\); rank 1 in a backward pass",
        "repeats": r"ranks 0, 2 in a backward pass; rank 1 in step\(\)",
        "leaves": "ranks 0, 2 in a backward pass; rank 1 in the exit of the process",
    }[mistake]
    expect(3, body, message, [0, 2] if mistake == "leaves" else [0, 1, 2])


def test_a_rank_that_leaves_for_a_barrier():
    def body():
        job = start()
        if rank() != 1:
            train(job, 1)
        dist.barrier()

    message = r"is in a backward pass, while rank 1 waits for it in torch.distributed's barrier"
    expect(3, body, message, [0, 1, 2])


@pytest.mark.parametrize("fault", ["raises", "exits", "is killed"])
def test_a_rank_that_dies(fault):
    def body():
        job = start()
        if rank() == 1:
            if fault == "is killed":
                os.kill(os.getpid(), signal.SIGKILL)
            sys.exit(1) if fault == "exits" else 1 / 0
        train(job, 2)

    message = "rank 1 has crashed, was killed or cannot be reached"
    if sys.version_info >= (3, 13) and fault != "is killed":  # whose exit handlers see no error
        message = "rank 1 in the exit of the process. If a rank has ended with an error"
    outcomes = expect(4, body, message, [0, 2, 3])
    assert ("ZeroDivisionError" in outcomes[1].output) == (fault == "raises")


def test_an_error_inside_one_ranks_update_reaches_the_others():
    class Faulty(torch.optim.Optimizer):
        def __init__(self, params, **defaults):
            super().__init__(params, defaults)

        def step(self, closure=None):
            if rank() == 1 and self.param_groups[0]["lr"] == 0.5:
                raise OverflowError("too large")

    def body():
        job = Job(True, mlp, False, {})
        job.opt = job.optimizer(job.module.parameters(), **SGD(cls=Faulty))
        job.opt.param_groups[0]["lr"] = 0.5
        try:
            train(job, 2)
        except OverflowError:
            time.sleep(3)  # alive, so only a message can tell the others

    expect(2, body, r"rank 1 failed during step\(\) with OverflowError: too large", [0])


@pytest.mark.parametrize("frozen", [False, True], ids=["busy", "stopped"])
def test_a_rank_that_stalls(frozen):
    def body():
        job = start(timeout=timedelta(seconds=3))
        job.backward(job.loss(0))
        if rank() == 2:
            if frozen:
                os.system(f"(sleep 6; kill -CONT {os.getpid()}) &")
                os.kill(os.getpid(), signal.SIGSTOP)
            else:
                time.sleep(6)
        job.opt.step()

    finding = "Not answering" if frozen else "Alive but busy elsewhere"
    expect(3, body, rf"waited 3 s for the other ranks during step\(\). {finding}: rank 2\.", [0, 1])


def test_an_answer_that_stalls():
    def body():
        HostCopier.chunks = lambda self, tensor: time.sleep(5) or ()  # as CUDA's lock does
        job = start()
        monitor._STALL_SECONDS = 0.5
        if rank() == 0:
            copy.deepcopy(job.opt.state_dict())
        time.sleep(2)

    message = r"rank 1 began to send its optimizer state to rank 0 .* dist\.barrier\(\)"
    expect(2, body, "RuntimeError: " + message, [0])


def test_a_rank_that_never_builds_the_optimizer():
    def body():
        if rank() == 0:
            start(timeout=timedelta(seconds=1))
        time.sleep(3)

    expect(2, body, "Every rank of the process group must build.*GLOO_SOCKET_IFNAME", [0])


@pytest.mark.slow
@cpu_only
@ranks(3)
def test_uneven_use_of_the_users_group_raises_no_false_alarm():
    pair = dist.new_group([0, 2])
    job = start()
    ShardedAdamW(mlp().parameters(), timeout=timedelta(seconds=2)).close()
    dist.monitored_barrier()  # rank 0 sends and receives more than the others
    if rank() != 1:
        time.sleep(3.25 * rank())  # longer than a deadlock takes to be reported
        dist.all_reduce(torch.ones(1), group=pair)
    train(job, 1)
    dist.monitored_barrier()
    if rank() == 0:  # the others have finished
        time.sleep(2.5)
        assert job.opt.state_dict()["state"][0]["step"] == 3


def test_an_exit_in_the_middle_of_a_handshake_aborts_nothing():
    """As when Ctrl-C is swallowed, which torch.multiprocessing does."""

    def body():
        optimizer = ShardedOptimizer(torch.optim.SGD, mlp().parameters())
        if rank() == 0:
            optimizer._engine.channel.control.start_handshake(Operation.BACKWARD)
        optimizer._engine.channel.context._linger()

    outcomes = launch(2, body, backend="gloo")
    assert [outcome.exit_code for outcome in outcomes] == [0, 0], report(outcomes)
    assert "rank 0 in a backward pass; rank 1 in the exit" in outcomes[1].output
