"""Under a wrapper on an accelerator the all-gather overlaps forward, and no read is early."""

import copy
import ctypes
import functools
import io
import os
import threading
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.parallel import DistributedDataParallel as DDP

from tests import simdevice
from tests.harness import SIMULATED, ranks
from tests.reference import ADAMW, clip, compare, mlp, train
from zero1_optim.update.overlap import overlap

on_device = functools.partial(ranks, backend=SIMULATED)


def with_late_collectives():
    overlap.LEAST_MEAN_BYTES = 0
    simdevice.load().delay_collectives(0.005)


def under_way(job):
    return [type(param) is not nn.Parameter for param in job.module.parameters()]


def assigned_to_data(param):
    other = torch.empty_like(param, device="meta").new_empty(0, device=param.device)
    other.data = param
    return other


def in_a_thread(param):
    found = []
    (thread := threading.Thread(target=lambda: found.append(param.detach().clone()))).start()
    thread.join()
    return found[0]


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    assert b"zero1" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def by_pointer(param):
    memory = (ctypes.c_float * param.numel()).from_address(param.data_ptr())
    return torch.tensor(list(memory))


def by_operator(param):
    return torch.ops.aten.mul.Scalar(param, 2)


class Marked(torch.Tensor):
    pass


ROUTES = [
    torch.tensor,
    torch.as_tensor,
    nn.Parameter,
    copy.deepcopy,
    assigned_to_data,
    in_a_thread,
    through_a_file,
    by_pointer,
    lambda p: p.data,
    lambda p: torch.tensor(p.tolist()),
    lambda p: p.as_subclass(Marked).as_subclass(torch.Tensor),
    lambda p: torch.zeros(1).new_tensor(p),
    by_operator,
    lambda p: torch._foreach_add([p], 1)[0],
    lambda p: torch.jit.CompilationUnit("def f(x):\n  return x * 2\n").f(p),
]


@on_device(2)
def test_no_route_reads_an_old_weight():
    def loop(job):
        seen = []
        for route in ROUTES:
            train(job, 1)
            assert not job.sharded or all(under_way(job))
            seen.append(route(job.module[2].weight).detach().clone())
        train(job, 1)
        return seen, through_a_file(job.module).state_dict()

    warnings.simplefilter("ignore")
    with_late_collectives()
    compare(loop, optimizer=ADAMW(), wrap=True)


@on_device(2)
def test_memory_that_has_another_holder_is_awaited_in_the_step():
    def loop(job):
        train(job, 1)
        first, second, third = (layer.weight for layer in job.module[::2])
        kept, storage = (
            [first.data, job.module.state_dict()["2.weight"][3]],
            third.untyped_storage(),
        )
        seen = []
        for _ in range(2):
            train(job, 1)
            assert not job.sharded or under_way(job) == [False, True] * 3
            seen.append([*map(torch.clone, kept), torch.empty(0).set_(storage).clone()])
        del kept, storage
        train(job, 1)
        assert not job.sharded or all(under_way(job))
        return seen

    with_late_collectives()
    compare(loop, wrap=True)


class Raw(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, bias):
        assert type(bias) is nn.Parameter
        return inputs + bias

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.sum(0)


class WithAKernel(nn.Sequential):
    def __init__(self):
        super().__init__(*mlp())
        self.shift, self.peeks = nn.Parameter(torch.zeros(7)), False

    def forward(self, inputs):
        if self.peeks:
            with torch._C.DisableTorchFunctionSubclass():
                self[4].weight.data_ptr()
        return super().forward(Raw.apply(inputs, self.shift))


@on_device(2)
def test_a_custom_functions_parameter_is_awaited_and_a_sudden_pointer_raises():
    with_late_collectives()
    job = compare(make_model=WithAKernel, wrap=True)
    train(job, 1)
    assert under_way(job) == [False] + [True] * 6
    job.module.peeks = True
    with pytest.raises(RuntimeError, match="raw pointer.*ZERO1_OPTIM_DISABLE=overlap"):
        job.loss(0)
    os.environ["ZERO1_OPTIM_DISABLE"] = "overlap"
    job = compare(wrap=True)
    train(job, 1)
    assert not any(under_way(job))


@on_device(2)
def test_a_scripted_model_and_a_graph_that_outlives_a_fused_step():
    def loop(job):
        kept = job.loss(9)
        train(job, 3)
        kept.backward()
        return clip(job)

    warnings.simplefilter("ignore")
    with_late_collectives()
    compare(loop, optimizer=ADAMW(fused=True), wrap=True)
    compare(make_model=lambda: torch.jit.script(mlp()), wrap=True)


@ranks(2, simulated=True)
def test_it_stays_off_where_it_does_not_pay():
    job = compare(wrap=True)
    train(job, 1)
    assert not any(under_way(job))


def in_place(module, backend):
    for layer in module[::2]:
        layer.compile(backend=backend)


def by_wrapping(module, backend):
    for index in (0, 2, 4):
        module[index] = torch.compile(module[index], backend=backend)


def only_forward(module, backend):
    for layer in module[::2]:
        layer.forward = torch.compile(layer.forward, backend=backend)


class Block(nn.Linear):
    def forward(self, inputs):
        return nn.functional.linear(inputs, self.weight, self.bias).sin()


def blocks():
    return nn.Sequential(Block(7, 7), nn.Tanh(), Block(7, 7), nn.Tanh(), Block(7, 7))


@pytest.mark.parametrize(
    "compile_",
    [in_place, *(pytest.param(c, marks=pytest.mark.slow) for c in (by_wrapping, only_forward))],
)
@on_device(2)
def test_blocks_that_are_compiled_overlap_and_are_compiled_once(compile_):
    def loop(job):
        torch.compiler.reset()
        compile_(job.module, backend := CompileCounterWithBackend("aot_eager"))
        seen = []
        job.module[3].register_forward_hook(lambda *_: seen.append(under_way(job)))
        train(job, 1)
        first = backend.frame_count
        train(job, 3)
        assert backend.frame_count == first > 0
        assert not job.sharded or seen[1:] == [[False] * 4 + [True] * 2] * 3

    with_late_collectives()
    compare(loop, blocks, wrap=True)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("eager", marks=pytest.mark.slow)])
@on_device(2)
def test_a_model_that_is_compiled_whole_keeps_ddps_graph_splits(backend):
    def loop(job):
        torch.compiler.reset()
        counter, job.wrapped = CompileCounterWithBackend(backend), True
        job.model = torch.compile(DDP(job.module, bucket_cap_mb=1), backend=counter)
        torch._dynamo.config.optimize_ddp = True
        train(job, 4)
        graphs = counter.frame_count
        job.opt.zero_grad()
        loss = job.loss(9)
        job.module[0].weight.register_hook(lambda _: simdevice.load().note("last gradient"))
        simdevice.load().reset()
        loss.backward()
        job.opt.step()
        log = simdevice.load().log()
        assert not job.sharded or log.index("last gradient") > 0
        train(job, 2)
        assert counter.frame_count == graphs
        assert graphs > 1
        return graphs if backend == "aot_eager" else None

    with_late_collectives()
    compare(
        loop,
        lambda: nn.Sequential(Block(7, 600), Block(600, 600), Block(600, 600), Block(600, 7)),
        tol=2e-5,
        bucket_cap_mb=1,
    )
