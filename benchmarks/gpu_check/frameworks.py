"""Transformers' Trainer and Lightning, each against the plain optimizer."""

import os
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.gpu_check.training import shared_folder
from tests.hazards import device, failing_at, simulated
from tests.reference import assert_same, rank, size
from zero1_optim import sharded

_TOLERANCE = 1e-4


def trainer() -> None:
    """Rank 0 saves alone, within an epoch and at its end, and the model has a buffer.

    A rehearsal trains on the CPU.
    """
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    os.environ.update(RANK=str(rank()), WORLD_SIZE=str(size()), LOCAL_RANK=str(device().index))
    os.environ.update(LOCAL_WORLD_SIZE=str(size()), MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    if simulated():
        torch.accelerator.empty_cache = lambda: None  # Accelerate calls it, and there is no cache
    tokens = torch.randint(50, (16, 8), generator=torch.Generator().manual_seed(0))
    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}

    def run(cls: type) -> Any:
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
        model.register_buffer("seen", torch.zeros(3))
        with shared_folder() as folder:
            arguments = TrainingArguments(
                folder,
                use_cpu=simulated(),
                ddp_backend="gloo" if simulated() else None,
                per_device_train_batch_size=2,
                num_train_epochs=2,
                save_steps=2,
                disable_tqdm=True,
                report_to=[],
            )
            data = [{"input_ids": row, "labels": row} for row in tokens]
            given = cls, {"lr": 0.05, "eps": 0.1}
            fit = Trainer(model, arguments, train_dataset=data, optimizer_cls_and_kwargs=given)
            fit.train()
            assert isinstance(fit.model_wrapped, torch.nn.parallel.DistributedDataParallel)
            dist.barrier()
            files = (f"{folder}/checkpoint-{step}/optimizer.pt" for step in (2, 4, 8))
            return model.state_dict(), [torch.load(file, "cpu")["state"] for file in files]

    assert_same(run(sharded(torch.optim.AdamW)), run(torch.optim.AdamW), _TOLERANCE)


def lightning() -> None:
    """A fit, and one that runs out of memory in backward. Each rank is a node with one device."""
    import lightning.pytorch as pl
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies import DDPStrategy

    from tests.lightning_jobs import CLIPPED, Module, batches
    from zero1_optim.lightning import Zero1Strategy

    class Failing(Module):
        def training_step(self, inputs: Tensor, index: int) -> Tensor:
            if index < 2:
                return super().training_step(inputs, index)
            with failing_at(self.net[3 * rank()]):
                return super().training_step(inputs, index)

    def fit(strategy: Any, cls: type = Module, **options: Any) -> Any:
        torch.manual_seed(0)
        module = cls()
        if simulated():  # else Lightning would ask CUDA for a stream
            strategy.determine_ddp_device_ids = lambda: None
        pl.Trainer(
            accelerator=_simulated_accelerator() if simulated() else "cuda",
            devices=[device().index],
            num_nodes=size(),
            strategy=strategy,
            plugins=[LightningEnvironment()],  # its search for a cluster would start MPI
            max_epochs=2,
            use_distributed_sampler=False,
            barebones=True,
            **options,
        ).fit(module, batches())
        return module.state_dict(), module.seen

    os.environ.update(NODE_RANK=str(rank()), LOCAL_RANK="0")
    assert_same(fit(Zero1Strategy(), **CLIPPED), fit(DDPStrategy(), **CLIPPED), _TOLERANCE)
    with pytest.raises(torch.OutOfMemoryError):
        fit(Zero1Strategy(bucket_cap_mb=0.002), Failing)
    dist.barrier()


def _simulated_accelerator() -> Any:
    from lightning.pytorch.accelerators import CPUAccelerator

    class Simulated(CPUAccelerator):
        parse_devices = staticmethod(lambda devices: devices)
        get_parallel_devices = staticmethod(lambda devices: [device()])

        def setup_device(self, device: torch.device) -> None:
            """There is only one, and the base class would refuse it."""

    return Simulated()
