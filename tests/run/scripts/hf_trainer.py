import record
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = record.make_model()

    def forward(self, inputs):
        return {"loss": self.net(inputs).square().mean()}


class Steps(TrainerCallback):
    def on_step_end(self, *args, **kw):
        record.note_step()

    def on_log(self, *args, logs, **kw):
        if "grad_norm" in logs:
            record.note_norm(logs["grad_norm"])


arguments = TrainingArguments(
    str(record.OUT),
    use_cpu=True,
    ddp_backend="gloo",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=0.05,
    adam_epsilon=0.1,
    weight_decay=0.1,
    max_grad_norm=0.05,
    max_steps=6,
    save_steps=3,
    logging_steps=1,
    report_to=[],
)
data = [{"inputs": row} for row in record.DATA]
trainer = Trainer(Model(), arguments, train_dataset=data, callbacks=[Steps()])
trainer.train(resume_from_checkpoint=record.RESUME and str(record.RESUME / "checkpoint-3"))
record.finish(trainer.model, trainer.optimizer)
