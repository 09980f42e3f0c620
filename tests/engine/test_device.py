"""The rules for an accelerator, as exact counts on the simulated one."""

import copy
import functools
import gc
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from tests import simdevice
from tests.gradients.test_graphs import Summed, experts, run_through
from tests.harness import SIMULATED, ranks
from tests.reference import ADAMW, SGD, Job, batch, clip, compare, mlp, rank, size, train
from zero1_optim import _torch
from zero1_optim.comm import monitor
from zero1_optim.comm.link import Link

on_device = functools.partial(ranks, backend=SIMULATED)
SETUPS = pytest.mark.parametrize(
    ("wrap", "grad_sync"),
    [(False, "auto"), (True, "auto"), (True, "external"), (True, "all_reduce")],
)


def start(wrap=False, make_model=mlp, sharded=True, optimizer=None, **options):
    job = Job(sharded, make_model, wrap, {"bucket_cap_mb": 0.002, **options})
    job.opt = job.optimizer(job.module.parameters(), **(optimizer or ADAMW(fused=True)))
    return job


def steady(step):
    """The counts of a step, after three that warm it up."""
    for _ in range(3):
        step()
    simdevice.load().reset()
    step()
    return simdevice.counts()


def everyones(value):
    dist.all_gather_object(values := [None] * size(), value)
    return values


# The order of launches.


class Late(torch.autograd.Function):
    """Holds one rank's backward pass up."""

    @staticmethod
    def forward(ctx, x, late):
        ctx.late = late
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        time.sleep(0.03 * ctx.late)
        return grad, None


@pytest.mark.parametrize("grad_sync", ["auto", "all_reduce"])
@pytest.mark.parametrize("optimizers", [1, 2])
@on_device(3)
def test_all_ranks_launch_in_one_order_whoever_is_late(grad_sync, optimizers):
    def loop(job):
        rest = job.module[1::2].parameters()
        second = [job.optimizer(rest, **SGD()) for _ in range(optimizers - 1)]
        job.module[1::2].requires_grad_(bool(second))
        for step in range(4):
            simdevice.load().reset()
            job.module.zero_grad()
            x = batch(step)
            for depth, layer in enumerate(job.module):
                x = Summed.apply(Late.apply(layer(x), rank() == (step + depth) % 4)) / 3
            time.sleep(0.1 * (rank() == step))
            simdevice.load().note("backward")
            job.backward(x.square().mean())
            for optimizer in (job.opt, *second):
                optimizer.step()
            log = simdevice.load().log()
            assert all(theirs == log for theirs in everyones(log))
        users = [place for place, line in enumerate(log) if line == f"all_reduce {x.nbytes}"]
        assert not job.sharded or users[-1] - users[-5] > 4  # buckets went between the user's

    compare(loop, experts, groups=lambda m: m[::2].parameters(), grad_sync=grad_sync)


@on_device(2)
def test_ranks_with_different_graphs_launch_in_one_order():
    def loop(job):
        for step in range(3):
            simdevice.load().reset()
            job.opt.zero_grad()
            layers = [job.module[0], Summed.apply, *job.module[4 - 3 * rank() :]]
            job.backward(run_through(layers, step))
            job.opt.step()
            log = simdevice.load().log()
            assert all(theirs == log for theirs in everyones(log))

    compare(loop, experts)


# What the host waits for.


def clamp(job):
    with torch.no_grad():
        job.module[4].bias.clamp_(-0.1, 0.1)


@SETUPS
@on_device(2)
def test_a_steady_step_neither_polls_nor_waits(wrap, grad_sync):
    job, inputs = start(wrap, grad_sync=grad_sync), batch(0)

    def step():
        job.opt.zero_grad()
        job.model(inputs).sum().backward()
        clip(job)
        job.opt.step()
        clamp(job)

    counts = steady(step)
    assert counts["collectives"] > 0
    assert (counts["syncs"], counts["polls"], counts["pageable_copies"]) == (0, 0, 0)


@pytest.mark.parametrize("fused", [False, True])
@SETUPS
@on_device(2)
def test_a_loss_scaler_waits_at_most_once_more_than_with_ddp(wrap, grad_sync, fused):
    def count(job):
        scaler, inputs = torch.amp.GradScaler(simdevice.DEVICE), batch(0)

        def step():
            job.opt.zero_grad()
            scaler.scale(job.model(inputs).sum()).backward()
            scaler.unscale_(job.opt)
            clip(job)
            scaler.step(job.opt)
            scaler.update()

        return steady(step)

    plain = count(start(True, sharded=False, optimizer=SGD(fused=fused)))
    ours = count(start(wrap, optimizer=SGD(fused=fused), grad_sync=grad_sync))
    assert ours["syncs"] <= plain["syncs"] + 1 and ours["polls"] == 0


@on_device(2)
def test_weights_that_are_edited_alike_raise_no_alarm_and_others_do():
    def loop(job):
        for _ in range(3):
            train(job, 1)
            clamp(job)

    job = compare(loop)
    with torch.no_grad():
        job.module[2].bias.add_(rank())
    with pytest.warns(UserWarning, match=r"parameter 3 \(2.bias\) holds other values on rank 1"):
        train(job, 2)


@SETUPS
@on_device(2)
def test_a_plain_step_has_three_exchanges_between_the_hosts(wrap, grad_sync):
    job, posts, post = start(wrap, grad_sync=grad_sync), [], Link.post
    train(job, 3, clip)
    Link.post = lambda link, tag, sends, *rest: posts.extend(sends) or post(link, tag, sends, *rest)
    train(job, 1, clip)
    assert len(posts) == (1 if wrap and grad_sync == "external" else 3)  # DDP needs none


@on_device(2)
def test_master_weights_take_no_kernel_for_each_tensor():
    def kernels(layers, master_dtype):
        def make():
            return nn.Sequential(*(nn.Linear(7, 7) for _ in range(layers))).bfloat16()

        job = start(make_model=make, master_dtype=master_dtype, bucket_cap_mb=25)
        return steady(lambda: train(job, 1, clip))["kernels"]

    few, many = (kernels(n, torch.float32) - kernels(n, None) for n in (10, 40))
    assert few == many > 0


# Streams.


class OnStreams(nn.Module):
    """Each layer runs on a stream of its own, and so does its backward pass."""

    def __init__(self):
        super().__init__()
        self.layers = experts()
        self.streams = [torch.Stream(simdevice.DEVICE) for _ in self.layers]

    def forward(self, x):
        main = torch.accelerator.current_stream()
        for layer, stream in zip(self.layers, self.streams):
            stream.wait_stream(main)
            x.record_stream(stream)
            with stream:
                x = layer(x)
            main.wait_stream(stream)
            x.record_stream(main)
        return x


@pytest.mark.parametrize("grad_sync", ["auto", "all_reduce"])
@pytest.mark.parametrize("bucket_cap_mb", [0.001, 0.005])
@on_device(2)
def test_backward_on_several_streams_frees_nothing_early(grad_sync, bucket_cap_mb):
    def loop(job):
        simdevice.load().reset()
        train(job, 3, clip)
        job.backward(job.loss(5))  # on top of the last
        job.opt.step()
        early.append(simdevice.counts()["freed_in_use"])

    early = []
    compare(loop, OnStreams, grad_sync=grad_sync, bucket_cap_mb=bucket_cap_mb)
    assert early[1] == 0


# A save on one rank.


def save_alone(job):
    if rank() == 0:
        time.sleep(0.1)  # the peer has run ahead as far as it can
        return copy.deepcopy(job.opt.state_dict()["state"])


@pytest.mark.parametrize(
    ("wrap", "grad_sync", "ddp"),
    [
        (False, "auto", {}),
        (True, "auto", {}),
        (True, "auto", {"static_graph": True}),
        (True, "reduce_scatter", {}),
    ],
)
@on_device(2)
def test_one_rank_saves_while_the_peer_holds_the_drivers_lock(wrap, grad_sync, ddp):
    job = start(grad_sync=grad_sync, timeout=timedelta(seconds=10))
    if wrap:
        job.model = DistributedDataParallel(job.module, **ddp)
    simdevice.load().lock_driver_while_waiting(True)
    for step in range(4):
        train(job, 1)
        state = save_alone(job)
        assert rank() or [entry["step"] for entry in state.values()] == [step + 1] * 6


@on_device(2)
def test_the_answering_rank_makes_no_stream_and_no_buffer():
    job = start()
    train(job, 1)
    simdevice.load().reset()
    save_alone(job)
    dist.barrier()
    counts = simdevice.counts()
    if rank() == 1:
        assert counts["bytes_to_host"] > 0
        made = "streams", "pinned_allocations", "allocations", "pageable_copies"
        assert [counts[key] for key in made] == [0] * 4


@on_device(2)
def test_a_stall_in_the_users_collective_ends_with_the_remedy():
    job = start()
    train(job, 1)
    monitor._STALL_SECONDS = 0.5
    simdevice.load().lock_driver_while_waiting(True)
    if rank() == 0:
        with pytest.raises(RuntimeError, match=r"rank 1 began to send .* dist\.barrier\(\)"):
            save_alone(job)
    dist.all_reduce(torch.ones(1))


# Communicators.


@on_device(2)
def test_one_communicator_serves_all_optimizers():
    def communicators():
        return simdevice.counts()["communicators"] - users

    users = simdevice.counts()["communicators"]
    jobs = [start() for _ in range(3)]
    for job in jobs:
        train(job, 2)
    assert communicators() == 1
    del jobs, job
    for pause in (0.3, *[n / 1000 for n in range(8)]):  # the team has ended, or is just ending
        job = None
        gc.collect()
        time.sleep(pause)
        job = start()
        train(job, 1)
        assert communicators() == 1
    job.opt.close()
    del job
    gc.collect()
    assert communicators() == 0


@on_device(2)
def test_an_unknown_backend_is_shared_with_a_warning():
    _torch.backends.backend_maker = lambda group, device: None
    with pytest.warns(UserWarning, match="cannot make a communicator of its own .* simccl"):
        compare(lambda job: train(job, between=clip))


@pytest.mark.skipif(not dist.is_nccl_available(), reason="this torch was built without NCCL")
def test_the_callers_nccl_options_are_carried_over():
    given = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    given.config.max_ctas, given.config.net_name, given.group_name = 7, "Socket", "theirs"
    ours = _torch.backends.nccl_options(_torch.backends.nccl_settings(given))
    assert ours.is_high_priority_stream and ours.group_name != "theirs"
    assert (ours.config.max_ctas, ours.config.net_name) == (7, "Socket")


# DDP's own buckets.


def wide():
    return nn.Sequential(nn.Linear(7, 300), nn.Tanh(), nn.Linear(300, 300))


@on_device(2)
def test_a_wrapper_that_is_taken_over_holds_no_buckets():
    def held(wrap):
        gc.collect()
        before = simdevice.counts()["allocated"]
        job = start(wrap, wide, grad_sync="reduce_scatter", bucket_cap_mb=0.1)
        train(job, 3)
        nbytes = simdevice.counts()["allocated"] - before
        job.opt.close()
        return nbytes

    assert held(True) == held(False)


def average_in_a_hook(job):
    job.model.register_comm_hook(None, allreduce_hook)


def close(job):
    if job.sharded:
        job.opt.close()
    job.opt = torch.optim.SGD(job.module.parameters(), lr=0.05)


def drop(job):
    job.opt = torch.optim.SGD(job.module.parameters(), lr=0.05)
    gc.collect()


@pytest.mark.filterwarnings("ignore:DistributedDataParallel keeps averaging")
@pytest.mark.parametrize("hand_back", [close, drop, average_in_a_hook])
@ranks(2, simulated=True)
def test_the_wrapper_works_as_before_when_it_gets_the_reduction_back(hand_back):
    def loop(job):
        train(job, 3, clip)
        hand_back(job)
        return train(job, 3, lambda job, step: [p.grad.clone() for p in job.module.parameters()])

    compare(loop, wrap=True, grad_sync="reduce_scatter")


@on_device(2)
def test_a_wrapper_that_was_taken_over_can_be_copied():
    job = start(True, grad_sync="reduce_scatter")
    train(job, 2)
    twin = copy.deepcopy(job.model)
    twin(batch(0)).sum().backward()
    grads = [p.grad.cpu() for p in twin.parameters()]
    assert all(map(torch.equal, *everyones(grads)))
