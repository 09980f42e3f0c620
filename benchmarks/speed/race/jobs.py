"""Gives each contender fresh processes of its own, with or without torchrun.

Alone, this process starts every rank of a job. Under torchrun each copy of it starts one rank.
"""

import importlib
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.common.contenders import CONTENDERS
from benchmarks.common.errors import BenchmarkError
from benchmarks.speed.race.cases import CaseSetup
from benchmarks.speed.race.link import enter_link
from benchmarks.speed.race.rank import Rank, Sample

_CONTEXT = multiprocessing.get_context("forkserver")
_ANSWER_SECONDS = 900
_EXIT_SECONDS = 10


def launcher_size() -> int | None:
    """The number of ranks that torchrun started, or None if it did not start this process."""
    return int(os.environ["WORLD_SIZE"]) if "LOCAL_RANK" in os.environ else None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@dataclass(frozen=True)
class _Seat:
    """Where one rank of a job runs, and how it finds the others."""

    rank: int
    local_rank: int
    local_size: int
    job_number: int
    store_file: str | None  # None: meet at torchrun's store
    link_pid: int | None


class Job:
    """The ranks of one contender. They sleep between requests."""

    def __init__(self, title: str, ranks: dict[Connection, BaseProcess]) -> None:
        self._title = title
        self._ranks = ranks

    def ask(self, request: Callable[[Rank], Sample]) -> list[Sample]:
        """Runs a method of Rank everywhere, and returns the samples of all ranks, in order."""
        deadline = time.monotonic() + _ANSWER_SECONDS
        pending = list(self._ranks)
        try:
            for pipe in pending:
                pipe.send(request)
            while pending and (ready := wait(pending, deadline - time.monotonic())):
                pipe = next(pipe for pipe in pending if pipe in ready)
                samples: list[Sample] = pipe.recv()
                pending.remove(pipe)
        except (EOFError, ConnectionError):
            raise self._death(self._ranks[pipe]) from None
        if pending:
            raise BenchmarkError(
                f"{self._title} gave no answer in {_ANSWER_SECONDS} s; "
                "lower --steps, or leave it out with --contenders"
            )
        return samples

    def _death(self, process: BaseProcess) -> BenchmarkError:
        process.join(_EXIT_SECONDS)
        if process.exitcode == -9:
            return BenchmarkError(
                f"{process.name} of {self._title} was killed, most likely for lack of memory; "
                "a case keeps all its contenders alive, so pick fewer with --contenders"
            )
        return BenchmarkError(
            f"{process.name} of {self._title} ended with exit code {process.exitcode}; "
            "see its error above, or leave it out with --contenders"
        )


class Launcher:
    """Starts jobs. Ranks fork from a server that has done the slow imports, so a job is cheap."""

    def __init__(self, device_type: str, contenders: Iterable[str]) -> None:
        self._job_numbers = itertools.count()
        os.environ["DS_ACCELERATOR"] = device_type
        modules = ["torch._dynamo", __name__]
        if device_type == "cpu":  # importing a peer can start CUDA, which does not survive a fork
            modules += sorted(module for name in contenders for module in CONTENDERS[name].imports)
        _CONTEXT.set_forkserver_preload(modules)
        if launcher_size() is None:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        else:
            # Kept, because rank 0 serves the store when the launcher does not.
            self._store, _, _ = next(dist.rendezvous("env://"))

    @contextmanager
    def job(self, contender: str, setup: CaseSetup, link_pid: int | None) -> Iterator[Job]:
        ranks: dict[Connection, BaseProcess] = {}
        # A fork pages the libraries' code in again, which would count towards its peak memory.
        context: Any = _CONTEXT if setup.case.rounds else multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as folder:
            try:
                for seat in self._seats(setup.case.ranks, f"{folder}/store", link_pid):
                    near, far = _CONTEXT.Pipe()
                    process = context.Process(
                        target=_serve, args=(contender, setup, seat, far), name=f"rank {seat.rank}"
                    )
                    process.start()
                    far.close()
                    ranks[near] = process
                yield Job(f"{contender} in case {setup.case.name}", ranks)
                for pipe in ranks:
                    pipe.close()
                for running in ranks.values():
                    running.join(_EXIT_SECONDS)
            finally:
                for running in ranks.values():
                    running.kill()
                    running.join()

    def _seats(self, size: int, store_file: str, link_pid: int | None) -> list[_Seat]:
        number = next(self._job_numbers)
        if launcher_size() is None:
            return [_Seat(rank, rank, size, number, store_file, link_pid) for rank in range(size)]
        rank, local_rank = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
        return [_Seat(rank, local_rank, local_size, number, None, link_pid)]


def _serve(contender: str, setup: CaseSetup, seat: _Seat, pipe: Connection) -> None:
    os.dup2(2, 1)  # keeps the libraries' chatter out of the table
    warnings.simplefilter("ignore", FutureWarning)  # peers use names that torch is retiring
    if seat.link_pid is not None:
        enter_link(seat.link_pid)
    for module in ("torch._dynamo", *CONTENDERS[contender].imports):
        importlib.import_module(module)  # before anything is measured
    _join_group(setup, seat)
    rank = Rank(contender, setup)
    while True:
        try:
            request = pipe.recv()
        except EOFError:
            break
        samples: list[Any] = [None] * setup.case.ranks
        dist.all_gather_object(samples, request(rank))
        pipe.send(samples)
    dist.destroy_process_group()


def _join_group(setup: CaseSetup, seat: _Seat) -> None:
    size, on_gpu = setup.case.ranks, setup.device.type == "cuda"
    os.environ.update(RANK=str(seat.rank), LOCAL_RANK=str(seat.local_rank), WORLD_SIZE=str(size))
    torch.set_num_threads(max(1, usable_cores() // seat.local_size))
    if on_gpu:
        torch.cuda.set_device(seat.local_rank)
    store = (
        dist.FileStore(seat.store_file, size)
        if seat.store_file
        else dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    )
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=dist.PrefixStore(f"race-{seat.job_number}", store),
        rank=seat.rank,
        world_size=size,
        device_id=torch.device("cuda", seat.local_rank) if on_gpu else None,
    )
