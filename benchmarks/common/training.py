"""The training step that the contenders share."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

MAX_GRAD_NORM = 1.0


@dataclass(frozen=True)
class Setup:
    """What a contender needs to know, beside the model."""

    device: torch.device
    fused: bool
    micro_batches: int = 1
    no_sync: bool = False
    bucket_cap_mb: float | None = None  # for zero1_optim alone; None leaves its default
    master_dtype: torch.dtype | None = None  # likewise
    offload_state: bool = False  # likewise

    @property
    def adamw_options(self) -> dict[str, Any]:
        # fused=False would also turn off the foreach kernels that are the default on GPUs.
        return {"lr": 3e-4, "fused": self.fused or None}


class Trainer(Protocol):
    def step(self, batches: Sequence[Tensor]) -> Tensor:
        """Makes one update from the micro-batches, and returns the last one's loss."""

    def settle(self) -> None:
        """Waits for whatever ``step`` left in flight."""


class Loop:
    """The usual PyTorch loop: accumulate, clip, step, clear."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        accumulating: Callable[[], AbstractContextManager[Any]] = nullcontext,
        clip: Callable[[float], object] | None = None,
        zero_grad: Callable[[], None] | None = None,
    ) -> None:
        self._model = model
        self._parameters = list(model.parameters())
        self._optimizer = optimizer
        self._accumulating = accumulating
        self._clip = clip or self._stock_clip
        self._zero_grad = zero_grad or optimizer.zero_grad

    def step(self, batches: Sequence[Tensor]) -> Tensor:
        for batch in batches[:-1]:
            with self._accumulating():
                (self._model(batch) / len(batches)).backward()
        loss = self._model(batches[-1])
        (loss / len(batches)).backward()
        self._clip(MAX_GRAD_NORM)
        self._optimizer.step()
        self._zero_grad()
        return loss.detach()

    def settle(self) -> None:
        self._model.state_dict()  # waits for weights that are still arriving

    def _stock_clip(self, max_norm: float) -> None:
        nn.utils.clip_grad_norm_(self._parameters, max_norm)
