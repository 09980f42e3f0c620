"""offload_state=True, on the simulated device."""

import copy
import functools
import io

import pytest
import torch
from torch import nn

from tests import packages, simdevice
from tests.engine.test_device import start, steady
from tests.harness import SIMULATED, cpu_only, ranks, run
from tests.reference import (
    ADAMW,
    SGD,
    TINY_BUCKETS,
    Job,
    assert_same,
    batch,
    clip,
    compare,
    mlp,
    size,
    train,
    whole,
)
from zero1_optim import estimate_memory, load_checkpoint, save_checkpoint
from zero1_optim.__main__ import main

on_device = functools.partial(ranks, backend=SIMULATED)
MASTERS = {"master_dtype": torch.float32}


def tensors(job):
    values = (value for entry in job.opt.local_state().values() for value in entry.values())
    return [value for value in values if isinstance(value, torch.Tensor) and value.dim()]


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
    on.opt.load_state_dict(on.opt.state_dict())  # which also ends the last step's checks
    simdevice.load().reset()
    before = simdevice.counts()["allocated"]
    on.opt.load_state_dict(on.opt.state_dict())
    assert simdevice.counts()["peak"] <= before + 6 * 4  # step counts
    assert all(value.is_cpu for value in tensors(on))


@on_device(1, 2)
def test_only_the_ranks_state_travels():
    job = start(make_model=lambda: nn.Linear(7, 4000), offload_state=True, bucket_cap_mb=0.01)
    inputs, own = batch(0), 8 * 4000 * 4 // size()

    def step():
        job.opt.zero_grad()
        job.model(inputs).sum().backward()
        clip(job)
        job.opt.step()

    counts = steady(step)
    assert counts["bytes_to_host"] == pytest.approx(2 * own, rel=0.01)
    assert counts["bytes_to_device"] == pytest.approx(2 * own, rel=0.01)
    assert counts["syncs"] == 1 and counts["pageable_copies"] == counts["polls"] == 0
    assert counts["freed_in_use"] == 0


class Counting(torch.optim.Optimizer):
    """Counts its calls in its groups, or on the object. It has no kernel for the CPU."""

    calls = 0

    def __init__(self, params, lr=0.05, where="group"):
        super().__init__(params, {"lr": lr, "where": where})

    @torch.no_grad()
    def step(self):
        self.steps = getattr(self, "steps", 0) + (self.defaults["where"] == "object")
        Counting.calls += 1
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for p in (p for p in group["params"] if p.grad is not None):
                mean = self.state[p].setdefault("mean", torch.zeros_like(p))
                assert not (p.is_cpu or mean.is_cpu)
                p.sub_(mean.lerp_(p.grad, 0.5) / mean.norm(), alpha=group["lr"] / group["count"])


@on_device(1, 2)
def test_the_result_is_the_same_bit_for_bit():
    def result(optimizer, options, offload_state):
        job = Job(True, lambda: mlp(bias=optimizer["cls"] is not muon), False, options)
        options.update(offload_state=offload_state, bucket_cap_mb=TINY_BUCKETS)
        job.module.to(torch.bfloat16 if "master_dtype" in options else torch.float32)
        job.opt = job.optimizer(job.module.parameters(), **optimizer)
        train(job, 2, clip)
        job.opt.load_state_dict(copy.deepcopy(job.opt.state_dict()))
        Counting.calls = 0
        train(job, 2, clip)
        return job.module.state_dict(), job.opt.state_dict()

    muon = getattr(torch.optim, "Muon", torch.optim.Adafactor)
    for optimizer, options in (
        (ADAMW(fused=True), {}),
        (ADAMW(), {"master_dtype": torch.float32}),
        ({"cls": torch.optim.Adagrad, "initial_accumulator_value": 0.1}, {}),
        ({"cls": muon, "lr": 0.01}, {}),
        ({"cls": Counting, "where": "object"}, {}),
        ({"cls": Counting}, {}),
    ):
        off, on = (result(optimizer, options, offload_state) for offload_state in (False, True))
        assert_same(on, off, 0)
        assert (Counting.calls == 2) == (optimizer.get("where") == "object") or size() > 1
    assert size() > 1 or Counting.calls > 2


def bitsandbytes_class(name):
    """The package's kernel for the CPU is written in Python, and so serves the device too."""
    cls = getattr(packages.load("bitsandbytes").optim, name)
    kernel = packages.load("bitsandbytes.backends.cpu.ops")._optimizer_update_8bit_blockwise_cpu
    torch.library.impl("bitsandbytes::optimizer_update_8bit_blockwise", "PrivateUse1", kernel)
    return cls


def plain_tensors(value):
    """Quantised state is a subclass that keeps its codes and scales in attributes."""
    if hasattr(value, "__tensor_flatten__"):
        value = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list):
        return [tensor for item in value for tensor in plain_tensors(item)]
    return [value] if isinstance(value, torch.Tensor) and value.dim() else []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "name"),
    [("bitsandbytes", "AdamW8bit"), ("torchao", "AdamW8bit"), ("torchao", "AdamW4bit")],
)
@pytest.mark.parametrize("world_size", [1, 2])
def test_quantised_adam(package, name, world_size, tmp_path):
    def make(cls, sharded, dtype, **options):
        def model():
            return nn.Sequential(nn.Linear(7, 64), *(nn.Linear(64, 64) for _ in range(12))).to(
                dtype
            )

        job = Job(sharded, model, size() > 1, {"bucket_cap_mb": 0.02, **options})
        job.opt = job.optimizer(job.module.parameters(), cls, lr=0.01)
        return job

    def result(job):
        state = job.opt.state_dict()["state"]
        return copy.deepcopy((job.module.state_dict(), plain_tensors(state)))

    def check_offloaded(job):
        held = plain_tensors(list(job.opt.local_state().values()))
        assert any(tensor.dtype is torch.uint8 for tensor in held)
        assert all(tensor.is_cpu for tensor in held)
        job.backward(job.loss(0))
        simdevice.load().reset()
        job.opt.step()
        counts, nbytes = simdevice.counts(), sum(tensor.nbytes for tensor in held)
        assert counts["pageable_copies"] == counts["freed_in_use"] == 0
        assert counts["pinned_allocations"] <= 2  # for the ranks' checks
        assert counts["bytes_to_host"] == pytest.approx(nbytes, rel=0.05)
        assert all(t.is_pinned() for t in plain_tensors(list(job.opt.local_state().values())))

    def body():
        if package == "torchao":
            cls = getattr(packages.load("torchao.optim"), name)
        else:
            cls = bitsandbytes_class(name)
        for dtype, options in ((torch.float32, {}), (torch.bfloat16, MASTERS)):
            on, off = (make(cls, True, dtype, offload_state=v, **options) for v in (True, False))
            for job in (on, off):
                train(job, 3, clip)
            check_offloaded(on)
            off.backward(off.loss(0))
            off.opt.step()
            assert_same(result(on), result(off), 0)
            if not options and size() == 1:
                train(plain := make(cls, False, dtype), 3, clip)
                plain.backward(plain.loss(0))
                plain.opt.step()
                assert_same(result(on), result(plain), 0)
            save_checkpoint(tmp_path, on.module, on.opt)
            resumed = make(cls, True, dtype, offload_state=True, **options)
            load_checkpoint(tmp_path, resumed.module, resumed.opt)
            torch.save(off.opt.state_dict(), file := io.BytesIO())
            on.opt.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
            for job in (on, resumed, off):
                train(job, 2)
            for job in (on, resumed):
                check_offloaded(job)
            off.backward(off.loss(0))
            off.opt.step()
            assert_same([result(on), result(resumed)], [result(off)] * 2, 0)

    if not packages.installed(package):
        pytest.skip(f"needs {package}")
    run(world_size, body, backend=SIMULATED, timeout=200)


@cpu_only
@ranks(2)
def test_cpu_parameters_are_left_alone():
    on, off = (compare(optimizer=ADAMW(), offload_state=value) for value in (True, False))
    assert_same(on.opt.state_dict(), off.opt.state_dict(), 0)


def test_estimates(capsys):
    usual = estimate_memory("1B", world_size=8)
    offloaded = estimate_memory("1B", world_size=8, offload_state=True)
    assert offloaded.total_bytes == pytest.approx(usual.total_bytes - usual.state_bytes, rel=0.01)
    assert usual.host_bytes == 0 and offloaded.host_bytes == usual.state_bytes
    averaged = estimate_memory("1B", world_size=8, weight_averages=2)
    assert averaged.state_bytes == usual.state_bytes + 2 * 4 * 10**9 // 8
    hybrid = estimate_memory("1B", world_size=64, shard_size=8)
    assert (hybrid.state_bytes, hybrid.communicator_bytes) == (usual.state_bytes, 2 * 10**9)
    with pytest.raises(ValueError, match="does not divide"):
        estimate_memory("1B", world_size=8, shard_size=3)
    main("estimate --params 1B --world-size 1 --offload-state".split())
    lines = [line.split()[:4] for line in capsys.readouterr().out.splitlines()]
    assert ["device", "total", "8.24", "GB"] in lines and ["host", "8.00", "GB", "0"] in lines
