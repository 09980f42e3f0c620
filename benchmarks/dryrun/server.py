"""A process that has done the slow imports, and forks the ranks of each cell that it is sent.

It reads pickled cells from its input, and answers each with the ranks' recordings or an error.
"""

import contextlib
import faulthandler
import gc
import importlib
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import Connection, wait

import torch.distributed as dist

from benchmarks.common.errors import BenchmarkError
from benchmarks.dryrun.cells import Cell
from benchmarks.dryrun.contenders import IMPORTS
from benchmarks.dryrun.rank import record
from benchmarks.dryrun.trace import Recording
from tests import simdevice

_TIMEOUT = timedelta(minutes=10)
_FORK = multiprocessing.get_context("fork")


def main() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever is printed must not mix with the answers
    faulthandler.enable()
    if hasattr(os, "SCHED_BATCH"):  # with more ranks than cores, gloo is many times faster so
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while cell := pickle.load(sys.stdin.buffer):
            try:
                _prepare(cell)
                answer: list[Recording] | BenchmarkError = _run(cell)
            except (BenchmarkError, simdevice.NoCompiler) as error:
                answer = BenchmarkError(str(error))
            pickle.dump(answer, answers)
            answers.flush()
    os._exit(0)


def _prepare(cell: Cell) -> None:
    """Does once what each rank would else do for itself."""
    simdevice.load()
    importlib.import_module("torch._dynamo")  # as every optimizer does
    if cell.contender.kind in IMPORTS:
        importlib.import_module(IMPORTS[cell.contender.kind])
    gc.freeze()  # else each collection copies this whole heap into the rank
    gc.enable()


def _run(cell: Cell) -> list[Recording]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        pipes: dict[Connection, int] = {}
        for rank in range(cell.ranks):
            ours, theirs = _FORK.Pipe()
            process = _FORK.Process(target=_rank_main, args=(cell, rank, folder, theirs))
            process.start()
            theirs.close()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            pipes[cleanup.enter_context(ours)] = rank
        return _collect(pipes)


def _collect(pipes: dict[Connection, int]) -> list[Recording]:
    recordings: dict[int, Recording | None] = {}
    deadline = time.monotonic() + _TIMEOUT.total_seconds()
    while pipes:
        if not (ready := wait(pipes, deadline - time.monotonic())):
            raise BenchmarkError(f"ranks {list(pipes.values())} did not finish in {_TIMEOUT}")
        for pipe in ready:
            rank = pipes.pop(pipe)
            try:
                recordings[rank] = pipe.recv()
            except EOFError:
                raise BenchmarkError(f"rank {rank} crashed") from None
            if isinstance(recordings[rank], str):
                raise BenchmarkError(f"rank {rank} failed:\n{recordings[rank]}")
    return [recordings[rank] or recordings[0] for rank in sorted(recordings)]


def _rank_main(cell: Cell, rank: int, folder: str, pipe: Connection) -> None:
    try:
        pipe.send(record(cell, rank, dist.FileStore(f"{folder}/store", cell.ranks), _TIMEOUT))
    except Exception:
        pipe.send(traceback.format_exc())
    # The peers may still need this rank. The server kills it, unless the server dies first.
    wait([multiprocessing.parent_process().sentinel])
    os._exit(1)
