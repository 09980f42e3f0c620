"""The DeepSpeed contender, kept apart because DeepSpeed is optional and slow to import."""

from collections.abc import Sequence
from contextlib import suppress

import deepspeed
from torch import Tensor
from torch.optim import AdamW

from benchmarks.common.model import Transformer
from benchmarks.common.training import MAX_GRAD_NORM, Setup

# Newer releases load this, and torch's compiler with it, when they first meet an optimizer.
# That code would then count as the model's memory.
with suppress(ImportError):
    import deepspeed.runtime.zero.muon.muon_optimizer

# Only inference uses this extension, and the first engine would stop to compile it.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


class DeepSpeedEngine:
    """ZeRO stage 1. The engine owns the loop: it accumulates, clips and clears by itself."""

    def __init__(self, model: Transformer, setup: Setup) -> None:
        on_gpu = setup.device.type == "cuda"
        self._engine, *_ = deepspeed.initialize(
            model=model,
            optimizer=AdamW(model.parameters(), **setup.adamw_options),
            config={
                "train_micro_batch_size_per_gpu": 1,
                "gradient_accumulation_steps": setup.micro_batches,
                "gradient_clipping": MAX_GRAD_NORM,
                "zero_optimization": {
                    "stage": 1,
                    "overlap_comm": on_gpu,
                    "contiguous_gradients": on_gpu,  # on the CPU its extra copy only costs time
                },
            },
        )

    def step(self, batches: Sequence[Tensor]) -> Tensor:
        for batch in batches:
            loss = self._engine(batch)
            self._engine.backward(loss)
            self._engine.step()
        return loss.detach()

    def settle(self) -> None:
        """A step leaves nothing in flight."""
