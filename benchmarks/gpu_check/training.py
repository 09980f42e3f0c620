"""Loops that are compared with the plain optimizer. Each function runs on every rank."""

import contextlib
import copy
import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from tests.harness import sharing_a_gpu
from tests.hazards import device, everyones
from tests.reference import ADAMW, Job, assert_same, clip, compare, mlp, rank, size, train
from zero1_optim import World, init_distributed, load_checkpoint, save_checkpoint
from zero1_optim.comm import monitor
from zero1_optim.demo import compare as side_by_side
from zero1_optim.demo.text import read_text

_TOLERANCE = 1e-5


@contextlib.contextmanager
def shared_folder() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as own:
        yield everyones(own)[0]
        dist.barrier()


def demo() -> None:
    world = World(rank(), rank(), size(), device())
    steps = side_by_side.CHECKED_STEPS
    assert side_by_side.compare(world, read_text(None), steps, side_by_side.Setup(ddp=True))


def one_visible_gpu(port: int) -> None:
    """As under SLURM's binding. Nothing has touched CUDA in this process yet."""
    number, count = int(os.environ["TEST_RANK"]), torch.cuda.device_count()
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    visible = given.split(",") if given else list(map(str, range(count)))
    os.environ.update(sharing_a_gpu(number), CUDA_VISIBLE_DEVICES=visible[number % count])
    os.environ.update(RANK=str(number), LOCAL_RANK=str(number), WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    world = init_distributed()
    assert (world.local_rank, world.device) == (number, torch.device("cuda", 0))
    compare(make_model=lambda: mlp().to(world.device), tol=_TOLERANCE)


def save_while_the_peer_copies_to_the_host() -> None:
    """Accelerate's loader does this when an epoch begins. Only a GPU can tell whether it blocks."""

    def loop(job: Job) -> Any:
        train(job, 2)
        saved = None
        if rank() == 0:
            time.sleep(0.5)
            saved = copy.deepcopy(job.opt.state_dict()["state"])
        dist.broadcast(seed := torch.ones(5000), 0)
        return saved, seed.cpu()

    monitor._STALL_SECONDS = 5
    compare(loop, optimizer=ADAMW(), wrap=True, tol=_TOLERANCE)


def overlap() -> None:
    def wide() -> nn.Module:
        return nn.Sequential(
            nn.Linear(7, 1024, False), nn.Tanh(), nn.Linear(1024, 1024, False), nn.Tanh()
        )

    def loop(job: Job) -> None:
        train(job, 5, clip)
        arriving = [type(param) is not nn.Parameter for param in job.module.parameters()]
        assert any(arriving) == job.sharded

    compare(loop, wide, ADAMW(), wrap=True, bucket_cap_mb=1, tol=_TOLERANCE)


def offload() -> None:
    compare(
        lambda job: train(job, between=clip),
        optimizer=ADAMW(),
        wrap=True,
        offload_state=True,
        tol=_TOLERANCE,
    )


def checkpoint() -> None:
    def start() -> Job:
        job = Job(True, mlp, True, {})
        job.opt = job.optimizer(job.module.parameters(), **ADAMW())
        return job

    first, resumed = start(), start()
    train(first, 3, clip)
    with shared_folder() as folder:
        save_checkpoint(f"{folder}/last", first.model, first.opt)
        load_checkpoint(f"{folder}/last", resumed.model, resumed.opt)
    results = []
    for job in (first, resumed):
        train(job, 2, clip)
        results.append(copy.deepcopy((job.module.state_dict(), job.opt.state_dict()["state"])))
    assert_same(*results, _TOLERANCE)
