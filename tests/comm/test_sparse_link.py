"""On an accelerator a rank keeps few connections, and faults are named all the same."""

import os
import re
import signal
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from tests.comm.test_faults import start
from tests.harness import SIMULATED, launch, ranks, report
from tests.reference import assert_same, compare, rank, size, train


def connections():
    return sum(c.status == "ESTABLISHED" for c in psutil.Process().net_connections())


@ranks(6, backend=SIMULATED)
def test_few_connections_until_one_rank_reads_all_state():
    before = connections()
    job = start(bucket_cap_mb=0.002)
    backend = size() - 1  # the simulated collectives' own
    assert connections() - before - backend == [3, 3, 2, 2, 1, 1][rank()]
    dist.barrier()
    alone = job.opt.state_dict() if rank() == 5 else None
    dist.barrier()
    assert rank() != 5 or connections() - before - backend == 5
    together = job.opt.state_dict()
    assert_same(alone or together, together, 0)
    job.opt.close()
    del job
    compare()


@pytest.mark.slow
@ranks(4, backend=SIMULATED)
def test_parameters_on_the_cpu_get_a_full_mesh():
    torch.set_default_device("cpu")
    compare()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("dies", "rank 3 has crashed, was killed or cannot be reached"),
        pytest.param("dies unseen", "rank 3 has crashed", marks=pytest.mark.slow),
        pytest.param("sleeps", r"Alive but busy elsewhere: rank 3\.", marks=pytest.mark.slow),
    ],
)
def test_every_rank_names_the_one_at_fault(fault, message):
    def body():
        job = start(timeout=timedelta(seconds=8 if fault == "sleeps" else 60))
        job.backward(job.loss(0))
        if rank() == 3:
            time.sleep(15) if fault == "sleeps" else os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(1 * (rank() != 4))  # rank 4 is no neighbour of rank 3
        if fault == "dies unseen":
            job.opt.state_dict() if rank() == 4 else time.sleep(4)
        job.opt.step()
        train(job, 1)

    outcomes = launch(5, body, backend=SIMULATED)
    for outcome in outcomes[:3] + outcomes[4:]:
        assert outcome.exit_code == 1 and re.search(message, outcome.output), report(outcomes)
