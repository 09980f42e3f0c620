"""A model with a Llama's weights and matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.dryrun.cells import Shape


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def reset_parameters(self) -> None:
        """A dry run has no values."""


class Block(nn.Module):
    """An elementwise product stands for attention, which is the same for all contenders."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gains = nn.ParameterList(torch.empty(width) for _ in range(2))
        self.q, self.k, self.v, self.o = (Linear(width, width // n) for n in (1, 4, 4, 1))
        self.gate, self.up = Linear(width, hidden), Linear(width, hidden)
        self.down = Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        h = x * self.gains[0]
        x = x + self.o(self.q(h) * (self.k(h) * self.v(h)).repeat(1, 4))
        h = x * self.gains[1]
        return x + self.down(self.gate(h) * self.up(h))


class Model(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        table = torch.empty(shape.vocabulary, shape.width)
        self.embedding = nn.Embedding.from_pretrained(table, freeze=False)
        blocks = (Block(shape.width, shape.hidden) for _ in range(shape.layers))
        self.blocks = nn.Sequential(*blocks)
        self.head = None if shape.tied else Linear(shape.width, shape.vocabulary)

    def forward(self, ids: Tensor) -> Tensor:
        h = self.blocks(self.embedding(ids))
        logits = self.head(h) if self.head else F.linear(h, self.embedding.weight)
        return F.cross_entropy(logits, ids)


def build_model(shape: Shape, dtype: torch.dtype, device: str) -> Model:
    """Makes no wider copy on the way, which would count toward the peak."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            return Model(shape)
    finally:
        torch.set_default_dtype(default)
