"""Between whole state dicts, whose tensors may be stand-ins, and this rank's parts."""

import contextlib
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..layout.checksum import digest, joined_bytes, sample
from ..layout.dtensors import undistributed
from ..layout.parameters import listed
from ..update.values import State
from .edits import Edits
from .local_state import LocalState
from .plain_format import Loaded
from .shard import Shard
from .stand_in import HOST, LOCK, ShardedState
from .view import View


def stage(local: LocalState, state_dict: Mapping[str, Any], own_hooks: bool = False) -> Loaded:
    """Checks a state dict, and copies this rank's part of it."""
    form, layout = local.format(own_hooks), local.layout
    if layout.params.distributed and isinstance(state_dict, Mapping) and "state" in state_dict:
        entries = {key: undistributed(entry) for key, entry in state_dict["state"].items()}
        state_dict = {**state_dict, "state": entries}
    keys = form.match(state_dict, layout.params)

    def place(number: int, tensor: Tensor) -> tuple[torch.device, torch.dtype]:
        stays = type(tensor) is ShardedState and tensor.dim()
        return local.options.state_device(tensor.device) if stays else HOST, tensor.dtype

    with LOCK, torch.inference_mode(False), torch.no_grad():
        mine = {number: state_dict["state"].get(keys[number], {}) for number in layout.parts}
        edits = Edits(local.shard, mine, {}, place)
        parts = ((number, edits.part(number)) for number in edits.entries)
        return form.unpack(state_dict, layout.params, keys, parts, local.keeps_dtypes)


def sampled(local: LocalState, state_dict: Mapping[str, Any], fetch: bool) -> int:
    """Tells apart state dicts that `stage` has accepted. Stand-ins count only with ``fetch``."""
    numbers, found = local.layout.params.numbers, []
    for param, key in zip(listed(local.groups), listed(state_dict["param_groups"])):
        entry = undistributed(state_dict["state"].get(key, {})) if id(param) in numbers else {}
        for name, value in sorted(entry.items(), key=lambda item: repr(item[0])):
            if fetch and type(value) is ShardedState:
                value = value.read(HOST)
            if type(value) is Tensor and not value.is_sparse and local.inner_class.uses_key(name):
                found.append(sample(value.detach()).to(HOST, copy=True))
    return digest(joined_bytes(found, HOST).numpy().tobytes())


def stage_parts(
    local: LocalState,
    header: Mapping[str, Any],
    parts: Iterable[tuple[int, State]],
    keep_dtypes: Container[int],
) -> Loaded:
    form, params = local.format(), local.layout.params
    return form.unpack(header, params, form.match(header, params), parts, keep_dtypes)


class Divided:
    """A state dict on its way into a checkpoint. Unedited parts are not copied."""

    def __init__(self, local: LocalState, state_dict: Any) -> None:
        self._local, numbers = local, local.layout.params.numbers
        params = listed(local.groups)
        try:
            state, saved = dict(state_dict["state"]), listed(state_dict["param_groups"])
            keys = dict(zip(map(id, params), saved, strict=True))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                'a hook or the class has taken "state" or "param_groups" out of the state dict, or '
                "parameters out of its groups, so it cannot be divided among the ranks; only add "
                "items and change values, or save optimizer.state_dict() with torch.save"
            ) from error
        self._whole = {param: undistributed(state.pop(key, {})) for param, key in keys.items()}
        self._entries = {number: self._whole.pop(param) for param, number in numbers.items()}
        groups = [dict(group) for group in state_dict["param_groups"]]
        self.header = {**state_dict, "state": state, "param_groups": groups}
        self._edits: Edits | None = None
        if local.updater is not None:
            with LOCK:
                known = local.shard.metadata()
                self._edits = Edits(local.shard, self._entries, known, self._place)

    def difference(self) -> str:
        """All ranks call this together."""
        return self._local.difference(self._edits, self._entries.__getitem__)

    def parts(self) -> dict[int, State]:
        """By each parameter's id(). The entries of those that are left out are whole."""
        parts, layout = self._entries, self._local.layout
        if self._edits is not None:
            with LOCK, torch.no_grad():
                parts = {n: self._edits.part(n, copy=False) for n in layout.parts}
        return self._whole | {id(layout.params.tensors[n]): part for n, part in parts.items()}

    def _place(self, number: int, tensor: Tensor) -> tuple[torch.device, torch.dtype]:
        return self._local.options.state_device(tensor.device), tensor.dtype


@contextlib.contextmanager
def as_whole(
    local: LocalState,
    header: dict[str, Any],
    parts: Iterable[tuple[int, State]],
    keep_dtypes: Container[int],
) -> Iterator[dict[str, Any]]:
    """The state dict that some parts make up, for hooks to see. All ranks enter this together."""
    layout, channel = local.layout, local.shard.channel
    shard = Shard(layout, local.options, "saved state")
    shard.parts.update((layout.params.tensors[number], part) for number, part in parts)
    shard.serve(channel)
    shard.exchange_metadata()
    view = View(shard, lambda key: True)
    view.publish()
    keys = zip(listed(local.groups), listed(header["param_groups"]))
    state = {key: view.state.pop(param) for param, key in keys if param in view.state}
    state_dict = {**header, "state": state | header["state"]}
    local.keeps_dtypes = keep_dtypes
    try:
        yield state_dict
        for holder in (state, state_dict):
            holder.clear()
        with LOCK:
            view.claim({})  # for what a hook has kept
        shard.wait_for_readers()
    finally:
        local.keeps_dtypes = ()
        channel.withdraw(shard.service.name)
