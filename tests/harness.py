"""Runs test code on real ranks: fresh processes, a time-out, and every rank's traceback."""

import faulthandler
import functools
import gc
import inspect
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import cloudpickle
import pytest
import torch
import torch.distributed as dist

from tests import simdevice

# Ranks fork from a server that has done the slow imports, so a fresh job costs a tenth of a second.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch._dynamo", "hypothesis", "tests.harness", "zero1_optim"])
_GRACE_SECONDS = 5
# start() polls every child. If two threads poll one that has ended, one of them reads code 255.
_POLLING = threading.Lock()
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# With TEST_DEVICE=cuda, the jobs that would run on gloo make their tensors on GPUs, and use NCCL.
ON_GPU = os.environ.get("TEST_DEVICE") == "cuda"
BACKEND = "nccl" if ON_GPU else "gloo"
SIMULATED = simdevice.BACKEND
_DELAY_SECONDS = 0.001


@dataclass
class Outcome:
    """How one rank ended."""

    exit_code: int
    value: object
    output: str
    hung: bool


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def sharing_a_gpu(rank):
    """Variables with which NCCL takes ranks on one GPU for separate hosts, joined by loopback."""
    return {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": LOOPBACK, "NCCL_NET": "Socket"}


def init_group(backend=BACKEND):
    """Creates the default process group, for jobs started with ``backend=None``."""
    rank = int(os.environ["TEST_RANK"])
    if backend == "nccl":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if int(os.environ["TEST_SIZE"]) > torch.cuda.device_count():
            os.environ.update(sharing_a_gpu(rank))
        if ON_GPU:
            torch.set_default_device("cuda")
    elif simdevice.COLLECTIVES in backend:
        simdevice.load().delay_collectives(_DELAY_SECONDS)
        torch.set_default_device(simdevice.DEVICE)
    dist.init_process_group(
        backend,
        init_method=os.environ["TEST_RENDEZVOUS"],
        rank=rank,
        world_size=int(os.environ["TEST_SIZE"]),
        timeout=timedelta(seconds=120),
    )


def _rank_main(rank, size, folder, backend, payload):
    gc.freeze()  # else each collection copies the server's whole heap into this process
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):  # with more ranks than cores, gloo is many times faster so
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ.update(
        TEST_RANK=str(rank),
        TEST_SIZE=str(size),
        TEST_RENDEZVOUS=f"file://{folder}/store",
        GLOO_SOCKET_IFNAME=LOOPBACK,
    )
    try:
        function = cloudpickle.loads(payload)
        if backend:
            init_group(backend)
            dist.barrier()  # a rank that ends at once must not cut off one still connecting
        (folder / f"{rank}.value").write_bytes(cloudpickle.dumps(function()))
    except (Exception, pytest.fail.Exception):
        traceback.print_exc()
        sys.exit(1)


def need_simulated_device():
    """Builds it before any rank's time starts to run."""
    try:
        simdevice.build()
    except simdevice.NoCompiler as error:
        (pytest.fail if os.environ.get("REQUIRE_SIMULATED_DEVICE") else pytest.skip)(str(error))


def launch(size, function, *, backend=BACKEND, timeout=60, grace=None):
    """Runs ``function()`` on each rank and returns every rank's Outcome, good or bad.

    Once a rank has failed, the others get ``grace`` more seconds at most.
    """
    if backend and simdevice.COLLECTIVES in backend:
        need_simulated_device()
    payload = cloudpickle.dumps(function)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            _CONTEXT.Process(target=_rank_main, args=(rank, size, folder, backend, payload))
            for rank in range(size)
        ]
        with _POLLING:
            for process in processes:
                process.start()
        try:
            _await(processes, timeout, grace)
        finally:
            hung = _alive(processes)
            _stop(hung)
        return [_outcome(folder, rank, p, p in hung) for rank, p in enumerate(processes)]


def _alive(processes):
    with _POLLING:
        return [process for process in processes if process.is_alive()]


def _await(processes, timeout, grace):
    deadline = time.monotonic() + timeout
    while (live := _alive(processes)) and time.monotonic() < deadline:
        if grace is not None and any(p.exitcode for p in processes if p not in live):
            deadline = min(deadline, time.monotonic() + grace)
        wait([p.sentinel for p in live], deadline - time.monotonic())


def _stop(processes):
    for process in processes:
        os.kill(process.pid, signal.SIGUSR1)  # prints the stack of each thread
    for process in processes:
        process.join(0.3)
    for process in processes:
        process.kill()
        process.join()


def _outcome(folder, rank, process, hung):
    value, log = folder / f"{rank}.value", folder / f"{rank}.log"
    return Outcome(
        process.exitcode,
        cloudpickle.loads(value.read_bytes()) if value.exists() else None,
        log.read_text(errors="replace") if log.exists() else "",
        hung,
    )


def report(outcomes):
    return "\n".join(
        f"---- rank {rank}: {'hung' if o.hung else f'exit code {o.exit_code}'} ----\n{o.output}"
        for rank, o in enumerate(outcomes)
    )


def run(size, function, *, backend=BACKEND, timeout=60):
    """Runs ``function()`` on each rank and returns the values. Fails if any rank does."""
    outcomes = launch(size, function, backend=backend, timeout=timeout, grace=_GRACE_SECONDS)
    if any(outcome.exit_code for outcome in outcomes):
        pytest.fail(report(outcomes), pytrace=False)
    return [outcome.value for outcome in outcomes]


def ranks(*sizes, slow=(), simulated=False, **options):
    """Makes a test run its body on every rank of a job, once for each world size.

    Unless it names a backend or is `cpu_only`, it runs on the simulated device as well: under
    ``-m slow``, or always if ``simulated`` is set. The ``slow`` sizes run only under ``-m slow``.
    """

    def job(size, backend, label, always):
        marks = [] if always else [pytest.mark.slow]
        return pytest.param((size, backend), id=f"{size}{label}", marks=marks)

    def decorate(body):
        @functools.wraps(body)
        def test(job, **arguments):
            size, backend = job
            run(size, functools.partial(body, **arguments), **{"backend": backend, **options})

        extra = inspect.Parameter("job", inspect.Parameter.KEYWORD_ONLY)
        test.__signature__ = inspect.Signature(
            [*inspect.signature(body).parameters.values(), extra]
        )
        test.jobs = [job(n, BACKEND, "ranks", n in sizes) for n in (*sizes, *slow)]
        if "backend" not in options and not ON_GPU:
            test.jobs += [
                job(n, SIMULATED, "sim", simulated and n in sizes) for n in (*sizes, *slow)
            ]
        return test

    return decorate


def cpu_only(test):
    """For a test of the CPU's code, or one that needs gloo."""
    if hasattr(test, "jobs"):
        test.jobs = [job for job in test.jobs if job.values[0][1] != SIMULATED]
    return pytest.mark.skipif(ON_GPU, reason="tests the CPU's code, or needs gloo")(test)
