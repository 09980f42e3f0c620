"""The work that no sharded data-parallel step can avoid."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.common.model import Transformer
from benchmarks.common.training import Setup


class Floor:
    """Forward and backward, the fewest bytes over raw send and receive, and a fused update of 1/N.

    It moves and updates stand-ins, so the model learns nothing, and it neither sums nor clips.
    """

    def __init__(self, model: Transformer, setup: Setup) -> None:
        self._model = model
        ranks = dist.get_world_size()
        elements = sum(parameter.numel() for parameter in model.parameters()) // ranks
        self._shard = nn.Parameter(torch.ones(elements, device=setup.device))
        self._shard.grad = torch.ones_like(self._shard)
        self._optimizer = torch.optim.AdamW([self._shard], fused=True)
        self._transfers = [
            dist.P2POp(operation, torch.ones_like(self._shard), peer)
            for operation in (dist.irecv, dist.isend)
            for peer in range(ranks)
            if peer != dist.get_rank()
        ]

    def step(self, batches: Sequence[Tensor]) -> Tensor:
        # At best the weights travel during forward, and the gradients during backward.
        for index, batch in enumerate(batches, start=1):
            weights = self._start_exchange() if index == 1 else []
            loss = self._model(batch)
            _wait(weights)
            gradients = self._start_exchange() if index == len(batches) else []
            loss.backward()
            _wait(gradients)
        self._optimizer.step()
        self._model.zero_grad()
        return loss.detach()

    def settle(self) -> None:
        """A step leaves nothing in flight."""

    def _start_exchange(self) -> list[dist.Work]:
        return dist.batch_isend_irecv(self._transfers) if self._transfers else []


def _wait(works: list[dist.Work]) -> None:
    for work in works:
        work.wait()
