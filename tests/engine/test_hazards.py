"""What could hang on NCCL, on the simulated device. test_gpu.py runs the same scenarios on GPUs."""

import dataclasses
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests import hazards, simdevice
from tests.harness import SIMULATED, ranks
from tests.reference import ADAMW, SGD, Job, compare, mlp, rank, train
from zero1_optim import ShardedAdamW, _torch
from zero1_optim.comm import watchdog
from zero1_optim.gradients.round import Round

SLOW = ("death-then-exit", "death-then-teardown", "silence-in-a-collective")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in hazards.SCENARIOS]
)
def test_on_two_ranks(name):
    hazards.SCENARIOS[name].run(SIMULATED, timeout=30)


@pytest.mark.slow
@pytest.mark.parametrize("name", hazards.SCENARIOS)
def test_on_five_ranks_of_which_not_all_are_neighbours(name):
    dataclasses.replace(hazards.SCENARIOS[name], size=5).run(SIMULATED)


def start(**options):
    job = Job(True, mlp, False, {"bucket_cap_mb": 0.002, **options})
    job.opt = job.optimizer(job.module.parameters(), **ADAMW())
    train(job, 1)
    return job


def fail_backward(job, layer=0):
    job.module.zero_grad()
    with hazards.failing_at(job.module[layer]), pytest.raises(torch.OutOfMemoryError):
        job.loss(0).sum().backward()


@pytest.mark.slow
@ranks(2, backend=SIMULATED)
def test_a_rank_that_works_on_alone_is_left_in_peace():
    watchdog._BEAT_SECONDS, watchdog._STUCK_SECONDS = 0.05, 0.2
    job = start()
    dist.barrier()
    if rank() == 1:
        os._exit(0)
    simdevice.load().hang_like_nccl()
    simdevice.load().reset()
    time.sleep(1)
    assert simdevice.counts()["syncs"]  # the watchdog has looked
    assert job.opt._engine.channel.monitor.failure is None


@ranks(2, backend=SIMULATED)
def test_zeros_that_find_no_memory_at_first_are_sent_later():
    def loop(job):
        train(job, 1)
        if job.sharded:
            pack = Round.pack

            def refusing(round_, *args):
                return (
                    pack(round_, *args)
                    if round_.ours or not rank()
                    else hazards.run_out_of_memory()
                )

            Round.pack = refusing
            fail_backward(job, 3 * rank())
            Round.pack = pack
        train(job, 2)

    compare(loop)


@ranks(2, backend=SIMULATED)
def test_a_model_can_move_after_a_failed_pass_and_its_gradients_stay_lost():
    def loop(job):
        train(job, 1)
        if job.sharded:
            fail_backward(job)
        job.module.double()
        if job.sharded:
            with pytest.raises(RuntimeError, match=r"call zero_grad\(\)"):
                job.module[2].weight.grad.sum()
            with pytest.raises(RuntimeError, match="incompatible"):
                torch.zeros(1).data = job.module[2].weight.grad
        job.opt.zero_grad(set_to_none=False)
        job.backward(job.loss(0))
        job.opt.step()

    job = compare(loop, optimizer=SGD(momentum=0))
    fail_backward(job)
    job.module.cpu()
    with pytest.raises(RuntimeError, match=r"call zero_grad\(\)"):
        job.opt.step()


@pytest.mark.slow
def test_a_teardown_that_cannot_fetch_leaves_the_users_error_on_top():
    def body():
        job = start()
        try:
            raise ValueError("the user's")
        except ValueError:
            if rank() == 0:
                time.sleep(1)  # the peer has gone
                job.module.cpu()
            raise

    hazards.Scenario(body, r"\ATraceback(?s:(?!During handling).)*ValueError: the user's\n\Z").run(
        SIMULATED
    )


@ranks(2, backend=SIMULATED)
def test_the_warm_up_reaches_the_size_of_a_bucket_and_is_not_repeated():
    def sizes(kind):
        return [int(line.split()[1]) for line in simdevice.load().log() if line.startswith(kind)]

    torch.manual_seed(0)
    models = [nn.Linear(256, 512) for _ in range(2)]
    first = ShardedAdamW(models[0].parameters(), bucket_cap_mb=0.25)
    for kind in ("reduce_scatter ", "all_gather ", "all_reduce ", "reduce ", "broadcast "):
        assert {64, 1 << 16, 1 << 18} <= set(sizes(kind)), kind
    simdevice.load().reset()
    second = ShardedAdamW(models[1].parameters(), bucket_cap_mb=0.25)
    assert not sizes("reduce_scatter ")
    models[1](torch.ones(256)).sum().backward()
    assert max(sizes("reduce_scatter ")) <= 1 << 18
    first.close()
    second.close()


@pytest.mark.parametrize(("version", "inside"), [("2.6.0", "1"), ("2.7.1", "1"), ("2.11.0", None)])
def test_an_old_nccl_backend_is_told_not_to_record_streams(version, inside, monkeypatch):
    name = "TORCH_NCCL_AVOID_RECORD_STREAMS"
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    monkeypatch.delenv(name, raising=False)
    with _torch.backends.nccl_keeping_tensors():
        assert os.environ.get(name) == inside
    assert name not in os.environ
    monkeypatch.setenv(name, "0")
    with _torch.backends.nccl_keeping_tensors():
        assert os.environ[name] == "0"
