"""Says after the first step what could not be saved, before hours of training depend on it."""

import warnings

from ..comm import codec
from ..layout.parameters import Parameters
from .partial import unmarked
from .runs import State


def warn_if_unsavable(name: str, params: Parameters, state: State) -> None:
    try:
        for number, param in enumerate(params.tensors):
            codec.encode(unmarked(state.get(param, {})), [], f"the state of {params.label(number)}")
    except TypeError as error:
        warnings.warn(
            f"state_dict() and save_checkpoint() will fail for {name}: {error}", stacklevel=2
        )
