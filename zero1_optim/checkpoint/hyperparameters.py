"""A checkpoint is of one run, so the ranks that save it must have the same hyperparameters."""

import enum
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..layout.checksum import checksum
from ..layout.parameters import Groups, hyperparameters
from .ranks import Ranks
from .values import is_dense

_SHOWN_NUMEL = 4


def check_same_hyperparameters(ranks: Ranks) -> None:
    mine = ranks.each(lambda: describe(ranks.engine.groups)) if ranks.size > 1 else {}
    if difference := ranks.first_difference(mine, "unset"):
        raise refusal(difference)


def refusal(difference: str) -> RuntimeError:
    return RuntimeError(
        f"the ranks have different hyperparameters: {difference}. Nothing was saved, and any "
        "earlier checkpoint is intact. Set them alike on every rank, and save once all have "
        "stepped their scheduler; to save on a signal, set a flag in the handler"
    )


def describe(groups: Groups) -> dict[str, str]:
    """Unlike the comparison at each step, this may wait for a device, and so sees every value."""
    named = (
        (f"{key} of group {number}", _show(value))
        for number, group in enumerate(groups)
        for key, value in hyperparameters(group).items()
    )
    return dict(sorted(named))


def _show(value: Any) -> str:
    if is_dense(value) and value.numel() > _SHOWN_NUMEL:
        return f"a tensor of shape {tuple(value.shape)} with checksum {int(checksum(value))}"
    if is_dense(value) or isinstance(value, np.ndarray | np.generic):
        return _show(value.tolist())
    if isinstance(value, list | tuple | deque):
        return f"({', '.join(map(_show, value))})"
    if isinstance(value, Mapping | set | frozenset):
        items = value.items() if isinstance(value, Mapping) else value
        return f"{{{', '.join(sorted(map(_show, items)))}}}"
    if isinstance(value, float) and value.is_integer():
        return repr(int(value))  # a rate that is clamped to 0 is the same as 0.0
    if value is None or isinstance(value, int | float | complex | str | enum.Enum | torch.dtype):
        return repr(value)
    return f"a {type(value).__name__}"  # such as a function, or each rank's own device
