"""Groups that are cut by elements beside groups that stay whole."""

import pytest
import torch

from benchmarks.dryrun.cells import SHAPES
from benchmarks.dryrun.model import build_model
from benchmarks.dryrun.muon import MuonWithAdamW
from tests.harness import ranks
from tests.reference import ADAMW, compare, mlp, train
from zero1_optim import ShardedOptimizer, estimate_memory
from zero1_optim.layout.parameters import Parameters, Partition
from zero1_optim.layout.plan import make_plan


class Signs(torch.optim.Optimizer):
    """Elementwise, until one of its options is on."""

    def __init__(self, params, lr=0.01, scaled=False, limit=None, history=False, logged=False):
        options = {"scaled": scaled, "limit": limit, "history": history, "logged": logged}
        super().__init__(params, {"lr": lr, **options})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state, grad = self.state[p], p.grad
                if group["limit"] and grad.norm() > group["limit"]:
                    grad = grad * group["limit"] / grad.norm()
                mean = state.setdefault("mean", torch.zeros_like(p)).lerp_(grad, 0.5)
                if group["history"]:
                    state["history"] = [grad.clone()]
                if group["logged"]:
                    state["norm"] = grad.norm()
                p.sub_(mean / (mean.norm() if group["scaled"] else 1), alpha=group["lr"])


def by_shape(module, **vectors):
    first, *rest = module.parameters()
    return [
        {"params": [p for p in rest if p.dim() == 2]},
        {"params": [first, *(p for p in rest if p.dim() == 1)], **vectors},
    ]


@ranks(3)
def test_a_group_is_cut_when_it_says_so_or_its_class_is_known():
    for optimizer, vectors, expected in (
        ({"cls": Signs}, {"partition": "elements"}, "elements in group 1, else tensors"),
        ({"cls": Signs}, {}, "tensors"),
        ({"cls": MuonWithAdamW}, {"use_muon": False}, "elements in group 1, else tensors"),
        (ADAMW(), {"partition": "tensors"}, "elements in group 0, else tensors"),
    ):
        groups = lambda module: by_shape(module, **vectors)  # noqa: B023, E731
        tol = 1e-3 if optimizer["cls"] is MuonWithAdamW else 2e-6  # it works in bf16
        job = compare(optimizer=optimizer, groups=groups, wrap=True, tol=tol)
        assert f"partition: {expected}, over 3" in job.opt.summary()


@pytest.mark.parametrize(
    "option", [{"scaled": True}, {"limit": 1e6}, {"history": True}, {"logged": True}]
)
def test_a_false_claim_is_refused(option):
    with pytest.raises(ValueError, match="Signs needs whole tensors in group 1"):
        ShardedOptimizer(Signs, by_shape(mlp(), partition="elements", **option))


def test_other_bad_claims():
    optimizer = ShardedOptimizer(torch.optim.Adafactor, mlp().parameters())
    with pytest.raises(ValueError, match="Adafactor needs whole tensors in group 1"):
        optimizer.add_param_group({"params": mlp().parameters(), "partition": "elements"})
    with pytest.raises(ValueError, match="\"partition\" of group 1 must be one of.*not 'rows'"):
        optimizer.add_param_group({"params": mlp().parameters(), "partition": "rows"})
    assert len(optimizer.param_groups) == 1


class MuonSigns(Signs):
    step = Signs.step


@ranks(2)
def test_an_option_that_is_switched_on_later_gets_whole_tensors():
    def loop(job):
        train(job, 2)
        assert not job.sharded or "elements in group 1" in job.opt.summary()
        job.opt.param_groups[1]["scaled"] = True
        train(job, 3)

    groups = lambda module: by_shape(module, use_muon=False)  # noqa: E731
    job = compare(loop, optimizer={"cls": MuonSigns}, groups=groups, wrap=True)
    assert "partition: tensors" in job.opt.summary()


@pytest.mark.parametrize("world_size", [8, 64])
def test_a_llama_with_muon_is_balanced(world_size):
    model = build_model(SHAPES["1b"], torch.float32, "meta")
    matrices = [p for p in model.blocks.parameters() if p.dim() == 2]
    rest = [p for p in model.parameters() if p not in set(matrices)]
    groups = [{"params": matrices}, {"params": rest, "use_muon": False}]
    estimate = estimate_memory(groups, world_size=world_size, base_cls=MuonWithAdamW)
    assert estimate.state_bytes <= 1.1 * estimate.unsharded.state_bytes / world_size
    specs = Parameters(groups).specs(Partition((False, True), orthogonalizes=True))
    plan = make_plan(specs, world_size, 100 << 20)
    work = [
        sum(specs[n].work for n in plan.parts(r) if not specs[n].divisible)
        for r in range(world_size)
    ]
    assert max(work) <= 1.1 * sum(work) / world_size
