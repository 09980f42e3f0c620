import os
import socket
import time
import types
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.harness import free_port, ranks, run
from zero1_optim.world import World, init_distributed

CPU = torch.device("cpu")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LAUNCHERS = {
    "torchrun": "RANK={rank} WORLD_SIZE=2 LOCAL_RANK=0 MASTER_ADDR=127.0.0.1",
    "srun": "SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0 SLURM_STEP_ID=0 "
    "SLURM_STEP_NODELIST=127.0.0.[1-2]",
    "pmi": "PMI_RANK={rank} PMI_SIZE=2 MPI_LOCALRANKID=0 MASTER_ADDR=localhost",
    "horovodrun": "HOROVOD_RANK={rank} HOROVOD_SIZE=2 HOROVOD_LOCAL_RANK=0 MASTER_ADDR=127.0.0.1",
}


def export(text):
    pairs = text.format(rank=os.environ["TEST_RANK"]).split()
    os.environ.update(pair.split("=") for pair in pairs)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ranks_meet_through_a_launchers_variables(launcher):
    port = free_port()

    def join():
        export(f"{LAUNCHERS[launcher]} MASTER_PORT={port}")
        world = init_distributed("gloo")
        assert init_distributed() == world
        return world, world.is_master, world.is_local_master, world.all_gather_object(world.rank)

    assert run(2, join, backend=None) == [
        (World(rank, 0, 2, CPU), rank == 0, True, [0, 1]) for rank in range(2)
    ]


def test_without_local_rank_it_follows_from_the_host_names():
    port = free_port()

    def join():
        export(f"RANK={{rank}} WORLD_SIZE=4 MASTER_ADDR=127.0.0.1 MASTER_PORT={port}")
        socket.gethostname = lambda: "abaa"[int(os.environ["RANK"])]
        if os.environ["RANK"] == "0":
            export("LOCAL_RANK=0")
        world = init_distributed("gloo")
        assert init_distributed() == world and os.environ["LOCAL_RANK"] == str(world.local_rank)
        return world.all_gather_object(world.local_rank)

    assert run(4, join, backend=None) == [[0, 0, 1, 2]] * 4


@ranks(1, backend=None)
def test_a_batch_script_is_a_world_of_one_in_which_ddp_works():
    export("SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8")
    world = init_distributed()
    assert (world.rank, world.local_rank, world.size) == (0, 0, 1)
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1).to(world.device))
    model(torch.ones(2, device=world.device)).sum().backward()
    check_collectives(world)


@ranks(2)
def test_a_group_that_exists_is_reused_whatever_the_variables_say():
    group, rank = dist.group.WORLD, dist.get_rank()
    export("WORLD_SIZE=5")
    assert init_distributed() == World(rank, rank, 2, CPU)
    assert init_distributed().is_local_master == (rank == 0)
    export("LOCAL_RANK=0")
    assert init_distributed().local_rank == 0
    assert dist.group.WORLD is group


def check_collectives(world):
    n, everyone = world.size, range(world.size)
    base = torch.arange(6.0).view(2, 3).t()
    mine = (base + world.rank).requires_grad_()

    def check(result, expected):
        torch.testing.assert_close(result, expected, rtol=0, atol=0)
        assert not result.requires_grad

    check(world.all_reduce(mine), n * base + sum(everyone))
    check(world.all_reduce(mine, "mean"), base + (n - 1) / 2)
    check(world.all_gather(mine), torch.stack([base + rank for rank in everyone]))
    check(world.broadcast(mine, src=n - 1), base + n - 1)
    check(mine.detach(), base + world.rank)

    check(world.all_reduce(torch.tensor(True)), torch.tensor(n))
    check(world.all_reduce(torch.tensor(world.rank), "mean"), torch.tensor((n - 1) / 2))
    large = torch.tensor(60000.0, dtype=torch.float16)
    check(world.all_reduce(large, "mean"), large)
    for dtype in (torch.int16, torch.bool, torch.complex64):
        check(world.all_gather(torch.tensor(world.rank).to(dtype)), torch.arange(n).to(dtype))
    check(world.all_gather(torch.empty(0, 2)), torch.empty(n, 0, 2))

    assert world.broadcast_object({"from": world.rank}, src=n - 1) == {"from": n - 1}
    assert world.all_gather_object("x" * world.rank) == ["x" * rank for rank in everyone]
    world.barrier()

    with pytest.raises(ValueError, match='"sum" or "mean"'):
        world.all_reduce(mine, "avg")
    with pytest.raises(ValueError, match=f"from 0 to {n - 1}"):
        world.broadcast(mine, src=n)


@ranks(3)
def test_collectives():
    check_collectives(init_distributed())


@needs_gpu
@pytest.mark.parametrize("backend", [None, "cpu:gloo,cuda:gloo"])
def test_collectives_take_cpu_tensors_on_gpus(backend):
    size, port = 2 if backend else torch.cuda.device_count(), free_port()

    def join():
        export(f"RANK={{rank}} LOCAL_RANK={{rank}} WORLD_SIZE={size} LOCAL_WORLD_SIZE={size}")
        export(f"MASTER_PORT={port}")
        world = init_distributed(backend)
        assert world.device == torch.device("cuda", world.rank % torch.cuda.device_count())
        check_collectives(world)

    run(size, join, backend=None)


def pretend_to_see(*gpus):
    """The group runs on gloo, whatever its backend is called."""
    init = dist.init_process_group
    dist.init_process_group = lambda backend, **options: init("gloo", **options)
    torch.cuda.device_count, torch.cuda.set_device = lambda: len(gpus), lambda device: None
    torch.cuda.get_device_properties = lambda d: types.SimpleNamespace(uuid=gpus[d.index])


@pytest.mark.parametrize(
    ("backend", "gpus", "refusals"),
    [("nccl", "ab", 0), ("nccl2", "ab", 0), ("cpu:gloo,cuda:nccl-lazy", "aa", 1)]
    + [("nccl-lazy", "ab", 0), ("cpu:gloo,cuda:gloo", "aa", 0)],
)
def test_each_process_sees_one_gpu(backend, gpus, refusals):
    port = free_port()

    def join():
        export(f"RANK={{rank}} LOCAL_RANK={{rank}} WORLD_SIZE=2 MASTER_PORT={port}")
        export("MASTER_ADDR=127.0.0.1")
        pretend_to_see(gpus[rank := int(os.environ["RANK"])])
        try:
            assert init_distributed(backend) == World(rank, rank, 2, torch.device("cuda", 0))
        except RuntimeError as error:
            assert f"sees only the one that rank {1 - rank} has taken" in str(error)
            return 1
        finally:
            dist.all_reduce(torch.ones(1))
        return 0

    assert sum(run(2, join, backend=None)) == refusals


@ranks(1, backend=None)
def test_more_ranks_than_gpus_are_refused_before_any_waiting():
    export("RANK=2 LOCAL_RANK=2 WORLD_SIZE=3")
    pretend_to_see("a", "b")
    with pytest.raises(RuntimeError, match="local rank 2 needs a cuda device of its own.*sees 2"):
        init_distributed("nccl2")


def test_barrier_waits_for_the_last_rank(tmp_path):
    def arrive():
        world = init_distributed()
        if world.rank == 1:
            time.sleep(0.3)
            (tmp_path / "late").touch()
        world.barrier()
        assert (tmp_path / "late").exists()

    run(2, arrive)


def trained_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))
    model.to(memory_format=torch.channels_last)
    for _ in range(seed + 1):
        model(torch.randn(4, 2, 3, 3))
    return model


@pytest.mark.parametrize("convert", [False, True])
@ranks(1, 2)
def test_sync_module_spreads_parameters_and_buffers(convert):
    world = init_distributed()
    model = trained_model(world.rank)
    before = list(model.parameters())
    model = world.sync_module(model, sync_batchnorm=convert)
    torch.testing.assert_close(model.state_dict(), trained_model(0).state_dict(), rtol=0, atol=0)
    assert all(old is new for old, new in zip(before, model.parameters()))
    assert isinstance(model[1], nn.SyncBatchNorm) == (convert and world.size > 1)


@ranks(3)
def test_sync_module_names_a_difference_on_every_rank():
    world = init_distributed()
    with pytest.raises(ValueError, match=r"weight \(3, 2\).* on rank 2 .* has weight \(1, 2\)"):
        world.sync_module(nn.Linear(2, 3 if world.rank == 2 else 1))
    with pytest.raises(ValueError, match="nothing on rank 1 where rank 0 has bias"):
        world.sync_module(nn.Linear(2, 1, bias=world.rank != 1))


@ranks(1, backend=None, timeout=20)
def test_a_failed_rendezvous_says_where_and_what_to_check():
    export(f"{LAUNCHERS['torchrun']} MASTER_PORT={free_port()}")
    with pytest.raises(RuntimeError, match=r"(?s)rank 0 of 2 .*tcp://127.0.0.1.*every rank"):
        init_distributed("gloo", timedelta(seconds=0.5))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        export(f"MASTER_PORT={taken.getsockname()[1]}")
        with pytest.raises(RuntimeError, match="MASTER_PORT is free"):
            init_distributed("gloo", timedelta(seconds=0.5))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without GPUs")
@ranks(1, backend=None)
def test_bad_arguments():
    with pytest.raises(RuntimeError, match="needs a cuda device"):
        init_distributed("nccl")
    with pytest.raises(TypeError, match=r"timedelta\(seconds=30\)"):
        init_distributed(timeout=30)
