"""Writes the safetensors format one tensor at a time, where its library needs all at once.

A file is the length of a JSON header in 8 bytes, that header, and the tensors' bytes with no gaps.
"""

import json
import math
from collections.abc import Callable, Mapping
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

DTYPES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}


class Form(NamedTuple):
    dtype: torch.dtype
    shape: list[int]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write(
    stream: BinaryIO,
    forms: Mapping[str, Form],
    read: Callable[[str], Tensor],
    metadata: dict[str, str],
) -> None:
    names = sorted(forms, key=lambda name: -forms[name].dtype.itemsize)  # so that all are aligned
    header: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for name in names:
        form = forms[name]
        span = [offset, offset + form.nbytes]
        header[name] = {"dtype": DTYPES[form.dtype], "shape": form.shape, "data_offsets": span}
        offset = span[1]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    stream.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        stream.write(_raw_bytes(read(name)))


def _raw_bytes(tensor: Tensor) -> memoryview:
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data
