"""State dicts in the format of the plain optimizer, which torch's own code packs and checks.

The same file must load with and without this package, at any number of ranks.
"""

import contextlib
import inspect
from collections import deque
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from ..comm import codec
from ..layout.options import Options
from ..layout.parameters import Groups, Parameters, hyperparameters, listed
from ..update.inner.inner_class import InnerClass
from ..update.masters import MASTER
from ..update.values import State
from .reshard import copy_value, unwrapped


class Loaded(NamedTuple):
    """State that has passed every check, ready to replace the current one."""

    state: State
    groups: Groups


class PlainFormat:
    """Reads and writes the class's own state dicts, through its own code."""

    def __init__(
        self, inner_class: InnerClass, options: Options, groups: Groups, own_hooks: bool
    ) -> None:
        self._inner_class, self._options, self._groups = inner_class, options, groups
        self._miniature, self._stand_ins = inner_class.miniature(groups, options.update_dtype)
        if not own_hooks:  # the optimizer object has them too, and runs them
            _torch.optim.clear_optimizer_hooks(self._miniature)
        self._initial = dict(self._miniature.state)  # what the constructor makes

    def pack(self, state: State) -> dict[str, Any]:
        """A state dict from state that is keyed by parameter."""
        for group, small in zip(self._groups, self._miniature.param_groups):
            params = small["params"]
            small.clear()
            small.update(group, params=params)
        self._miniature.state.clear()
        for key, value in state.items():
            if not isinstance(key, Tensor):
                self._miniature.state[key] = value
            elif key in self._stand_ins:
                self._miniature.state[self._stand_ins[key]] = value
        with self._inner_class.attributes_for(self._miniature):
            return self._miniature.state_dict()

    def match(self, state_dict: Any, params: Parameters) -> dict[int, Any]:
        """Checks a state dict against the groups. Returns each parameter's key in it."""
        if not (isinstance(state_dict, Mapping) and {"state", "param_groups"} <= state_dict.keys()):
            raise ValueError(
                'a state dict must have the keys "state" and "param_groups"; pass what an '
                "optimizer's state_dict() returned"
            )
        saved = [len(group["params"]) for group in state_dict["param_groups"]]
        current = [len(group["params"]) for group in self._groups]
        if saved != current:
            raise ValueError(
                f"the state dict has parameter groups of sizes {saved} but the optimizer has "
                f"{current}; build it with the groups that were saved"
            )
        if self._inner_class.from_torch:
            self._check_class(state_dict)
        keys = {
            params.numbers[id(param)]: key
            for group, saved_group in zip(self._groups, state_dict["param_groups"])
            for param, key in zip(group["params"], saved_group["params"])
            if id(param) in params.numbers
        }
        for number, key in keys.items():
            for name, value in state_dict["state"].get(key, {}).items():
                if isinstance(value, Tensor) and not self._fits(name, value, params.shapes[number]):
                    raise ValueError(
                        f"{name!r} has shape {tuple(value.shape)} in the state dict, but "
                        f"{params.label(number)} has shape {tuple(params.shapes[number])}; load "
                        "state that was saved for the same parameters, in the same order"
                    )
        return keys

    @torch.inference_mode(False)  # the state must be writable in any mode
    def unpack(
        self,
        state_dict: Mapping[str, Any],
        params: Parameters,
        keys: dict[int, Any],
        parts: Iterable[tuple[int, State]],
        keep_dtypes: Container[int] = (),
        unchanged: bool = False,
    ) -> Loaded:
        """Casts ``parts`` as the class would on loading. ``state_dict`` gives all the rest.

        ``unchanged`` parts are only moved to their devices.
        """
        known = set(keys.values())
        state = {k: copy_value(v) for k, v in state_dict["state"].items() if k not in known}
        for number, part in parts:
            dtype = params.dtypes[number]
            if self._options.update_dtype(dtype) == dtype and not unchanged:
                part.pop(MASTER, None)
            for key, value in part.items():
                if unwrapped(value) is not value and self._inner_class.uses_key(key):
                    raise ValueError(
                        f"{key!r} of {params.label(number)} has shape "
                        f"{tuple(unwrapped(value).shape)}, not one value for each element, so it "
                        'cannot be divided; use partition="tensors"'
                    )
            state[keys[number]] = part
        self._load(state_dict, state)
        groups = [hyperparameters(group) for group in self._miniature.param_groups]
        loaded = {k: v for k, v in self._miniature.state.items() if not isinstance(k, Tensor)}
        for number, param in enumerate(params.tensors):
            cast = self._miniature.state.get(self._stand_ins[param])
            if cast and keys[number] in state:
                saved = state[keys[number]]
                device = self._options.state_device(param.device)
                loaded[param] = _mended(cast, saved, device, unchanged or number in keep_dtypes)
                if device != param.device:
                    _place_scalars(loaded[param], groups[params.group_of[number]], param.device)
        for param, key in zip(listed(self._groups), listed(state_dict["param_groups"])):
            if id(param) not in params.numbers and key in state:
                cast = self._miniature.state[self._stand_ins[param]]
                loaded[param] = _mended(cast, state[key], param.device, False)
        for group, small in zip(groups, self._miniature.param_groups):
            group.update({k: small[k] for k in ("param_names",) if k in small})
        return Loaded(loaded, groups)

    def _load(self, state_dict: Mapping[str, Any], state: State) -> None:
        """A class may count on the entries that its constructor makes, for other ranks' too."""
        pairs = zip(self._miniature.param_groups, state_dict["param_groups"])
        initial = {
            key: self._initial[stand_in]
            for group, saved in pairs
            for stand_in, key in zip(group["params"], saved["params"])
            if self._initial.get(stand_in)
        }
        with self._inner_class.attributes_for(self._miniature):
            self._miniature.load_state_dict({**state_dict, "state": initial | state})

    def _check_class(self, state_dict: Mapping[str, Any]) -> None:
        expected = set(self._miniature.defaults)
        if self._inner_class.base is not None:  # a subclass may fill in its own afterwards
            expected &= inspect.signature(self._inner_class.base).parameters.keys()
        self._load(state_dict, {})  # fills in keys newer than it
        missing = {key for group in self._miniature.param_groups for key in expected - group.keys()}
        if missing:
            raise ValueError(
                f"the state dict lacks {', '.join(sorted(missing))}, so it is not from "
                f"{self._inner_class.name}; build the optimizer with the class that saved it"
            )

    def _fits(self, name: str, value: Tensor, shape: torch.Size) -> bool:
        if value.dim() == 0 or value.shape == shape or not self._inner_class.uses_key(name):
            return True
        if name == MASTER or self._inner_class.elementwise:
            return False
        # Adafactor keeps sums over rows and columns. Of other packages' state nothing is known.
        factored = value.dim() == len(shape) and all(
            n in (1, m) for n, m in zip(value.shape, shape)
        )
        return factored or not self._inner_class.from_torch


def _place_scalars(entry: Any, group: dict[str, Any], device: torch.device) -> None:
    """Scalars are not offloaded. They go where torch's loading puts them."""
    for key, value in entry.items() if isinstance(entry, dict) else ():
        on_device = key != "step" or group.get("fused") or group.get("capturable")
        if type(value) is Tensor and not value.dim() and on_device:
            entry[key] = value.to(device)


def _mended(cast: Any, saved: Any, device: torch.device, keep_dtypes: bool) -> Any:
    """What torch's loading has made of a saved value, without the harm that it does.

    It casts all tensors to the parameter's dtype, which rounds NAdam's and ASGD's scalars. It takes
    strings and deques for lists, and leaves the tensors inside other objects on the host.
    """
    if isinstance(cast, dict):
        saved = saved if isinstance(saved, dict) else {}
        return {k: _mended(v, saved.get(k), device, keep_dtypes) for k, v in cast.items()}
    if isinstance(cast, Tensor):
        undo = keep_dtypes and isinstance(saved, Tensor) and saved.dtype != cast.dtype
        return saved.to(cast.device) if undo else cast
    if isinstance(cast, str) and isinstance(saved, str):
        return saved
    if type(cast) in (list, tuple, deque) and type(saved) is type(cast) and len(saved) == len(cast):
        items = [_mended(*pair, device, keep_dtypes) for pair in zip(cast, saved)]
        return deque(items, saved.maxlen) if type(cast) is deque else type(cast)(items)
    if hasattr(cast, "__dict__"):
        with contextlib.suppress(TypeError):  # then it was never taken off its device
            return codec.map_tensors(cast, lambda t: t.to(device) if t.dim() else t)
    return cast
