"""What one rank holds of an optimizer: a layout, its part of the state, and who updates it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..comm.channel import Channel
from ..comm.versioned import VersionedService
from ..layout.options import Options
from ..layout.parameters import Groups, Layout, Parameters
from ..layout.plan import whole_plan
from .elementwise import Elementwise
from .inner import InnerClass, copy_scalar_attributes
from .plain_format import Loaded, PlainFormat
from .reshard import reshard, with_strides_of
from .updater import Plain, State, Updater, extras
from .whole_shard import WholeShard

_AWAITED = "a change of the optimizer's state"


class LocalState:
    def __init__(self, inner_class: InnerClass, options: Options, groups: Groups) -> None:
        self.inner_class, self.options, self.groups = inner_class, options, groups
        self.state: State = defaultdict(dict)
        self.layout = Layout.whole(Parameters(groups))
        self.updater: Updater | Plain | None = None
        self.service = VersionedService("state", "its optimizer state", self._read_own)
        self._channel: Channel | None = None

    def serve(self, channel: Channel) -> None:
        self._channel = channel
        channel.serve(self.service.name, self.service.serve)

    def release(self) -> None:
        self.state, self.updater = defaultdict(dict), None

    def move_to(self, layout: Layout) -> None:
        """Moves the state to its owners under a new layout. All ranks call this together."""
        dtypes = layout.params.dtypes
        plain = self._channel is None and all(self.options.update_dtype(d) == d for d in dtypes)
        if plain and isinstance(self.updater, Plain):
            self.layout = layout
            return
        loaded = None if self.updater is None else self._migrate(layout)
        with self.service.changing():
            self.layout = layout
            if loaded is not None:
                self._replace_state(loaded.state, plain)
            if plain:
                self.updater = Plain(self.groups, self.inner_class, self.state)
            else:
                kind = Elementwise if self.inner_class.elementwise else WholeShard
                self.updater = kind(layout, self.inner_class, self.options, self.state)
            if loaded is not None:
                copy_scalar_attributes(loaded.carrier, self.updater.inner)
            self._state_changed()

    def format(self) -> PlainFormat:
        assert self.updater is not None
        return PlainFormat(self.inner_class, self.options, self.groups, self.updater.inner)

    def header(self) -> dict[str, Any]:
        """The plain state dict without any parameter's state."""
        return self.format().pack(extras(self.state))

    def state_dict(self) -> dict[str, Any]:
        plan, params = self.layout.plan, self.layout.params
        if plan.world_size == 1:
            return self.format().pack(self.state)
        parts = reshard(plan, self._read, whole_plan(plan.numels).parts(0), params.shapes)
        keys = self._keys()
        state = {keys[n]: with_strides_of(keys[n], part) for n, part in parts}
        return self.format().pack(state | extras(self.state))

    def stage(self, state_dict: Mapping[str, Any]) -> Loaded:
        """Checks a plain state dict, and copies this rank's part of it."""
        form, params = self.format(), self.layout.params
        keys = form.match(state_dict, params)

        def read(rank: int, numbers: list[int]) -> dict[int, State]:
            return {number: state_dict["state"].get(keys[number], {}) for number in numbers}

        parts = reshard(whole_plan(self.layout.plan.numels), read, self.layout.parts, params.shapes)
        return form.unpack(state_dict, params, keys, parts)

    @torch.inference_mode(False)  # it may copy the state
    def install(self, loaded: Loaded) -> None:
        """Replaces the state and the hyperparameters. All ranks call this together."""
        assert self.updater is not None
        with self.service.changing():
            self._replace_state(loaded.state, isinstance(self.updater, Plain))
            for group, values in zip(self.groups, loaded.groups):
                kept = {key: group[key] for key in ("params", "param_names") if key in group}
                group.clear()  # in place: schedulers and wrappers hold these dicts
                group.update(kept | values)
            copy_scalar_attributes(loaded.carrier, self.updater.inner)
            self._state_changed()

    def _migrate(self, layout: Layout) -> Loaded:
        old, new = self.layout.params, layout.params
        kept = {
            was: new.numbers[id(p)] for was, p in enumerate(self._keys()) if id(p) in new.numbers
        }
        kept = {was: now for was, now in kept.items() if old.shapes[was] == new.shapes[now]}
        for now in set(range(len(new))) - set(kept.values()):
            if self.state.get(new.tensors[now]):
                raise ValueError(
                    f"{new.label(now)} is new or has a new shape, so its entry in optimizer.state "
                    "cannot be this rank's part of it; delete the entry, or use load_state_dict()"
                )
        same_dtype = {now for was, now in kept.items() if old.dtypes[was] == new.dtypes[now]}
        targets = {was: layout.parts[now] for was, now in kept.items() if now in layout.parts}
        parts = reshard(self.layout.plan, self._read, targets, old.shapes)
        form, header = self.format(), self.header()
        renumbered = ((kept[was], part) for was, part in parts)
        loaded = form.unpack(header, new, form.match(header, new), renumbered, same_dtype)
        if self._channel is not None:
            self._channel.gate.union(b"\0", _AWAITED)  # until no rank needs the old parts
        return loaded

    def _replace_state(self, state: State, plain: bool) -> None:
        self.state.clear()
        if isinstance(self.updater, Updater):
            self.updater.state_replaced()
        for key, value in state.items():
            strided = plain and isinstance(key, Tensor)
            self.state[key] = with_strides_of(key, value) if strided else value

    def _state_changed(self) -> None:
        if self._channel is not None:
            params = self.layout.params
            self._channel.mark(set(params.devices))
            # torch.distributed.checkpoint takes a step on ranks whose state is empty.
            if any(self._channel.gate.union(bytes([bool(self.state)]), _AWAITED)):
                self.state.setdefault(params.tensors[0], {})

    def _keys(self) -> list[Tensor]:
        """The parameters as laid out, or those that the user has put in their places since."""
        old = self.layout.params
        now = {id(p): p for group in self.groups for p in group["params"]}
        if len(now) != len(old):
            return old.tensors
        pairs = zip(old.tensors, now.values())
        return [was if id(was) in now or id(new) in old.numbers else new for was, new in pairs]

    def _read_own(self, params: Iterable[int]) -> dict[int, State]:
        tensors = self._keys()
        return {param: dict(self.state.get(tensors[param], {})) for param in params}

    def _read(self, rank: int, params: list[int]) -> Mapping[int, State]:
        if self._channel is None or rank == self.layout.rank:
            return self.service.own(params)
        return self.service.ask(self._channel, rank, params)
