"""The sizes of the transformer that the benchmarks train, and its data."""

import torch
from torch import Tensor, nn

from zero1_optim.demo.model import Shape, Transformer

SHAPES = {
    "tiny": Shape(layers=2, width=64, heads=2, vocabulary=512),
    "8m": Shape(layers=25, width=160, heads=2, vocabulary=512),  # 301 tensors
    "deep": Shape(layers=80, width=64, heads=2),  # 961 tensors, nearly all small
    "27m": Shape(layers=6, width=512, heads=8),
    "36m-untied": Shape(layers=6, width=512, heads=8, tied=False),
    "273m": Shape(layers=84, width=512, heads=8),  # ten times 27m, with the same largest tensor
}


def build_model(shape: Shape, device: torch.device | str = "cpu") -> Transformer:
    """Seeds torch and builds the model, so that every process gets the same weights."""
    torch.manual_seed(0)
    with torch.device(device):
        return Transformer(shape)


def parameter_bytes(model: nn.Module) -> int:
    """One "model size", the unit of the memory and traffic figures."""
    return sum(parameter.nbytes for parameter in model.parameters())


def make_batch(shape: Shape, tokens: int, seed: int) -> Tensor:
    """Rows of token ids that give ``tokens`` predictions, in sequences of 128 at most.

    The ids follow Zipf's law, which the model starts to learn at once. On uniform ids the loss
    would stay flat, and a broken optimizer would look like a working one.
    """
    length = max(n for n in range(1, 129) if tokens % n == 0)
    uniform = torch.rand(
        tokens // length, length + 1, generator=torch.Generator().manual_seed(seed)
    )
    return (shape.vocabulary**uniform).long() - 1
