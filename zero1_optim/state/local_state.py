"""What one rank holds of an optimizer: a layout, its parts and its view, and who updates them.

Every joint change goes the same way. Each rank calls `stage` by itself, and then the ranks shake
hands, so that none is still reading. The parts change inside `changing`, and `publish` follows.
"""

import contextlib
import functools
import logging
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..comm.channel import ALONE
from ..layout.notice import notify_not_sharded
from ..layout.options import Options
from ..layout.parameters import Groups, Layout, Parameters, listed
from ..update import offload
from ..update.choice import choose_updater
from ..update.inner.inner_class import InnerClass
from ..update.masters import MASTER
from ..update.updater import Updater
from ..update.values import State, extras, map_value
from .averages import Averages
from .edits import Edits, fingerprint
from .plain_format import Loaded, PlainFormat
from .reshard import reshard, with_strides_of
from .shard import Shard
from .stand_in import LOCK
from .view import View

_AWAITED = "the comparison of the ranks' edits to optimizer.state"

_log = logging.getLogger("zero1_optim")


class LocalState:
    def __init__(
        self, inner_class: InnerClass, options: Options, groups: Groups, state: State
    ) -> None:
        self.inner_class, self.options = inner_class, options
        self.shard = Shard(Layout.whole(Parameters(groups)), options)
        self.view = View(self.shard, inner_class.uses_key)
        self.view.state = state
        self.averages = Averages(self.shard)
        # None while the class steps by itself. The view is then all of the state.
        self.updater: Updater | None = None
        self.keeps_dtypes: Container[int] = ()  # while a checkpoint loads, which is exact
        self._told = False
        self._cast_from: dict[int, torch.dtype] = {}  # by id(): each dtype at the last step

    @property
    def layout(self) -> Layout:
        return self.shard.layout

    @property
    def groups(self) -> Groups:
        return self.layout.params.groups

    # For the loop. Any rank may call these alone.

    def state(self) -> State:
        return self.view.state if self.updater is None else self.view.get()

    def held(self) -> State:
        """What takes this rank's memory."""
        held: State = {}
        for source in (self.shard.parts, self.view.state):
            for param, entry in list(source.items()):
                for key, value in entry.items() if isinstance(param, Tensor) else ():
                    if source is self.shard.parts or not self._is_in_parts(param, key):
                        held.setdefault(param, {})[key] = value
        return held

    def lend(self, state_dict: Any) -> Any:
        if self.updater is None:
            return state_dict
        _lenders.add(self)
        _fetch_before_fork()
        with LOCK, torch.inference_mode(False), torch.no_grad():
            return self.view.aliases.lend(state_dict, self.view.state)

    def format(self, own_hooks: bool = False) -> PlainFormat:
        self.inner_class.regroup(self.groups)
        return PlainFormat(self.inner_class, self.options, self.groups, own_hooks)

    def state_dtype(self, number: int) -> torch.dtype:
        params = self.layout.params
        dtype = self._cast_from.get(id(params.tensors[number]), params.dtypes[number])
        return self.options.update_dtype(dtype)

    def _is_in_parts(self, param: Tensor, key: Any) -> bool:
        laid_out = self.updater is not None and id(param) in self.layout.params.numbers
        return laid_out and self.inner_class.uses_key(key)

    # A joint change.

    def stage(
        self, numbers: Iterable[int] | None = None, may_deactivate: bool = False
    ) -> Edits | None:
        """Finds the edits of some entries, or of all, and frees all else from the parts."""
        view, edits = self.view, None
        self.averages.detach_aliases()
        if self.updater is None or not (view.active or view.aliases or self.shard.dependents):
            return None
        numbers = range(len(self.layout.params)) if numbers is None else numbers
        with LOCK, torch.inference_mode(False), torch.no_grad():
            view.aliases.end()
            if view.active:
                edits = self.edits(view.entries(numbers))
                self._check_shapes(edits)
                if may_deactivate and not edits.entries and not view.used:
                    self._fold_extras()
                    view.deactivate()
            view.claim(view.entries(numbers) if view.active else {})
        return edits

    def edits(self, entries: Mapping[int, State]) -> Edits:
        return Edits(self.shard, entries, self.shard.metadata(), self._place)

    def difference(self, edits: Edits | None, entry: Callable[[int], State] | None = None) -> str:
        """What the ranks have edited differently, if anything. All ranks call this together."""
        channel = self.shard.channel
        mine = edits.signatures() if edits else {}
        if channel.all_equal(mine, _AWAITED):
            return ""
        # Other edits may give the same values, as when a rank has only made a tensor whole.
        first, *others = channel.all_gather(mine, _AWAITED)
        numbers = sorted({int(n) for theirs in others for n, _ in first.items() ^ theirs.items()})
        self.state()
        entries = {n: entry(n) for n in numbers} if entry else self.view.entries(numbers)
        first, *others = channel.all_gather([*map(fingerprint, entries.values())], _AWAITED)
        for rank, theirs in enumerate(others, 1):
            for number, one, other in zip(numbers, first, theirs):
                if one != other:
                    return (
                        f"the state of {self.layout.params.label(number)} holds other values on "
                        f"{channel.name([rank])} than on {channel.name([0])}; make "
                        "each edit of optimizer.state on all ranks"
                    )
        return ""

    @contextlib.contextmanager
    def changing(self, edits: Edits | None) -> Iterator[None]:
        """Begins by folding the edits."""
        layout, parts = self.layout, self.shard.parts
        with self.shard.changing():
            if edits is not None:
                with LOCK, torch.inference_mode(False), torch.no_grad():
                    for number in edits.entries.keys() & layout.parts.keys():
                        parts[layout.params.tensors[number]] = edits.part(number)
                    if self.view.active:
                        self._fold_extras()
            self.shard.bring_home()
            yield
            self.shard.channel.mark(set(self.layout.params.devices))

    @contextlib.contextmanager
    def stepping(self, edits: Edits | None, in_use: bool) -> Iterator[None]:
        """A change by the class's code. ``in_use`` says that some rank's view is active."""
        assert self.updater is not None
        self.updater.whole_state = self.view.state
        with self.changing(edits):
            if self._cast_from:
                self._follow_casts(self.shard.parts)
            if in_use and not self.inner_class.elementwise:
                self.shard.hold_values()
            yield
        self.updater.whole_state = {}

    def end_step(self, in_use: bool) -> None:
        self.view.used = False
        if in_use and self.publish() and not self._told:
            self._told = True
            notify_not_sharded(
                "a tensor of optimizer.state stays whole on this rank, and is fetched after every "
                "step, as the loop holds a view or an array of its memory. Delete that, or put a "
                "clone() into the state"
            )

    def publish(self, skip: Container[int] = ()) -> bool:
        """Returns whether the loop shares memory with a tensor, which therefore stays whole."""
        with LOCK, torch.inference_mode(False), torch.no_grad():
            self.shard.exchange_metadata(self.view.keep_replaced)
            return self.view.active and self.view.publish(skip)

    def _fold_extras(self) -> None:
        for key in extras(self.shard.parts):
            del self.shard.parts[key]
        self.shard.parts.update(extras(self.view.state))

    def _place(self, number: int, tensor: Tensor) -> tuple[torch.device, torch.dtype]:
        """Where a tensor that the loop has put into the state is kept, and in which dtype."""
        params, options = self.layout.params, self.options
        by_element = self.inner_class.elementwise and tensor.dim()
        device = params.devices[number] if by_element else tensor.device
        device = options.state_device(device) if tensor.dim() else device
        rounded = tensor.dtype == params.dtypes[number] and tensor.shape == params.shapes[number]
        return device, options.update_dtype(tensor.dtype) if rounded else tensor.dtype

    def _check_shapes(self, edits: Edits) -> None:
        params = self.layout.params
        for number, entry in edits.entries.items():
            if self.inner_class.elementwise or len(self.layout.owners[number]) > 1:
                for key, value in entry.items():
                    if isinstance(value, Tensor) and value.shape not in ((), params.shapes[number]):
                        raise ValueError(
                            f"{key!r} in the state of {params.label(number)} has shape "
                            f"{tuple(value.shape)}, but the parameter has shape "
                            f"{tuple(params.shapes[number])}; resize both, or delete the entry"
                        )

    @torch.inference_mode(False)
    def _follow_casts(self, state: State) -> None:
        """The state follows a cast of the model only now, as the loop might have cast it back."""
        params = self.layout.params
        for key, was in self._cast_from.items():
            param = params.tensors[params.numbers[key]]
            old, new = self.options.update_dtype(was), self.options.update_dtype(param.dtype)
            entry = state.get(param, {})
            if new == param.dtype:
                entry.pop(MASTER, None)
            for name in entry.keys() - {"step"}:
                entry[name] = map_value(entry[name], lambda t: t.to(new) if t.dtype == old else t)  # noqa: B023
        self._cast_from.clear()

    # Other layouts, and other state. All ranks call these together.

    def move_to(self, layout: Layout) -> None:
        """Moves the state to its owners under a new layout."""
        channel, view = self.shard.channel, self.view
        if channel.size > 1:
            ranks = [channel.ranks[rank] for rank in channel.topology.sharing]
            self.inner_class.check_sums(layout.params.groups, ranks)
        kind = choose_updater(layout.params, self.inner_class, self.options, channel)
        self.averages.move_to(layout)
        if kind is None and self.updater is None:
            return self.shard.move_to(layout)
        leaving = [p for p in layout.params.left_out() if id(p) in self.layout.params.numbers]
        kept, loaded = ({}, None) if self.updater is None else self._migrate(layout)
        with self.changing(None):
            self.shard.move_to(layout)
            self._replace_parts(loaded.state if loaded else {})
            if kind is not None:
                self.updater = kind(
                    layout, self.inner_class, self.options, self.shard.parts, channel
                )
            if loaded is None:
                self._fold_extras()
        # Entries that the parts did not have are edits, which the next change will fold.
        new = set(range(len(layout.params))) - set(kept.values())
        self.publish(skip={n for n, entry in view.entries(new).items() if entry})
        if leaving:
            view.make_whole(leaving)
            self._fit_unsharded(leaving)
        if kind is None:
            self.unshard()

    def unshard(self, keep: bool = True) -> None:
        """Gives every rank the whole state, with its own edits, or else none of it.

        From then on it is as in a lone process.
        """
        view, params = self.view, self.layout.params
        whole = Layout.whole(params, self.options.bucket_bytes(1))
        if keep:
            self.averages.move_to(whole)
        else:
            self.averages.release()
        if keep and self.updater is not None:
            view.get()
            if not offload.is_offloaded(self.options, params):  # else it goes to the host
                view.make_whole(params.tensors)
        with LOCK, torch.inference_mode(False), torch.no_grad():
            view.aliases.end()
            view.claim({})
        self.shard.wait_for_readers()
        with self.shard.changing():
            self._replace_parts({})
            self.updater, self.shard.channel = None, ALONE
            self.averages.leave_channel()
            self._follow_casts(view.state)
        if keep:
            self.move_to(whole)

    def _fit_unsharded(self, params: list[Tensor]) -> None:
        """A parameter that is left out has no master, and its state lies beside it."""
        if not self.options.updates_copies(params):
            return
        fused = (g for g in self.groups if g.get("fused") or g.get("capturable"))
        counts_on_device = set(map(id, listed(list(fused))))
        for param in params:
            entry, wide = self.view.state.get(param, {}), self.options.update_dtype(param.dtype)
            entry.pop(MASTER, None)
            for key, value in entry.items():
                if isinstance(value, Tensor) and value.dim():
                    entry[key] = value.to(
                        param.device, param.dtype if value.dtype == wide else None
                    )
                elif isinstance(value, Tensor) and id(param) in counts_on_device:
                    entry[key] = value.to(param.device)

    def _migrate(self, layout: Layout) -> tuple[dict[int, int], Loaded]:
        """The state of a parameter that leaves, or has a new shape, stays in the view."""
        old, new = self.layout.params, layout.params
        kept = {
            was: now
            for was, now in enumerate(map(new.numbers.get, map(id, old.tensors)))
            if now is not None and old.shapes[was] == new.shapes[now]
        }
        returning = (new.numbers.keys() - old.numbers.keys()) & set(map(id, self.view.state))
        if len(kept) < len(old) or returning:  # an inactive view's entries would not be folded
            self.state()
        edits = self.stage(kept)
        if difference := self.difference(edits):
            raise ValueError(difference)
        with self.changing(edits):
            pass
        casts = {id(old.tensors[was]): old.dtypes[was] for was in kept} | self._cast_from
        dtypes = {id(new.tensors[now]): new.dtypes[now] for now in kept.values()}
        self._cast_from = {key: was for key, was in casts.items() if dtypes.get(key, was) != was}
        targets = {was: layout.parts[now] for was, now in kept.items() if now in layout.parts}
        parts = reshard(self.layout.plan, self.shard.entries, targets, old.shapes)
        form = self.format()
        header = form.pack(extras(self.shard.parts))
        renumbered = ((kept[was], part) for was, part in parts)
        loaded = form.unpack(header, new, form.match(header, new), renumbered, unchanged=True)
        self.shard.wait_for_readers()
        return kept, loaded

    def install(self, loaded: Loaded, in_place: bool = False) -> None:
        """Replaces the state and the hyperparameters. As in torch, ``state`` is a new dict."""
        view = self.view
        with LOCK, torch.inference_mode(False), torch.no_grad():
            view.aliases.end()
            if in_place:
                view.state.clear()
            else:
                view.state, view.active = defaultdict(dict), self.updater is None
            view.claim({})
            for group, values in zip(self.groups, loaded.groups):
                kept = {key: group[key] for key in ("params", "param_names") if key in group}
                group.clear()  # in place: schedulers and wrappers hold these dicts
                group.update(kept | values)
            self._cast_from.clear()
            own = [param for param in self.layout.params.left_out() if param in loaded.state]
            for key in list(loaded.state) if self.updater is None else own:
                value = loaded.state.pop(key)
                view.state[key] = with_strides_of(key, value) if isinstance(key, Tensor) else value
            self._fit_unsharded(own)
            if self.updater is None:
                return
        self.shard.wait_for_readers()
        with self.changing(None):
            self._replace_parts(loaded.state)
        self.publish()
        self._gather_unsharded()

    def _gather_unsharded(self) -> None:
        """What a wrapper keeps in the entries is saved in parts, and used whole."""
        keys = {key for entry in self.shard.metadata().values() for key in entry}
        if others := {key for key in keys if not self.inner_class.uses_key(key)}:
            self.view.make_whole(self.layout.params.tensors, only_unsharded=True)
            self.shard.wait_for_readers()
            with self.shard.changing():
                for param in self.layout.params.tensors:
                    for key in others:
                        self.shard.parts.get(param, {}).pop(key, None)
            self.shard.exchange_metadata()

    def _replace_parts(self, state: State) -> None:
        self.shard.parts.clear()
        if self.updater is not None:
            self.updater.state_replaced()
        self.shard.parts.update(state)

    # Ending.

    def let_go(self, orderly: bool) -> None:
        """What the loop still holds gets values of its own if ``orderly``, and else a lease.

        The latter runs in a finalizer, perhaps on a worker that the lock's holder is waiting for.
        """
        lock = LOCK if orderly else contextlib.nullcontext()
        with lock, torch.inference_mode(False), torch.no_grad():
            self.view.aliases.forget_entries()
            self.view.set(defaultdict(dict))
            if orderly:
                self.view.aliases.end()
                self.averages.detach_aliases()
            self.view.claim({}, detach=orderly)

    def release(self) -> None:
        self.shard.parts.clear()
        self.averages.release()
        self.updater = None


_lenders = weakref.WeakSet[LocalState]()  # those that have made a state dict


def _before_fork() -> None:
    """A child that saves a state dict could not reach the other ranks."""
    for local in list(_lenders):
        try:
            with LOCK, torch.inference_mode(False), torch.no_grad():
                local.view.aliases.end()
                local.averages.detach_aliases()
        except RuntimeError as error:
            _log.error("%s", error)


@functools.cache
def _fetch_before_fork() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork)
