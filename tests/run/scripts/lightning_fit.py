import importlib
import os

import record
import torch

L = importlib.import_module(os.environ.get("LIGHTNING", "lightning.pytorch"))


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = record.make_model()

    def training_step(self, inputs, index):
        return self.net(inputs).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05, eps=0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    def on_before_optimizer_step(self, optimizer, *index):
        record.note_norm(torch.nn.utils.get_total_norm([p.grad for p in self.parameters()]))

    def on_train_batch_end(self, outputs, inputs, index):
        if (index + 1) % self.trainer.accumulate_grad_batches == 0:
            record.note_step()

    def on_train_end(self):
        # Lightning 1.9's proxy keeps the state from before a resume, with the plain optimizer too.
        proxy = not (record.RESUME and L.__version__.startswith("1."))
        state = self.optimizers(use_pl_optimizer=proxy).state_dict()["state"]
        assert [s["exp_avg"].shape for s in state.values()] == [p.shape for p in self.parameters()]
        record.finish(self, self.optimizers())


if __name__ == "__main__":
    # Without accumulation, the first forward pass is inside the optimizer's step.
    accumulation = int(os.environ.get("ACCUMULATE", 1))
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=os.environ.get("STRATEGY", "ddp"),
        max_epochs=2,
        accumulate_grad_batches=accumulation,
        gradient_clip_val=0.05,
        logger=False,
        enable_progress_bar=False,
        callbacks=L.callbacks.ModelCheckpoint(str(record.OUT), "{epoch}", save_top_k=-1),
    )
    loader = torch.utils.data.DataLoader(record.DATA, batch_size=4 // accumulation)
    trainer.fit(Module(), loader, ckpt_path=record.RESUME and record.RESUME / "epoch=0.ckpt")
