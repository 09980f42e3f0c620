"""The transformer that the demo and the benchmarks train."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional as F

CONTEXT = 64


@dataclass(frozen=True)
class Shape:
    """The dimensions of a Transformer."""

    layers: int
    width: int
    heads: int
    vocabulary: int = 16_384
    tied: bool = True  # whether the output layer is the embedding
    bias: bool = True


# A key bias has no effect, so its gradient is rounding noise, which Adam would magnify.
BYTES = Shape(layers=2, width=128, heads=4, vocabulary=256, bias=False)


class Transformer(nn.Module):
    """A causal language model. ``forward`` gives the loss, in fp32."""

    def __init__(self, shape: Shape = BYTES) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                shape.width,
                shape.heads,
                dim_feedforward=4 * shape.width,
                dropout=0.0,
                activation="gelu",
                batch_first=True,
                norm_first=True,
                bias=shape.bias,
            )
            for _ in range(shape.layers)
        )
        self.head = None if shape.tied else nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(self, batch: Tensor) -> Tensor:
        inputs, targets = batch[:, :-1], batch[:, 1:]
        mask = nn.Transformer.generate_square_subsequent_mask(inputs.shape[1], device=batch.device)
        hidden = self.embedding(inputs)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        head = self.embedding if self.head is None else self.head
        logits = F.linear(F.layer_norm(hidden, hidden.shape[-1:]), head.weight)
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
