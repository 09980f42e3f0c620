"""Every torch optimizer, partition, transport and mode against the plain optimizer."""

import functools
import inspect

import pytest
import torch
from torch import nn

from tests.harness import cpu_only, ranks, run
from tests.reference import (
    ADAMW,
    SGD,
    Job,
    assert_same,
    batch,
    clip,
    compare,
    mlp,
    rank,
    size,
    train,
    use_native_transport,
)
from zero1_optim import ShardedAdamW, load_checkpoint, save_checkpoint
from zero1_optim.update import proxies

ARGUMENTS = {
    "Adadelta": {"lr": 1.0, "weight_decay": 0.1},
    "Adafactor": {"lr": 0.05},
    "Adagrad": {"lr": 0.05, "eps": 0.1, "initial_accumulator_value": 0.2, "lr_decay": 0.1},
    "Adam": {"lr": 0.05, "eps": 0.1, "amsgrad": True},
    "Adamax": {"lr": 0.05, "eps": 0.1},
    "AdamW": {"lr": 0.05, "eps": 0.1},
    "ASGD": {"lr": 0.05, "t0": 1},
    "Muon": {"lr": 0.02},
    "NAdam": {"lr": 0.05, "eps": 0.1},
    "RAdam": {"lr": 0.05, "eps": 0.1},
    "RMSprop": {"lr": 0.05, "eps": 0.1, "momentum": 0.5, "centered": True},
    "Rprop": {"lr": 0.01},
    "SGD": {"lr": 0.05, "momentum": 0.9, "nesterov": True},
}
clipped = functools.partial(train, between=clip)


def test_no_torch_optimizer_is_left_out():
    classes = {
        name
        for name, cls in vars(torch.optim).items()
        if inspect.isclass(cls) and issubclass(cls, torch.optim.Optimizer)
    }
    assert classes - {"Optimizer", "LBFGS", "SparseAdam"} <= ARGUMENTS.keys()


@pytest.mark.parametrize("native", [False, True], ids=["pairwise", "native"])
@pytest.mark.parametrize("partition", ["auto", "tensors"])
@ranks(1, 3, slow=(2, 4))
def test_every_optimizer(partition, native):
    if native:
        use_native_transport()
    for name, arguments in ARGUMENTS.items():
        if hasattr(torch.optim, name):
            print(name)
            muon = name == "Muon"  # takes matrices only, and works in bfloat16
            compare(
                clipped,
                functools.partial(mlp, bias=not muon),
                {"cls": getattr(torch.optim, name), **arguments},
                partition=partition,
                tol=2e-3 if muon else 2e-6,
            )


@pytest.mark.parametrize("native", [False, True], ids=["pairwise", "native"])
@pytest.mark.parametrize("wrap", [False, True], ids=["bare", "ddp"])
@ranks(1, 2, slow=(3, 4))
def test_every_mode_with_accumulation_and_clipping(wrap, native):
    def loop(job):
        norms = []
        for step in range(0, 12, 4):
            with job.no_sync():
                job.backward(job.loss(step))
            job.backward(job.loss(step + 1))
            job.backward(job.loss(step + 2))
            norms.append(clip(job))
            job.opt.step()
            job.module.zero_grad()
        return norms

    if native:
        use_native_transport()
    for grad_sync in ("auto", "reduce_scatter", "all_reduce", "external"):
        for partition in ("elements", "tensors"):
            print(grad_sync, partition)
            compare(loop, wrap=wrap, grad_sync=grad_sync, partition=partition)


@pytest.mark.parametrize("kernel", ["foreach", "fused"])
@ranks(3)
def test_kernels(kernel):
    compare(clipped, optimizer=ADAMW(**{kernel: True}))
    compare(clipped, optimizer=SGD(**{kernel: True}))


class Odd(nn.Module):
    """Mixed dtypes, complex, 0-dim, empty, strided, tied and frozen parameters."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(7, 7), nn.Linear(7, 7)
        self.second.weight = self.first.weight
        self.double_ = nn.Parameter(torch.randn(300, dtype=torch.float64))
        self.complex = nn.Parameter(torch.randn(13, 11, dtype=torch.complex64))
        self.scalar = nn.Parameter(torch.tensor(0.7))
        self.empty = nn.Parameter(torch.empty(0, 3))
        self.transposed = nn.Parameter(torch.randn(90, 7).t())
        self.gappy = nn.Parameter(torch.randn(14)[::2])
        self.frozen = nn.Parameter(torch.randn(7), requires_grad=False)
        self.counts = nn.Parameter(torch.arange(5), requires_grad=False)

    def forward(self, x):
        x = self.second(self.first(x * self.frozen * self.gappy).tanh()) @ self.transposed
        extra = (self.double_.sin().mean() + self.complex.abs().mean()).float() + self.empty.sum()
        return x * self.scalar * extra / 4


@pytest.mark.parametrize("native", [False, True], ids=["pairwise", "native"])
@ranks(3, slow=(2,), simulated=True)
def test_odd_parameters(native):
    def loop(job):
        for step in range(4):
            job.opt.zero_grad()
            job.backward(job.model(batch(step)).square().mean())
            clip(job)
            job.opt.step()
        return [p.stride() for p in job.module.parameters()]

    if native:
        use_native_transport()
    for partition in ("elements", "tensors"):
        for grad_sync in ("auto", "all_reduce"):
            compare(loop, Odd, ADAMW(), partition=partition, grad_sync=grad_sync)


@pytest.mark.parametrize("partition", ["elements", "tensors"])
@ranks(4, simulated=True)
def test_more_ranks_than_elements(partition):
    def loop(job):
        for step in range(3):
            job.opt.zero_grad()
            job.backward(job.model(batch(step, width=1)).square().mean())
            job.opt.step()
        return bool(job.opt.state)

    compare(loop, lambda: nn.Linear(1, 1), ADAMW(), partition=partition)


@ranks(2, 3)
def test_an_empty_parameter_between_small_ones():
    def loop(job):
        for step in range(3):
            job.opt.zero_grad()
            job.backward(sum((p * (1 + step + rank())).sin().sum() for p in job.module))
            job.opt.step()

    compare(loop, lambda: nn.ParameterList(torch.randn(n) for n in (3, 0, 4, 0, 0, 9)), ADAMW())


@ranks(2)
def test_tensors_larger_than_a_cache_slice():
    def wide():
        return nn.Sequential(nn.Linear(7, 700), nn.Tanh(), nn.Linear(700, 900))

    adagrad = {"cls": torch.optim.Adagrad, **ARGUMENTS["Adagrad"]}
    for optimizer in (ADAMW(), SGD(), adagrad, {"cls": torch.optim.NAdam, "eps": 0.1}):
        compare(clipped, wide, optimizer, bucket_cap_mb=2, tol=1e-5)


@cpu_only
@ranks(3, slow=(2,))
def test_dealt_tensors_are_updated_in_slices_and_saved(tmp_path):
    def squares():
        layers = [nn.Linear(7, 12), *(nn.Linear(12, 12) for _ in range(4))]
        layers[1].weight = nn.Parameter(layers[1].weight.detach().t())
        return nn.Sequential(*layers)

    def loop(job):
        clipped(job, 2)
        if job.sharded:
            plan = job.opt._engine.layout.plan
            assert {bucket.owner for bucket in plan.buckets} == {None, *range(size())}
            save_checkpoint(tmp_path / "checkpoint", job.module, job.opt)
            job.opt.state.clear()
            load_checkpoint(tmp_path / "checkpoint", job.module, job.opt)
        clipped(job, 2)

    proxies.CPU_SLICE_NUMEL = 50
    for name, arguments in ARGUMENTS.items():
        if name not in ("Muon", "Adafactor"):
            print(name)
            optimizer = {"cls": getattr(torch.optim, name), **arguments}
            compare(loop, squares, optimizer, bucket_cap_mb=0.001, tol=1e-5)

    masters = []
    for partition in ("elements", "tensors"):
        options = {"partition": partition, "master_dtype": torch.float32, "bucket_cap_mb": 0.0005}
        job = Job(True, lambda: squares().bfloat16(), False, options)
        job.opt = job.optimizer(job.module.parameters(), **ADAMW())
        train(job, 2)
        masters.append(job.opt.state_dict()["state"])
    assert_same(*masters, tol=1e-5)


@ranks(3, simulated=True)
def test_groups_names_and_schedulers():
    def groups(module):
        named = list(module.named_parameters())
        return [
            {"params": [(n, p) for n, p in named if p.dim() == 2], "weight_decay": 0.3},
            {"params": [(n, p) for n, p in named if p.dim() == 1], "lr": 0.01, "tag": "biases"},
        ]

    def loop(job):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(job.opt, [0.1, 0.02], total_steps=8)
        train(job, 6, lambda job, step: step and scheduler.step())
        return job.opt.state_dict()["param_groups"], job.opt.defaults

    job = compare(loop, optimizer=ADAMW(), groups=groups)
    assert job.opt.param_groups[0]["params"][0] is job.module[0].weight
    compare(groups=lambda module: [{"params": []}, {"params": module.parameters()}])


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
@ranks(2)
def test_a_parameter_listed_twice_is_stepped_twice():
    optimizer = ADAMW(foreach=False)  # torch's kernels for GPUs race on such a parameter
    compare(optimizer=optimizer, groups=lambda m: [*m.parameters(), m[2].weight, m[4].bias])


@ranks(2)
def test_closure():
    def loop(job):
        def closure():
            job.opt.zero_grad()
            job.backward(loss := job.loss(0))
            return loss

        with torch.no_grad():
            return [job.opt.step(closure).detach() for _ in range(3)]

    compare(loop)


@ranks(3)
def test_ranks_start_from_the_first_ranks_weights():
    torch.manual_seed(0)
    expected = Odd()
    torch.manual_seed(rank())
    model = Odd()
    ShardedAdamW(model.parameters())
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("backend", [None, "gloo"])
def test_one_process_is_bit_identical(backend):
    def body():
        for name, arguments in ARGUMENTS.items():
            if hasattr(torch.optim, name):
                model = functools.partial(mlp, bias=name != "Muon")
                compare(clipped, model, {"cls": getattr(torch.optim, name), **arguments}, tol=0)

    run(1, body, backend=backend)
