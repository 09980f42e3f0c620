"""Nested values as JSON plus raw tensors, so that nothing a peer sends is ever unpickled."""

import base64
import contextlib
import io
from typing import Any

import torch
from torch import Tensor

_SEQUENCES = {"list": list, "tuple": tuple, "Size": torch.Size}


def encode(value: Any, tensors: list[Tensor], where: str = "the value") -> Any:
    """Returns JSON data that describes ``value``, and appends its tensors to ``tensors``."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) in (Tensor, torch.nn.Parameter):
        tensors.append(value.to_dense() if value.is_sparse else value.detach())
        return ["tensor", str(value.dtype), list(value.shape)]
    if isinstance(value, torch.dtype):
        return ["dtype", str(value)]
    if isinstance(value, dict):
        pairs = value.items()
        return ["dict", [[encode(k, []), encode(v, tensors, f"{where}[{k!r}]")] for k, v in pairs]]
    if type(value) in _SEQUENCES.values():
        return [type(value).__name__, [encode(item, tensors, where) for item in value]]
    raise TypeError(
        f"{where} is a {type(value).__name__}, which cannot travel between ranks: optimizer state "
        "must be plain tensors, numbers and strings, or lists, tuples and dicts of them"
    )


def encodable(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """The entries that can travel."""
    kept = {}
    for key, value in mapping.items():
        with contextlib.suppress(TypeError):
            encode(value, [])
            kept[key] = value
    return kept


def decode(data: Any, tensors: list[Tensor]) -> Any:
    """Rebuilds a value with empty host tensors, which are appended to ``tensors`` to be filled."""
    if not isinstance(data, list):
        return data
    kind, body = data[:2]
    if kind == "tensor":
        tensors.append(torch.empty(data[2], dtype=_dtype(body), device="cpu"))
        return tensors[-1]
    if kind == "dtype":
        return _dtype(body)
    if kind == "dict":
        return {decode(key, []): decode(item, tensors) for key, item in body}
    return _SEQUENCES[kind]([decode(item, tensors) for item in body])


def to_text(value: Any) -> str:
    """For a small value. Only what ``weights_only=True`` allows comes back."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return base64.b64encode(buffer.getvalue()).decode()


def from_text(text: str) -> Any:
    return torch.load(io.BytesIO(base64.b64decode(text)), map_location="cpu", weights_only=True)


def _dtype(name: str) -> torch.dtype:
    return getattr(torch, name.removeprefix("torch."))
