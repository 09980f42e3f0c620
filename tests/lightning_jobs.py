"""A small LightningModule, and a way to fit it on the ranks of the harness."""

import copy
import os

import lightning.pytorch as pl
import torch
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import DataLoader

from tests.accumulation import LocalPass
from tests.reference import ADAMW, assert_replicated, assert_same, batch, mlp, rank, size

BATCHES = 6
CLIPPED = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05}


class Module(pl.LightningModule):
    def __init__(self, make_optimizer=None):
        super().__init__()
        self.net = mlp()
        self.make_optimizer = make_optimizer or plain_optimizer
        self.seen = []

    def training_step(self, inputs, index):
        return self.net(inputs.to(self.dtype)).float().square().mean()

    def on_before_optimizer_step(self, optimizer):
        # Clipping hides the scale of the gradients, so it is compared too.
        grads = [p.grad for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
        self.seen.append(torch.nn.utils.get_total_norm(grads))

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters(), **ADAMW())
        scheduler = OneCycleLR(optimizer, 0.05, total_steps=4 * BATCHES)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Accumulating(Module):
    """Checks that the batches between steps send nothing, and notes their gradients."""

    def on_train_batch_start(self, inputs, index):
        self.watch = LocalPass(self)

    def on_train_batch_end(self, outputs, inputs, index):
        if (index + 1) % self.trainer.accumulate_grad_batches:
            self.seen.append(self.watch.gradients())


def plain_optimizer(params, cls, **kw):
    return cls(params, **kw)


def make_trainer(strategy, epochs=2, **options):
    os.environ["LOCAL_RANK"] = str(rank())  # Lightning then starts no processes of its own
    return pl.Trainer(
        accelerator="cpu",
        devices=size(),
        strategy=strategy,
        max_epochs=epochs,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def batches(count=BATCHES):
    return DataLoader([batch(step) for step in range(count)], batch_size=None)


def fit(strategy, make_module=Module, resume=None, **options):
    # A resumed fit starts from other weights, so that it must get all from the checkpoint.
    torch.manual_seed(1 if resume else 0)
    module = make_module()
    before = copy.deepcopy(list(module.parameters()))
    trainer = make_trainer(strategy, **options)
    trainer.fit(module, batches(), ckpt_path=resume)
    assert any(not torch.equal(a.to(b), b) for a, b in zip(before, module.parameters()))
    return trainer


def assert_same_fit(actual, expected, tol=2e-6):
    """Compares weights, optimizer state, and what the module saw in the steps that both took."""
    module, reference = actual.lightning_module, expected.lightning_module
    assert actual.global_step == expected.global_step
    assert_same(module.state_dict(), reference.state_dict(), tol)
    assert_same(*([o.state_dict() for o in t.optimizers] for t in (actual, expected)), tol)
    assert_same(module.seen, reference.seen[-len(module.seen) :], tol)
    assert_replicated(module)
    actual.strategy.barrier()  # the next fit may drop these optimizers
