"""A contender's steady step on the simulated device, whose counts are exact."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.common.contenders import CONTENDERS
from benchmarks.common.model import SHAPES, build_model, make_batch, parameter_bytes
from benchmarks.common.training import Setup
from tests import simdevice

ROWS = ("ddp", "torch-zero", "fsdp2", "ours", "ours-ddp", "ours-takeover")
_TOKENS = 4  # so that activations do not count


def steady_step(name: str, model_name: str, **options: Any) -> tuple[Callable[[], Any], int]:
    """The step after three that warm it up, and the model's size. ``options`` go to `Setup`."""
    setup = Setup(torch.device(simdevice.DEVICE, 0), fused=True, **options)
    shape, dtype = SHAPES[model_name], torch.bfloat16 if setup.master_dtype else torch.float32
    model = build_model(shape).to(setup.device, dtype)
    model_bytes = parameter_bytes(model)
    trainer = CONTENDERS[name].build(model, setup)
    step = partial(trainer.step, [make_batch(shape, _TOKENS, dist.get_rank()).to(setup.device)])
    for _ in range(3):
        step()
    simdevice.load().reset()
    return step, model_bytes
