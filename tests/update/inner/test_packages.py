"""The optimizers of other packages, which are optional: a test skips without its package."""

import copy
from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests import packages
from tests.harness import cpu_only, ranks, run
from tests.packages import EQUAL, RANDOM, UNSHARDED, WRONG, Trial, load, outcomes
from tests.reference import ADAMW, assert_same, compare, mlp, rank
from tests.test_frameworks import launched
from zero1_optim import ShardedOptimizer, sharded

slow = pytest.mark.slow


def needs(*names):
    missing = [name for name in names if not packages.installed(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def schedule_free():
    yield Trial("adamw", load("schedulefree").AdamWScheduleFree, {"lr": 0.01, "warmup_steps": 3})


def lamb():
    yield Trial("clipping", load("timm.optim").Lamb, {"lr": 0.01, "max_grad_norm": 0.01}, tol=1e-7)


def own_sums():
    torch.Tensor.cuda = lambda tensor: tensor  # they add up on a GPU, wherever the model is
    classes = (
        load("prodigyopt").Prodigy,
        load("dadaptation").DAdaptAdam,
        load("dadaptation").DAdaptSGD,
    )

    def adapted(state_dict):
        assert state_dict["param_groups"][0]["d"] > 2e-3

    for cls in classes:
        more = {"tol": 2e-5, "sharded_kw": {"fsdp_in_use": True}, "check": adapted}
        yield Trial(cls.__name__, cls, {"d0": 1e-3}, **more)


def bitsandbytes():
    optim = load("bitsandbytes").optim
    manager = optim.GlobalOptimManager.get_instance()

    def overridden(module):
        """One override goes by the module, and one by the parameter and then its position."""
        manager.initialize()
        manager.register_module_override(module[2], "weight", {"optim_bits": 32})
        manager.override_config(module[0].weight, "optim_bits", 32)
        manager.register_parameters(module.parameters())
        return module.parameters()

    def has_both_widths(state_dict):
        entries = [
            next(v for v in e.values() if isinstance(v, dict))
            for _, e in sorted(state_dict["state"].items())
        ]
        wide = [entry["state1"].dtype == torch.float32 for entry in entries]
        assert wide == [True, False, True, False, False, True]

    kw = {"lr": 0.01, "min_8bit_size": 64}
    yield Trial("adamw", optim.AdamW8bit, kw, overridden, width=64, check=has_both_widths)


def torchao():
    def quantised(state_dict):
        assert any(type(e["exp_avg"]) is not torch.Tensor for e in state_dict["state"].values())

    for name in ("AdamW8bit", "AdamW4bit", "AdamWFp8"):
        cls = getattr(load("torchao.optim"), name)
        yield Trial(name, cls, {"lr": 0.01}, width=64, check=quantised)


def galore():
    def projected(module):
        matrices, vectors, _ = packages.usual_groups(module)
        low_rank = {"rank": 2, "update_proj_gap": 5, "scale": 1.0, "proj_type": "std"}
        return [matrices | low_rank, vectors]

    yield Trial("adamw", load("galore_torch").GaLoreAdamW, {"lr": 0.01}, projected)


def heavyball():
    for name in ("AdamW", "SFAdamW", "SOAP"):
        yield Trial(name, getattr(load("heavyball"), name), {"lr": 0.01})


def pytorch_optimizer():
    names = "soap scalableshampoo scion sara schedulefreeadamw sophiah ranger".split()
    return (trial for trial in packages.pytorch_optimizer_trials() if trial.name in names)


def divided():
    """The groups of these classes that need no whole tensors are cut, without being told."""
    timm, other, free = map(load, ("timm.optim", "pytorch_optimizer", "schedulefree"))
    hybrids = timm.Muon, other.Muon, other.AdaMuon, load("muon").SingleDeviceMuonWithAuxAdam
    for cls in hybrids:
        own = {} if cls is hybrids[-1] else {"lr": 0.01}
        yield Trial(
            cls.__module__, cls, own, tol=1e-3, partition="elements in group 1, else tensors"
        )
    for cls in (
        *(timm.Lion, other.Lion, load("lion_pytorch").Lion, other.ScheduleFreeAdamW),
        *(free.AdamWScheduleFree, free.SGDScheduleFree, free.RAdamScheduleFree),
    ):
        yield Trial(cls.__module__, cls, {"lr": 0.01}, partition="elements")
    yield Trial("cautious", timm.Lion, {"lr": 0.01, "caution": True}, partition="tensors")


def light():
    for trials in (schedule_free, lamb, own_sums):
        yield from trials()


@cpu_only
@pytest.mark.parametrize(
    "trials",
    [
        pytest.param(light, marks=needs("schedulefree", "timm", "prodigyopt", "dadaptation")),
        pytest.param(
            divided,
            marks=[
                slow,
                needs("timm", "pytorch_optimizer", "schedulefree", "muon", "lion_pytorch"),
            ],
        ),
        pytest.param(bitsandbytes, marks=[slow, needs("bitsandbytes")]),
        pytest.param(torchao, marks=[slow, needs("torchao")]),
        pytest.param(galore, marks=[slow, needs("galore_torch")]),
        pytest.param(heavyball, marks=[slow, needs("heavyball")]),
        pytest.param(pytorch_optimizer, marks=[slow, needs("pytorch_optimizer")]),
    ],
)
def test_train_save_and_resume_at_another_size(trials):
    found = outcomes(trials, timeout=280)
    assert set(found.values()) == {(EQUAL, "")}, found


@slow
@cpu_only
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("trials", "equal"),
    [
        pytest.param(packages.timm_trials, 80, marks=needs("timm")),
        pytest.param(packages.pytorch_optimizer_trials, 100, marks=needs("pytorch_optimizer")),
    ],
)
def test_every_class_is_equal_or_says_why_not(trials, equal):
    found = outcomes(trials, timeout=1800)
    assert not {name: why for name, (outcome, why) in found.items() if outcome == WRONG}
    counts = Counter(outcome for outcome, _ in found.values())
    assert counts[EQUAL] >= equal and counts[RANDOM] and counts[UNSHARDED], counts


@needs("prodigyopt")
@cpu_only
@ranks(3)
def test_sums_over_other_ranks_are_refused():
    prodigy, pair = load("prodigyopt").Prodigy, dist.new_group([0, 1])
    with pytest.warns(UserWarning, match="as the plain optimizer.*pass fsdp_in_use=True"):
        ShardedOptimizer(prodigy, mlp().parameters())
    refusal = "over all 3 ranks of the job, but its state is divided among"
    with pytest.raises(ValueError, match=refusal):
        ShardedOptimizer(prodigy, mlp().parameters(), fsdp_in_use=True, shard_size=1)
    if rank() < 2:
        with pytest.raises(ValueError, match=refusal):
            ShardedOptimizer(prodigy, mlp().parameters(), fsdp_in_use=True, process_group=pair)
    dist.barrier()


@slow
@needs("timm", "pytorch_optimizer")
@cpu_only
def test_lookahead_and_sam_around_a_sharded_optimizer():
    def loop(job, make):
        base = sharded(torch.optim.AdamW) if job.sharded else torch.optim.AdamW
        if job.sharded:
            job.opt.close()
        wrapper = make(base, job.module.parameters(), {"lr": 0.05, "eps": 0.1})
        job.opt, seen = wrapper, []
        for step in range(9):

            def closure(step=step):
                job.backward(job.loss(step))

            wrapper.zero_grad()
            closure()
            wrapper.step(closure if type(wrapper).__name__ == "SAM" else None)
            if step == 4:
                dist.barrier()
                seen = copy.deepcopy(wrapper.state_dict())
                wrapper.load_state_dict(copy.deepcopy(seen))
        dist.barrier()
        job.opt = getattr(wrapper, "optimizer", wrapper)
        return seen.get("base_optimizer", seen)["state"]

    def body():
        timm, other = load("timm.optim"), load("pytorch_optimizer")
        for make in (
            lambda base, params, kw: timm.Lookahead(base(params, **kw), k=2),
            lambda base, params, kw: other.Lookahead(base(params, **kw), k=2),
            lambda base, params, kw: other.SAM(params, base, **kw),
        ):
            compare(partial(loop, make=make), optimizer=ADAMW(), wrap=True)

    run(2, body, timeout=280)


@slow
@needs("schedulefree")
@cpu_only
@launched
def test_schedule_free_under_trainer():
    from transformers import Trainer, TrainingArguments

    class Regression(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, inputs, labels):
            return {"loss": (self.net(inputs) - labels).square().mean()}

    def fit(cls, folder, resume=None):
        torch.manual_seed(0)
        model = Regression()
        data = [{"inputs": row[:7], "labels": row[7:]} for row in torch.randn(48, 10)]
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=6,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            lr_scheduler_type="constant",
            eval_strategy="steps",
            eval_steps=3,
            save_steps=3,
            report_to=[],
        )
        optimizers = cls(model.parameters(), lr=0.02), None
        trainer = Trainer(model, arguments, None, data, data[:8], optimizers=optimizers)
        trainer.train(resume_from_checkpoint=resume)
        assert trainer.optimizer.param_groups[0]["train_mode"] is False
        losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
        return model.state_dict(), losses

    plain = load("schedulefree").AdamWScheduleFree
    expected = fit(plain, "plain")
    assert len(expected[1]) == 2
    assert_same(fit(sharded(plain), "ours"), expected)
    assert_same(fit(sharded(plain), "resumed", "ours/checkpoint-3"), expected)
