"""What one rank holds of an optimizer: a layout, its part of the state, and who updates it."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..comm.channel import Channel
from ..comm.versioned import VersionedService
from ..layout.dtensors import distributed, local, undistributed
from ..layout.options import Options
from ..layout.parameters import Groups, Layout, Parameters
from ..layout.plan import whole_plan
from . import offload
from .elementwise import Elementwise
from .exposure import Exposure
from .inner import InnerClass, copy_scalar_attributes
from .offload import OffloadedElementwise, OffloadedWholeShard
from .partial import unmarked
from .plain_format import Loaded, PlainFormat
from .reshard import reshard, with_strides_of
from .updater import Plain, State, Updater, extras
from .whole_shard import WholeShard
from .wrappers import SLOW_WEIGHTS, with_part_of_slow_weights

_AWAITED = "a change of the optimizer's state"


class LocalState:
    def __init__(self, inner_class: InnerClass, options: Options, groups: Groups) -> None:
        self.inner_class, self.options, self.groups = inner_class, options, groups
        self.state: State = defaultdict(dict)
        self.layout = Layout.whole(Parameters(groups))
        self.updater: Updater | Plain | None = None
        self.service = VersionedService("state", "its optimizer state", self.entries)
        self.opened: dict[int, Tensor] | None = None  # inside full_state(), by id()
        self._exposure = Exposure(self.state)
        self._channel: Channel | None = None
        self._slow_in_parts = False

    def serve(self, channel: Channel) -> None:
        self._channel = self._exposure.channel = channel
        channel.serve("edits", self._exposure.serve)
        channel.serve(self.service.name, self.service.serve)

    def release(self) -> None:
        self.state, self.updater = defaultdict(dict), None
        self._exposure = Exposure(self.state)

    def expose(self) -> State:
        """The state, for the user to read, edit and keep."""
        if not self._exposure.begun and isinstance(self.updater, Updater):
            self._exposure.begun = True
            self.updater.separate_state()
            self._exposure.mark(self.layout)
        self._exposure.note_use()
        return self.state

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """For a change that all ranks make. Peers can read the state only before and after it."""
        with self.service.changing():
            self._exposure.unmark()
            yield
            self._exposure.mark(self.layout)
        if self._slow_in_parts:
            self._gather_slow_weights()

    def _gather_slow_weights(self) -> None:
        """A wrapper needs them whole on every rank."""
        assert self._channel is not None
        self._slow_in_parts, params = False, self.layout.params.tensors
        entries = self._whole(range(len(params)))
        slow = {params[n]: entry[SLOW_WEIGHTS] for n, entry in entries if SLOW_WEIGHTS in entry}
        self._channel.gate.union(b"\0", _AWAITED)  # until no rank needs the parts
        with self.changing():
            for param, weights in slow.items():
                self.state[param][SLOW_WEIGHTS] = torch.empty_like(param).copy_(weights)
            self._channel.mark(set(self.layout.params.devices))

    def check_divided(self, doing: str) -> None:
        if self.opened is not None:
            raise RuntimeError(f"{doing} cannot run inside full_state(); call it afterwards")

    def open(self, numbers: list[int]) -> None:
        """Puts whole entries in the place of this rank's parts. All ranks call this together."""
        params = self.layout.params
        whole = self._cast(params, self._whole(numbers), range(len(params))).state
        if self._channel is not None:
            self._channel.gate.union(b"\0", _AWAITED)  # until no rank needs the parts
        self.opened = {id(params.tensors[n]): params.tensors[n] for n in numbers}
        with self.changing():
            for param in self.opened.values():
                self.state.pop(param, None)
                if param in whole:
                    self.state[param] = _as_plain(param, whole[param])

    def close(self, lay_out: Callable[[], None]) -> None:
        """Undoes `open`. In between, the user may have resized or replaced parameters too."""
        known, opened, self.opened = self.layout.params.numbers, self.opened or {}, None
        keys = [k for k in self.state if isinstance(k, Tensor)]
        whole = {
            id(k): unmarked(self.state.pop(k))
            for k in keys
            if id(k) in opened or id(k) not in known
        }
        lay_out()
        params, own = self.layout.params, self.layout.parts
        entries = {
            params.numbers[k]: undistributed(e) for k, e in whole.items() if k in params.numbers
        }
        targets = {number: own[number] for number in entries if number in own}
        plan = whole_plan(self.layout.plan.numels)
        parts = reshard(plan, lambda rank, numbers: entries, targets, params.shapes)
        cast = self._cast(params, parts, range(len(params))).state
        with self.changing():
            for param in (params.tensors[number] for number, entry in entries.items() if entry):
                self.state[param] = cast.get(param, {})
            self._state_changed()

    def _cast(
        self, params: Parameters, parts: Iterable[tuple[int, State]], keep_dtypes: Container[int]
    ) -> Loaded:
        form, header = self.format(), self.header()
        return form.unpack(header, params, form.match(header, params), parts, keep_dtypes)

    def _whole(self, numbers: Iterable[int]) -> Iterator[tuple[int, State]]:
        plan = self.layout.plan
        whole = whole_plan(plan.numels)
        targets = {number: whole.pieces(number) for number in numbers}
        return reshard(plan, self._read, targets, self.layout.params.shapes)

    def move_to(self, layout: Layout) -> None:
        """Moves the state to its owners under a new layout. All ranks call this together."""
        if self._channel is not None:
            channel = self._channel
            ranks = [channel.monitor.ranks[rank] for rank in channel.topology.sharing]
            self.inner_class.check_sums(self.groups, ranks)
        kind = self._kind(layout.params)
        plain = kind is None
        if plain and isinstance(self.updater, Plain):
            self.layout = layout
            return
        loaded = None if self.updater is None else self._migrate(layout)
        with self.changing():
            self.layout = layout
            if loaded is not None:
                self._replace_state(loaded.state, plain)
            if kind is None:
                self.updater = Plain(self.groups, self.inner_class, self.state)
            else:
                self.updater = kind(
                    layout, self.inner_class, self.options, self.state, self._channel
                )
                if self._exposure.begun:
                    self.updater.separate_state()
            if loaded is not None:
                copy_scalar_attributes(loaded.carrier, self.updater.inner)
            self._state_changed()

    def _kind(self, params: Parameters) -> type[Updater] | None:
        """None where the user's class can run as it is."""
        inner_class = self.inner_class
        if params.distributed and not inner_class.elementwise:
            raise ValueError(
                f"{inner_class.name} may need whole tensors, and a rank has only a slice of a "
                "DTensor; give DTensor parameters to one of torch's elementwise optimizers, such "
                "as AdamW or SGD, or use the plain optimizer"
            )
        if offload.is_offloaded(self.options, params):
            offload.check_class(inner_class, self.groups)
            return OffloadedElementwise if inner_class.elementwise else OffloadedWholeShard
        mastered = any(self.options.update_dtype(dtype) != dtype for dtype in params.dtypes)
        if self._channel is None and not mastered and not params.distributed:
            return None
        return Elementwise if inner_class.elementwise else WholeShard

    def format(self) -> PlainFormat:
        assert self.updater is not None
        return PlainFormat(self.inner_class, self.options, self.groups, self.updater.inner)

    def header(self) -> dict[str, Any]:
        """The plain state dict without any parameter's state."""
        return self.format().pack(extras(self.state))

    def state_dict(self) -> dict[str, Any]:
        if self.layout.plan.world_size == 1:
            held = self.expose()
            if isinstance(self.updater, Updater):
                held = {k: _as_plain(k, v) if isinstance(k, Tensor) else v for k, v in held.items()}
            return self.format().pack(held)
        keys, opened = self._keys(), self.opened or {}
        state = {
            param: unmarked(self.state[param]) for param in opened.values() if self.state.get(param)
        }
        with self._exposure.same_edits() if not opened else contextlib.nullcontext():
            for n, part in self._whole(n for n, key in enumerate(keys) if id(key) not in opened):
                state[keys[n]] = _as_plain(keys[n], part)
        return self.format().pack(state | extras(self.state))

    def stage(self, state_dict: Mapping[str, Any]) -> Loaded:
        """Checks a plain state dict, and copies this rank's part of it."""
        form, params = self.format(), self.layout.params
        if params.distributed and isinstance(state_dict, Mapping) and "state" in state_dict:
            entries = {key: undistributed(entry) for key, entry in state_dict["state"].items()}
            state_dict = {**state_dict, "state": entries}
        keys = form.match(state_dict, params)

        def read(rank: int, numbers: list[int]) -> dict[int, State]:
            return {n: unmarked(state_dict["state"].get(keys[n], {})) for n in numbers}

        parts = reshard(whole_plan(self.layout.plan.numels), read, self.layout.parts, params.shapes)
        return form.unpack(state_dict, params, keys, parts)

    @torch.inference_mode(False)  # it may copy the state
    def install(self, loaded: Loaded) -> None:
        """Replaces the state and the hyperparameters. All ranks call this together."""
        assert self.updater is not None
        with self.changing():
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
        loaded = self._cast(new, ((kept[was], part) for was, part in parts), same_dtype)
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
        params = self.layout.params
        if self._channel is None:
            for param in (p for p in params.tensors if SLOW_WEIGHTS in self.state.get(p, ())):
                self.state[param][SLOW_WEIGHTS] = self.state[param][SLOW_WEIGHTS].to(param)
        else:
            self._channel.mark(set(params.devices))
            slow = any(SLOW_WEIGHTS in self.state.get(param, ()) for param in params.tensors)
            union = self._channel.gate.union(bytes([bool(self.state), slow]), _AWAITED)
            self._slow_in_parts = bool(union[1])
            if union[0]:  # torch.distributed.checkpoint takes a step on ranks whose state is empty
                self.state.setdefault(params.tensors[0], {})

    def _keys(self) -> list[Tensor]:
        """The parameters as laid out, or those that the user has put in their places since."""
        old = self.layout.params
        now = {id(p): p for group in self.groups for p in group["params"]}
        if len(now) != len(old):
            return old.tensors
        pairs = zip(old.tensors, now.values())
        return [was if id(was) in now or id(new) in old.numbers else new for was, new in pairs]

    def entries(self, params: Iterable[int]) -> dict[int, State]:
        tensors, parts = self._keys(), self.layout.parts
        entries = {param: unmarked(self.state.get(tensors[param], {})) for param in params}
        return {n: with_part_of_slow_weights(e, parts.get(n, ())) for n, e in entries.items()}

    def _read(self, rank: int, params: list[int]) -> Mapping[int, State]:
        if self._channel is None or rank == self.layout.rank:
            return self.service.own(params)
        return self.service.ask(self._channel, rank, params)


def _as_plain(param: Tensor, whole: State) -> State:
    return distributed(param, with_strides_of(local(param), whole))
