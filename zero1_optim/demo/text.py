"""The demo's training data. Its tokens are bytes, so any language and encoding will do."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from .model import CONTEXT

MAX_BYTES = 16 * 2**20
_WINDOW = CONTEXT + 1


def read_text(path: Path | None = None) -> bytes:
    """The start of a file; by default the Python language reference that ``help()`` shows."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values()).encode()
    with path.expanduser().open("rb") as file:
        text = file.read(MAX_BYTES)
    if len(text) < _WINDOW:
        raise ValueError(f"{path} has {len(text)} bytes; choose a text of {_WINDOW} or more")
    return text


def batches(text: bytes, rank: int, batch_size: int = 8) -> Iterator[Tensor]:
    """Endless batches of random windows: the same in every run, and different on every rank."""
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, _WINDOW, 1)
    generator = torch.Generator().manual_seed(rank)
    while True:
        yield windows[torch.randint(len(windows), (batch_size,), generator=generator)].long()
