"""Trainer(strategy="zero1") must end where strategy="ddp" does, with the same module."""

import functools
import importlib
import sys
import warnings
import weakref

import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim import lr_scheduler

from benchmarks.traffic import tcp_bytes_sent
from tests.harness import cpu_only, ranks
from tests.lightning_jobs import (
    BATCHES,
    CLIPPED,
    Accumulating,
    Module,
    assert_same_fit,
    batches,
    fit,
    make_trainer,
)
from tests.reference import ADAMW, TINY_BUCKETS, assert_same, rank
from zero1_optim import ShardedOptimizer
from zero1_optim.lightning import Zero1Strategy

UNUSED = "ddp_find_unused_parameters_true"


def compare(make_module=Module, strategy="zero1", baseline="ddp", tol=2e-6, fresh=dict, **options):
    """``fresh`` makes those of the Trainer's options that two fits cannot share."""
    expected = fit(baseline, make_module, **fresh(), **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(lr_scheduler.step|optimizer.step|keeps averaging)")
        actual = fit(strategy, make_module, **fresh(), **options)
    assert_same_fit(actual, expected, tol)
    assert isinstance(actual.optimizers[0], ShardedOptimizer)
    return actual


def state_elements(optimizer):
    return sum(state["exp_avg"].numel() for state in optimizer.local_state().values() if state)


class Overflowing(Module):
    def training_step(self, inputs, index):
        loss = super().training_step(inputs, index)
        return loss * torch.inf if (self.current_epoch, index, rank()) == (0, 3, 1) else loss


class Plateau(Module):
    def validation_step(self, inputs, index):
        self.log("flat", 1.0, sync_dist=True)

    def val_dataloader(self):
        return batches(1)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "flat"}


@cpu_only
@ranks(2, timeout=120)
def test_automatic_optimization():
    trainer = compare(Accumulating, **CLIPPED)
    total = sum(p.numel() for p in trainer.lightning_module.parameters())
    assert state_elements(trainer.optimizers[0]) < 0.6 * total
    compare(gradient_clip_val=0.01, gradient_clip_algorithm="value")
    assert compare(Plateau, epochs=3).optimizers[0].param_groups[0]["lr"] < 0.05

    # Rounding to 16 bits magnifies a difference in the last bit of a weight.
    compare(precision="bf16-mixed", tol=2e-4, **CLIPPED)
    compare(precision="64-true", **CLIPPED)

    def scaled():
        return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1024.0))}

    trainer = compare(Overflowing, fresh=scaled, tol=2e-4, **CLIPPED)
    assert trainer.precision_plugin.scaler.get_scale() == 512


class Adversaries(Module):
    """Two optimizers. The first accumulates, and the second steps at every batch."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.critic = nn.Sequential(nn.Linear(3, 19), nn.BatchNorm1d(19), nn.Linear(19, 1))

    def training_step(self, inputs, index):
        first, second = self.optimizers()
        due = index % 2 == 1
        with first.toggle_model(sync_grad=due):
            self.manual_backward((self.critic(self.net(inputs)) - inputs[:, :1]).square().mean())
        if due:
            self.clip_gradients(first, 0.05, "norm")
            first.step()
            first.zero_grad()
            self.lr_schedulers().step()
        with second.toggle_model():
            self.manual_backward(self.critic(self.net(inputs)).square().mean())
            second.step()
            second.zero_grad()

    def configure_optimizers(self):
        first = self.make_optimizer(self.net.parameters(), **ADAMW())
        second = torch.optim.SGD(self.critic.parameters(), lr=0.05, momentum=0.9)
        return [first, second], [lr_scheduler.ExponentialLR(first, 0.8)]


class Untoggled(Adversaries):
    """One backward pass for both optimizers, which the module steps by its own references."""

    def training_step(self, inputs, index):
        self.manual_backward((self.critic(self.net(inputs)) - inputs[:, :1]).square().mean())
        for optimizer in self.mine:
            optimizer.step()
            optimizer.zero_grad()
        self.schedule.step()

    def configure_optimizers(self):
        self.mine, (self.schedule,) = super().configure_optimizers()
        return self.mine


@cpu_only
@ranks(2, timeout=120)
def test_manual_optimization():
    for mode in ("reduce_scatter", "all_reduce", "auto"):
        strategy = Zero1Strategy(grad_sync=mode, find_unused_parameters=mode == "auto")
        trainer = compare(Adversaries, strategy, UNUSED, tol=1e-5)
        assert isinstance(trainer.optimizers[1], ShardedOptimizer)
    compare(Untoggled, tol=1e-5)


class Wide(Module):
    """Notes the bytes sent so far after each batch."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(7, 500), nn.Tanh(), nn.Linear(500, 500))
        self.sent = []

    def on_train_batch_end(self, *args):
        self.trainer.strategy.barrier()
        self.sent.append(tcp_bytes_sent())
        self.trainer.strategy.barrier()


class WideManual(Wide):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, inputs, index):
        optimizer, due = self.optimizers(), index % 3 == 2
        with optimizer.toggle_model(sync_grad=due):
            self.manual_backward(super().training_step(inputs, index))
        if due:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return super().configure_optimizers()[0]


@pytest.mark.skipif(sys.platform != "linux", reason="counts bytes through Linux's TCP_INFO")
@cpu_only
@ranks(2, timeout=120)
def test_accumulation_reduces_once_a_step():
    def traffic(*args, **options):
        """For each batch of the second step, in units of the model's size."""
        module = fit(*args, epochs=1, **options).lightning_module
        sent = torch.tensor(module.sent, dtype=torch.float64).diff()[2:]
        return pytest.approx((sent / sum(p.nbytes for p in module.parameters())).tolist(), abs=0.03)

    options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.05}
    assert traffic("ddp", Wide, **options) == [0, 0, 1]
    assert traffic("zero1", Wide, **options) == [0, 0, 1]
    assert traffic("zero1", WideManual) == [0, 0, 1]
    assert traffic(Zero1Strategy(grad_sync="external"), Wide, **options) == [0, 0, 1.5]
    assert traffic(Zero1Strategy(reduce_dtype=torch.bfloat16), Wide, **options) == [0, 0, 0.75]


class Thawing(BaseFinetuning):
    def freeze_before_training(self, module):
        pass  # DDP would never average a layer that is frozen when it is built

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            optimizer.add_param_group({"params": list(module.net[0].parameters()), "lr": 0.01})


class Head(Module):
    def optimizer_zero_grad(self, *args):
        self.zero_grad()

    def configure_optimizers(self):
        return self.make_optimizer(self.net[1:].parameters(), **ADAMW())


@cpu_only
@ranks(2, timeout=120)
def test_checkpoints_cross_strategies(tmp_path):
    expected = fit("ddp", **CLIPPED)
    saved = {}
    for writer in ("ddp", "zero1"):
        path = tmp_path / f"{writer}.ckpt"
        fit(writer, epochs=1, **CLIPPED).save_checkpoint(path)
        saved[writer] = torch.load(path, weights_only=True)
        for reader in ("ddp", "zero1"):
            assert_same_fit(fit(reader, resume=path, **CLIPPED), expected)
    for key in ("state_dict", "optimizer_states", "lr_schedulers"):
        assert_same(saved["zero1"][key], saved["ddp"][key])

    # On resuming, this callback replaces the optimizer's groups.
    path = tmp_path / "thawed.ckpt"
    expected = fit("ddp", Head, epochs=3, callbacks=Thawing())
    fit("zero1", Head, epochs=2, callbacks=Thawing()).save_checkpoint(path)
    assert_same_fit(fit("zero1", Head, path, epochs=3, callbacks=Thawing()), expected)


class Keeper(Module):
    """Holds on to its optimizer, which has state and a hook, and to nested schedulers."""

    def __init__(self):
        super().__init__()
        self.optimizer = torch.optim.Adagrad(self.parameters(), 0.05, initial_accumulator_value=1)
        self.first_state = [weakref.ref(state["sum"]) for state in self.optimizer.state.values()]
        self.optimizer.register_step_post_hook(self.note_rate)
        phases = [
            lr_scheduler.LinearLR(self.optimizer),
            lr_scheduler.CosineAnnealingLR(self.optimizer, 20),
        ]
        self.schedule = lr_scheduler.SequentialLR(self.optimizer, phases, [3])

    def note_rate(self, *args):
        self.seen.append(self.optimizer.param_groups[0]["lr"])

    def configure_optimizers(self):
        return [self.optimizer], [{"scheduler": self.schedule, "interval": "step"}]


class Outsider(Module):
    """Trains a tensor that is no parameter of the module, and so differs between ranks."""

    def __init__(self, apart):
        super().__init__()
        self.automatic_optimization = False
        self.offset, self.apart = torch.zeros(7, requires_grad=True), apart

    def training_step(self, inputs, index):
        self.manual_backward(super().training_step(inputs + self.offset, index))
        for optimizer in self.optimizers() if self.apart else [self.optimizers()]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        groups = [list(self.parameters()), [self.offset]]
        return [torch.optim.SGD(g, 0.05) for g in (groups if self.apart else [sum(groups, [])])]


@cpu_only
@ranks(2, timeout=120)
def test_what_configure_optimizers_may_return():
    module = compare(Keeper).lightning_module
    assert len(module.seen) == 2 * 2 * BATCHES
    assert not any(state() is not None for state in module.first_state)
    # A second fit gets the same optimizer, with its state.
    trainers = [make_trainer("zero1", 1), make_trainer("ddp", 1)]
    for trainer, kept in zip(trainers, (module, fit("ddp", Keeper).lightning_module)):
        trainer.fit(kept, batches())
    assert_same_fit(*trainers)

    def own_options(params, cls, **kw):
        return ShardedOptimizer(cls, params, partition="tensors", **kw)

    trainer = fit("zero1", lambda: Module(own_options))
    assert "partition: tensors" in trainer.optimizers[0].summary()

    strategy = Zero1Strategy(
        partition="tensors", bucket_cap_mb=TINY_BUCKETS, master_dtype=torch.float32
    )
    (optimizer,) = fit(strategy, precision="bf16-true").optimizers
    assert "partition: tensors" in optimizer.summary()
    assert f"up to {TINY_BUCKETS} MiB" in optimizer.summary()
    assert {s["exp_avg"].dtype for s in optimizer.local_state().values() if s} == {torch.float32}

    assert type(compare(lambda: Outsider(apart=True)).optimizers[1]) is torch.optim.SGD
    (optimizer,) = compare(lambda: Outsider(apart=False)).optimizers
    assert "1 more tensors are outside" in optimizer.summary()

    def patched(params, cls, **kw):
        optimizer = cls(params, **kw)
        optimizer.step = functools.partial(optimizer.step)
        return optimizer

    compare(lambda: Head(patched))
    (optimizer,) = fit(
        "zero1", lambda: Head(lambda p, **kw: torch.optim.LBFGS(p, 0.1, 1))
    ).optimizers
    assert "nothing is sharded" in optimizer.summary()

    class Idle(Module):
        def configure_optimizers(self):
            return None

    trainer = make_trainer("zero1", 1)
    trainer.fit(Idle(), batches())
    assert not isinstance(trainer.optimizers[0], ShardedOptimizer)


@cpu_only
@ranks(1, timeout=120)
def test_one_device():
    compare(**CLIPPED)


def test_bad_options_are_refused_before_any_launch():
    with pytest.raises(ValueError, match="grad_sync must be one of"):
        Zero1Strategy(grad_sync="scatter")
    with pytest.raises(ValueError, match="model_averaging_period"):
        Zero1Strategy(model_averaging_period=4)


def test_a_missing_lightning_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "lightning"]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "zero1_optim.lightning")
    with pytest.raises(ModuleNotFoundError, match=r"pip install .zero1_optim\[lightning\]"):
        importlib.import_module("zero1_optim.lightning")
