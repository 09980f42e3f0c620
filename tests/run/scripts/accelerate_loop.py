import record
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
# What mixed_precision="fp16" sets up, which Accelerate allows on GPUs only.
accelerator.scaler = torch.amp.GradScaler("cpu", 1024.0)
accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(optimizer.optimizer)
model = record.make_model()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=0.1, fused=True)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
loader = torch.utils.data.DataLoader(record.DATA, batch_size=2)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
if record.RESUME:
    accelerator.load_state(record.RESUME / "half")
for epoch in range(1 if record.RESUME else 0, 2):
    for inputs in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(inputs).square().mean())
            if accelerator.sync_gradients:
                record.note_norm(accelerator.clip_grad_norm_(model.parameters(), 0.05))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            record.note_step()
    if epoch == 0:
        accelerator.save_state(record.OUT / "half")
record.finish(model, optimizer)
