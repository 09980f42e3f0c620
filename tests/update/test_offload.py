"""offload_state=True, on the simulated device."""

import functools

import pytest
import torch
from torch import nn

from tests import simdevice
from tests.engine.test_device import start, steady
from tests.harness import SIMULATED, cpu_only, ranks
from tests.reference import ADAMW, SGD, assert_same, batch, clip, compare, mlp, size, train, whole
from zero1_optim import ShardedOptimizer, estimate_memory, load_checkpoint, save_checkpoint
from zero1_optim.__main__ import main

on_device = functools.partial(ranks, backend=SIMULATED)


def tensors(job):
    return [value for entry in job.opt.local_state().values() for value in entry.values()]


def busy_loop(job):
    """Accumulation, a loss scaler, clipping, and edits of weights and of state."""
    scaler = torch.amp.GradScaler(simdevice.DEVICE, init_scale=64)
    if job.sharded:
        job.opt.overlap_gather(job.model)
    for step in range(8):
        job.backward(scaler.scale(job.loss(step)) * (torch.inf if step == 3 else 1))
        if step % 2:
            scaler.unscale_(job.opt)
            clip(job)
            scaler.step(job.opt)
            scaler.update()
            job.opt.zero_grad()
            job.module[2].weight.data.mul_(0.9)
            with whole(job, job.module[0].weight):
                for value in job.opt.state[job.module[0].weight].values():
                    value.view(-1)[3:9] = 0.5
    job.norms.pop(1)  # of the step that overflowed


@on_device(1, 3)
def test_parity():
    for optimizer in (ADAMW(), SGD(), {"cls": torch.optim.Adafactor, "lr": 0.01}):
        job = compare(busy_loop, optimizer=optimizer, offload_state=True)
        assert tensors(job) and all(value.is_cpu for value in tensors(job))
    assert "the state is on cpu (offloaded)" in job.opt.summary()


@on_device(1, 2)
def test_masters_and_checkpoints_with_the_option_on_and_off(tmp_path):
    def make(offload_state):
        options = {"master_dtype": torch.float32, "offload_state": offload_state}
        return start(make_model=lambda: mlp().bfloat16(), **options)

    def edit(job, step):
        job.module[2].bias.data.fill_(step)

    on, off = make(True), make(False)
    for job in (on, off):
        train(job, 3, edit)
    assert_same(on.opt.state_dict(), off.opt.state_dict())
    for saver, loader, background in ((on, make(False), True), (off, make(True), False)):
        save_checkpoint(tmp_path, saver.module, saver.opt, background=background)
        train(saver, 2)
        load_checkpoint(tmp_path, loader.module, loader.opt)
        train(loader, 2)
        assert_same(loader.opt.state_dict(), saver.opt.state_dict())
    simdevice.load().reset()
    before = simdevice.counts()["allocated"]
    on.opt.load_state_dict(on.opt.state_dict())
    assert simdevice.counts()["peak"] == before and all(value.is_cpu for value in tensors(on))


@on_device(1, 2)
def test_only_own_gradients_and_weights_travel():
    job = start(make_model=lambda: nn.Linear(7, 4000), offload_state=True, bucket_cap_mb=0.01)
    inputs, own = batch(0), 8 * 4000 * 4 // size()

    def step():
        job.opt.zero_grad()
        job.model(inputs).sum().backward()
        clip(job)
        job.opt.step()

    counts = steady(step)
    assert counts["bytes_to_host"] == pytest.approx(2 * own, rel=0.01)
    assert counts["bytes_to_device"] == pytest.approx(own, rel=0.01)
    assert counts["syncs"] == 2 and counts["pageable_copies"] == counts["polls"] == 0  # 2 waves


@on_device(1)
def test_a_class_that_needs_the_device_is_refused():
    class OnlyThere(torch.optim.SGD):
        def step(self, closure=None):
            assert not self.param_groups[0]["params"][0].is_cpu, "no CPU kernel"

    for cls, options, reason in (
        (OnlyThere, {}, "AssertionError: no CPU kernel"),
        (torch.optim.AdamW, {"capturable": True}, "capturable=True"),
    ):
        with pytest.raises(ValueError, match=f"{cls.__name__} cannot run with offload.*{reason}"):
            ShardedOptimizer(cls, mlp().parameters(), offload_state=True, **options)


@cpu_only
@ranks(2)
def test_cpu_parameters_are_left_alone():
    on, off = (compare(optimizer=ADAMW(), offload_state=value) for value in (True, False))
    assert_same(on.opt.state_dict(), off.opt.state_dict(), 0)


def test_estimates(capsys):
    usual = estimate_memory("1B", world_size=8)
    offloaded = estimate_memory("1B", world_size=8, offload_state=True)
    assert offloaded.total_bytes == usual.total_bytes - usual.state_bytes
    assert usual.host_bytes == 0 and 1e9 < offloaded.host_bytes < 1.2e9
    hybrid = estimate_memory("1B", world_size=64, shard_size=8)
    assert (hybrid.state_bytes, hybrid.communicator_bytes) == (usual.state_bytes, 2 * 10**9)
    with pytest.raises(ValueError, match="does not divide"):
        estimate_memory("1B", world_size=8, shard_size=3)
    main("estimate --params 1B --world-size 1 --offload-state".split())
    lines = [line.split()[:4] for line in capsys.readouterr().out.splitlines()]
    assert ["device", "total", "8.00", "GB"] in lines and ["host", "8.84", "GB", "0"] in lines
