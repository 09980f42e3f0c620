"""The loop of diffusers' unconditional example. The averages steer it, so a wrong one shows."""

import torch
from accelerate import Accelerator
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel

accelerator = Accelerator(cpu=True)
model = UNet2DModel(
    sample_size=8,
    layers_per_block=1,
    block_out_channels=(32, 32),
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
)
noise_scheduler = DDPMScheduler()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4))
ema = EMAModel(model.parameters())
for _ in range(100):
    images, noise, times = torch.rand(2, 3, 8, 8), torch.randn(2, 3, 8, 8), torch.randint(999, [2])
    noisy = noise_scheduler.add_noise(images, noise, times)
    ema.store(model.parameters())
    ema.copy_to(model.parameters())
    with torch.no_grad():
        target = (noise + model(noisy, times).sample) / 2
    ema.restore(model.parameters())
    accelerator.backward(torch.nn.functional.mse_loss(model(noisy, times).sample, target))
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    ema.step(model.parameters())
