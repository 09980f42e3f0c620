"""Says after the first step what could not be saved, before hours of training depend on it."""

import warnings

from ..comm import codec
from ..layout.parameters import Parameters, hyperparameters
from .values import State


def warn_if_unsavable(name: str, params: Parameters, state: State) -> None:
    try:
        for number, param in enumerate(params.tensors):
            codec.encode(state.get(param, {}), [], f"the state of {params.label(number)}")
        for index, group in enumerate(params.groups):
            values = {k: v for k, v in hyperparameters(group).items() if not callable(v)}
            codec.encode(values, [], f"param_groups[{index}]")
    except TypeError as error:
        warnings.warn(f"saving {name} will fail: {error}", stacklevel=2)
