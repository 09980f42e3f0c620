"""Optimizer classes and options: what is accepted, how it is divided, and what is refused."""

import pickle
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zero1_optim
from tests.harness import ranks
from tests.reference import SGD, compare, mlp, obstacle, rank, train
from zero1_optim import ShardedAdamW, ShardedOptimizer, sharded


class Rule(torch.optim.Optimizer):
    """A third party's elementwise optimizer, with the habits that those have."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})
        self.calls = 0

    def direction(self, param, everything):
        return param.grad

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        everything = [
            p for group in self.param_groups for p in group["params"] if p.grad is not None
        ]
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for param in filter(lambda p: p.grad is not None, group["params"]):
                previous = self.state[param].get("last", 0)
                self.state[param] = {"last": self.direction(param, everything) + previous / 2}
                rate = group["lr"] / group["count"] * self.calls**0.5
                param.data = param.data - rate * self.state[param]["last"]


class Layerwise(Rule):
    def direction(self, param, everything):
        return param.grad * param.norm() / (param.grad.norm() + 1)


class Modelwide(Rule):
    def direction(self, param, everything):
        return param.grad / max(sum(p.grad.norm() for p in everything), 1)


class Anchored(torch.optim.Optimizer):
    """Copies the weights in its constructor, keeps a gradient, and asks for entries by ``in``."""

    def __init__(self, params):
        super().__init__(params, {})
        self.params = self.param_groups[0]["params"]
        for param in (p for p in self.params if p.dim() == 2):
            self.state[param]["start"] = param.detach().clone()

    @torch.no_grad()
    def step(self, closure=None):
        for param in self.params:
            if param not in self.state:
                self.state[param] = {"start": param.clone()}
            state = self.state[param]
            param -= (2 * param.grad - state.get("last", 0) + param - state["start"]) / 10
            state["last"] = param.grad


class Signs(Rule):
    def direction(self, param, everything):
        return param.grad * sum(p.grad.sign().sum().abs() for p in everything)


class Noisy(Rule):
    def direction(self, param, everything):
        return param.grad + torch.randn_like(param) * random.random()


class Sharpness(Rule):
    def step(self, closure=None):
        closure()
        closure()


@ranks(3)
def test_other_packages_classes():
    def loop(job):
        train(job)
        job.opt.defaults["lr"] = 0.2
        job.opt.add_param_group({"params": job.module[4].parameters()})
        train(job)
        return job.opt.param_groups[0]["count"]

    compare(optimizer={"cls": Anchored})
    for cls, partition in ((Layerwise, "auto"), (Rule, "auto"), (Rule, "elements")):
        job = compare(
            loop, optimizer={"cls": cls}, groups=lambda m: m[:3].parameters(), partition=partition
        )
        assert f"partition: {partition.replace('auto', 'tensors')}," in job.opt.summary()


@pytest.mark.parametrize("cls", [torch.optim.LBFGS, Modelwide, Signs, Sharpness])
def test_classes_that_need_the_whole_model_stay_plain(cls):
    assert "whole model" in obstacle(cls)
    with pytest.raises(ValueError, match=f"{cls.__name__} cannot be sharded"):
        ShardedOptimizer(cls, mlp().parameters(), master_dtype=torch.float64)


@pytest.mark.parametrize(
    "cls", [torch.optim.Adafactor, getattr(torch.optim, "Muon", Layerwise), Layerwise]
)
def test_classes_that_need_whole_tensors_are_not_cut(cls):
    with pytest.raises(
        ValueError, match=f'{cls.__name__} needs whole tensors.*partition="tensors"'
    ):
        ShardedOptimizer(cls, mlp(bias=False).parameters(), partition="elements")


def test_a_wrapper_that_builds_its_own_optimizer_is_refused():
    class Masking(torch.optim.Optimizer):
        param_groups = property(lambda self: self.optimizer.param_groups)

        def __init__(self, params):
            self.optimizer = torch.optim.AdamW(params)

    with pytest.raises(TypeError, match=r"wraps another optimizer.*Masking\(ShardedAdamW"):
        ShardedOptimizer(Masking, mlp().parameters())


def test_the_probe_does_not_take_a_constant_for_a_count():
    class Projecting(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {})
            self.repeats = 2  # as in Aida

        def step(self):
            seen.add(self.repeats)
            for param in self.param_groups[0]["params"]:
                if param.grad is not None:
                    param.data.sub_(param.grad)

    seen = set()
    ShardedOptimizer(Projecting, mlp().parameters())
    assert seen == {2}


def test_the_probe_accepts_noise_and_leaves_the_generators_alone():
    params = list(mlp().parameters())
    before = torch.get_rng_state(), random.getstate()
    ShardedOptimizer(Noisy, params)
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grad_sync": "scatter"}, "grad_sync must be one of 'auto', 'reduce_scatter'"),
        ({"partition": "rows"}, "partition must be one of"),
        ({"bucket_cap_mb": 0}, "bucket_cap_mb must be a positive number"),
        ({"bucket_cap_mb": "25"}, "bucket_cap_mb must be a positive number"),
        ({"bucket_cap_mb": float("nan")}, "bucket_cap_mb must be a positive number"),
        ({"master_dtype": torch.int8}, "master_dtype must be one of"),
        ({"reduce_dtype": "bf16"}, "reduce_dtype must be one of"),
        ({"reduce_dtype": torch.bfloat16, "grad_sync": "external"}, "has no effect"),
        ({"timeout": 30}, "timeout must be a positive datetime.timedelta"),
        ({"process_group": [0, 1]}, "process_group must be a ProcessGroup"),
        ({"lr": -1}, "Invalid learning rate"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        ShardedAdamW(mlp().parameters(), **options)


def test_bad_arguments():
    params = list(mlp().parameters())
    with pytest.raises(TypeError, match="use ShardedOptimizer.from_optimizer"):
        ShardedOptimizer(torch.optim.SGD(params), params)
    with pytest.raises(TypeError, match="no option lr"):
        ShardedOptimizer.from_optimizer(torch.optim.SGD(params), lr=1)
    with pytest.raises(TypeError, match="run a lazy module once"):
        ShardedAdamW(nn.LazyLinear(3).parameters())
    optimizer = ShardedAdamW(params[:2])
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": params[1:]})
    assert len(optimizer.param_groups) == 1
    assert "differentiable=True" in obstacle(torch.optim.AdamW, differentiable=True)


@ranks(2)
def test_parameters_that_cannot_be_sharded():
    memory = torch.ones(4)
    with pytest.warns(UserWarning, match="two tensors over the same memory"):
        ShardedAdamW([nn.Parameter(memory), nn.Parameter(memory)])


def test_the_other_ways_in():
    assert sharded(torch.optim.AdamW) is ShardedAdamW
    optimizer = sharded(torch.optim.SGD)(mlp().parameters(), lr=0.3, partition="tensors")
    restored = pickle.loads(pickle.dumps(optimizer))
    assert type(restored) is sharded(torch.optim.SGD) and isinstance(
        restored, torch.optim.Optimizer
    )
    assert restored.param_groups[0]["lr"] == 0.3


@ranks(2)
def test_summary_adds_up():
    job = compare(optimizer=SGD())
    if rank() == 1:
        rows = [line.split() for line in job.opt.summary().splitlines()]
        owned = [int(row[2].replace(",", "")) for row in rows if row[0] in ("0", "1")]
        assert sum(owned) == sum(p.numel() for p in job.module.parameters())
        assert ["grad_sync:", "reduce_scatter"] in rows and f"{4 * owned[1]:,}" in rows[-2]
    dist.barrier()


def test_the_public_surface():
    names = "ShardedAdamW ShardedOptimizer WeightAverage World estimate_memory init_distributed"
    assert sorted(zero1_optim.__all__) == [
        "NotShardedWarning",
        *names.split(),
        "load_checkpoint",
        "save_checkpoint",
        "sharded",
    ]
