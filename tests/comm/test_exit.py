"""A finished rank waits to serve a last ``state_dict()``. That must never hang or hide an error."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from tests import simdevice
from tests.harness import LOOPBACK, free_port, launch, ranks, report
from tests.reference import ADAMW, TINY_BUCKETS, Job, clip, mlp, rank, train

ENDINGS = ["finish", "raise", "exit", "exit-at-barrier", "kill", "interrupt"]
QUICK = {
    ("torchrun", "exit-at-barrier"),
    ("fork", "finish"),
    ("fork", "interrupt"),
}


@pytest.mark.parametrize(
    ("launcher", "ending"),
    [
        pytest.param(
            launcher, ending, marks=() if (launcher, ending) in QUICK else pytest.mark.slow
        )
        for launcher in ("torchrun", "spawn", "fork")
        for ending in ENDINGS
    ],
)
def test_under_real_launchers(launcher, ending):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    prefix = [*torchrun, f"--master-port={free_port()}"] if launcher == "torchrun" else []
    with subprocess.Popen(
        [sys.executable, *prefix, "-m", "tests.exiting", launcher, ending],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as job:
        try:
            output, _ = job.communicate(timeout=90)
        except subprocess.TimeoutExpired:
            for process in [*psutil.Process(job.pid).children(recursive=True), job]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            pytest.fail(f"the job hung:\n{job.communicate()[0]}")
    assert (job.returncode == 0) == (ending == "finish"), output
    assert "terminate called" not in output and "SIGABRT" not in output, output
    expected = {
        "finish": "saved step 6",
        "raise": "the first error",
        "interrupt": "KeyboardInterrupt",
    }
    assert expected.get(ending, "") in output, output


@pytest.mark.parametrize(
    "runs", [4, pytest.param(300, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])]
)
def test_exits_neither_hang_nor_abort(runs):
    for seed in range(runs):
        ending = ["finish", "close", "raise", "kill"][seed % 4]

        def body(seed=seed, ending=ending):
            job = Job(True, mlp, False, {"bucket_cap_mb": TINY_BUCKETS})
            job.opt = job.optimizer(job.module.parameters(), **ADAMW())
            train(job, 2)
            time.sleep(random.Random(seed * 3 + rank()).random() / 100)
            if rank() == seed % 3:
                if ending == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                assert ending != "raise"
                job.opt.state_dict()
            if ending == "close":
                job.opt.close()

        outcomes = launch(3, body, timeout=30)
        expected = [0, 0, 0]
        expected[seed % 3] = {"raise": 1, "kill": -signal.SIGKILL}.get(ending, 0)
        assert not any(outcome.hung for outcome in outcomes), report(outcomes)
        codes = [outcome.exit_code for outcome in outcomes]
        # A rank may die while a peer still waits for its last message.
        assert codes == expected or (any(expected) and set(codes) <= {0, 1, *expected}), report(
            outcomes
        )


@pytest.mark.parametrize("steps", [300, pytest.param(10_000, marks=pytest.mark.slow)])
@ranks(2, timeout=280)
def test_soak(steps):
    simulated = torch.empty(0).device.type == simdevice.DEVICE
    steps = min(steps, 2000) if simulated else steps

    def between(job, step):
        clip(job)
        job.norms.clear()
        if simulated:
            simdevice.load().reset()  # its log
        if step % 50 == 0 and rank() == 0:
            job.module[0].weight.grad.max()
            job.opt.state_dict()

    def usage():
        dist.barrier()
        process = psutil.Process()
        # The simulated device's collectives take host memory even without an optimizer.
        memory = simdevice.counts()["allocated"] if simulated else process.memory_info().rss
        threads = []
        for _ in range(10):  # each of the simulated device's collectives has one for a moment
            threads.append(process.num_threads())
            time.sleep(0.05)
        return torch.tensor([memory, min(threads), process.num_fds()])

    job = Job(True, mlp, False, {"bucket_cap_mb": TINY_BUCKETS})
    job.opt = job.optimizer(job.module.parameters(), **ADAMW(lr=1e-3))
    train(job, steps // 5, between)
    before = usage()
    train(job, steps - steps // 5, between)
    growth = (usage() - before).tolist()
    print("growth in bytes, threads and descriptors:", growth)
    assert growth[0] < (2**10 if simulated else 2**20) and growth[1:] == [0, 0], growth
