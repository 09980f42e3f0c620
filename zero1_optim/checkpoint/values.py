"""Single values on their way to disk: how each is stored, and whether it would load again."""

import hashlib
import io
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..layout.checksum import checksum


def is_dense(value: Any) -> bool:
    """Whether it is stored as a tensor. Everything else is pickled."""
    return (
        type(value) in (Tensor, nn.Parameter)
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested)
    )


def fingerprints(values: Mapping[str, Any]) -> dict[str, bytes]:
    """Eight bytes for each value, in the same order. The host waits once for each device."""
    found: dict[str, bytes] = {}
    sums: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
    for name, value in values.items():
        if is_dense(value):
            sums[value.device][name] = checksum(value)
        else:
            found[name] = hashlib.sha256(_pickled(value).getbuffer()).digest()[:8]
    for named in sums.values():
        for name, number in zip(named, torch.stack(list(named.values())).tolist()):
            found[name] = number.to_bytes(8, "little", signed=True)
    return {name: found[name] for name in values}


def check_loadable(label: str, value: Any) -> None:
    """Refuses now what ``weights_only=True`` would refuse when the job has to be resumed."""
    if is_dense(value) or value is None or type(value) in (bool, int, float, str):
        return
    try:
        torch.load(_pickled(value), map_location="cpu", weights_only=True)
    except Exception as error:
        if isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                check_loadable(f"{label}[{key!r}]", item)
        kind = f"{type(value).__module__}.{type(value).__qualname__}"
        raise TypeError(
            f"{label} is a {kind} that torch.load(weights_only=True) cannot read back; convert it "
            "to tensors, numbers, strings, lists and dicts (an object's state_dict(), say), or "
            "allow its class with torch.serialization.add_safe_globals before saving and loading"
        ) from error


def _pickled(value: Any) -> io.BytesIO:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return buffer
