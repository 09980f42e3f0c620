"""One DDP wrapper: what it means to do in the next backward pass, and taking that over.

DDP calls ``reducer.prepare_for_backward`` exactly when it will average (``_post_forward`` in
torch/nn/parallel/distributed.py), and so do Lightning and mmcv where they steer it by hand. A proxy
hears that call. While we average, there is no reducer behind the proxy, which frees its buckets.
"""

import enum
import warnings
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn

from .. import _torch
from ..comm.context import CommContext


class Intent(enum.Enum):
    """What the next backward pass does with a wrapper's gradients."""

    AGAIN = enum.auto()  # it is a second pass through a forward pass, which we average too
    LOCAL = enum.auto()  # under no_sync
    BARE = enum.auto()  # no forward went through the wrapper, so they stay local too
    DDP = enum.auto()  # the wrapper averages them
    TAKEN = enum.auto()  # it would have, but we do


class Takeover(Protocol):
    """What averages in the reducers' place: the optimizers of the process, taken together.

    ``holds`` tells whether a wrapper has any of some parameters.
    """

    def offered(self, insisting: bool = False) -> set[int]:
        """The parameters that it would average, or only those for which the user has asked that."""

    def hears(self, holds: Callable[[Iterable[int]], bool]) -> bool:
        """Whether it has hooks on any of a wrapper's parameters."""

    def is_busy(self) -> bool:
        """Whether a backward pass is running."""

    def contexts_on_accelerators(
        self, holds: Callable[[Iterable[int]], bool]
    ) -> set[CommContext]: ...

    def before_new_wrapper(self, params: set[int]) -> None: ...

    def before_forward(self, syncs: bool) -> None: ...


class Wrapper:
    """Its sets of parameters hold id()s."""

    def __init__(self, ddp: nn.Module, takeover: Takeover) -> None:
        self._takeover = takeover
        self.ddp: Callable[[], Any] = weakref.ref(ddp)
        self.announced: Intent | None = None  # by a forward pass, since the last backward pass
        self.inside_node: Any = None  # the autograd node that ran that forward pass, if one did
        self.own_passes = 0  # backward passes that its present reducer has averaged
        self._graphs = 0  # of its forward passes outside no_sync, that no backward pass has freed
        self._pending: frozenset[int] = frozenset()  # what those may still reach
        self._warned = self._found_customised = False
        self.refresh()

    def refresh(self) -> None:
        ddp = self.ddp()
        self.ignored = frozenset(map(id, _torch.ddp.ignored_parameters(ddp)))
        # Frozen ones too, and layers that were added since it was built.
        self.inside = frozenset(map(id, ddp.module.parameters())) - self.ignored
        self.ignored -= self.covered

    @cached_property
    def covered(self) -> frozenset[int]:
        """Those that DDP itself averages."""
        return frozenset(map(id, _torch.ddp.parameters(self.ddp())))

    @cached_property
    def ranks(self) -> list[int]:
        return dist.get_process_group_ranks(self.ddp().process_group)

    @property
    def joining(self) -> bool:
        ddp = self.ddp()
        return ddp is not None and _torch.join.join_config(ddp).enable

    @property
    def finds_unused(self) -> bool:
        return getattr(self.ddp(), "find_unused_parameters", True)

    @property
    def has_buckets(self) -> bool:
        reducer = getattr(self.ddp(), "reducer", None)
        return (reducer.real if type(reducer) is _Proxy else reducer) is not None

    def holds_any(self, keys: Iterable[int]) -> bool:
        return not (self.inside.isdisjoint(keys) and self.ignored.isdisjoint(keys))

    # Following its passes.

    def listen(self) -> None:
        ddp = self.ddp()
        if type(ddp.reducer) is not _Proxy:
            ddp.reducer, ddp.logger = _Proxy(self, ddp.reducer), _Proxy(self, ddp.logger)

    def stop_listening(self) -> None:
        ddp = self.ddp()
        if type(ddp.reducer) is _Proxy:
            self.restore_buckets()
            ddp.reducer, ddp.logger = ddp.reducer.real, ddp.logger.real

    def note_forward(self, intent: Intent) -> None:
        waiting = self.announced in (Intent.DDP, Intent.TAKEN)
        if intent is not Intent.LOCAL:
            self._pending, self._graphs = self.covered, 1 + self._graphs * waiting
            self.announced, self.inside_node = intent, _torch.autograd.running_node()
        elif not waiting:  # no_sync does not undo a forward pass
            self.announced = intent

    def intent(self, params: Iterable[int]) -> Intent:
        """A pass through the bare module is local under DDP, as for per-sample gradients."""
        if self.announced is not None:
            return self.announced
        syncing = getattr(self.ddp(), "require_backward_grad_sync", False)
        return Intent.AGAIN if syncing and not self._pending.isdisjoint(params) else Intent.BARE

    def backward_ended(self, reached: set[int], kept_graph: bool) -> None:
        if self.intent(reached) not in (Intent.LOCAL, Intent.BARE):
            self._graphs = max(self._graphs, 1) - (not kept_graph)
            if not self._graphs:  # DDP waits for the rest, as of another head, unless it is unused
                self._pending = frozenset() if self.finds_unused else self._pending - reached
        self.own_passes += self.announced is Intent.DDP
        if self.announced is not Intent.LOCAL:
            self.announced = self.inside_node = None

    def note_step(self, params: Iterable[int]) -> None:
        """A graph that one backward pass has used is not expected to outlast the step."""
        if self._pending and self.announced not in (Intent.DDP, Intent.TAKEN):
            self._pending = self._pending.difference(params)

    # Taking over.

    def obstacle(self) -> str | None:
        """Why DDP must keep averaging."""
        if not self.covered <= self._takeover.offered():
            return "it also averages parameters that no such optimizer holds"
        if self._sparse:
            return "it has a layer with sparse gradients"
        if self.has_buckets and not self._found_customised:
            self._found_customised = _torch.ddp.reduces_in_its_own_way(self.ddp())
        if self._found_customised:
            return "it has a communication hook, a static graph or a delayed reduction"
        if _torch.compiler.compiled_autograd_is_on():
            return "compiled autograd is on"
        return "it is under Join" if self.joining else None

    def choose(self) -> Intent:
        """Who will average a forward pass. DDP has its buckets only if that is DDP."""
        obstacle = self.obstacle()
        # A pass that is averaging already cannot take on another wrapper's gradients.
        busy = self._takeover.is_busy() and self.announced is not Intent.TAKEN
        if obstacle or busy or self.announced is Intent.DDP or len(self.ranks) == 1:
            if obstacle and not self._warned:
                self._warn_if_asked(obstacle)
            self.restore_buckets()
            return Intent.DDP
        if self.has_buckets:
            ddp = self.ddp()
            _torch.ddp.remove_hooks(ddp.reducer.real)
            ddp.reducer.real = ddp.logger.real = None
            self.own_passes = 0
        return Intent.TAKEN

    def hand_back(self) -> None:
        """After an optimizer has let go, perhaps between a forward pass and its backward pass."""
        if self.announced is Intent.TAKEN and self.obstacle():
            params = [p for p in self.ddp().module.parameters() if id(p) in self.covered]
            with torch.inference_mode(False), torch.enable_grad():
                self.restore_buckets()
                self.ddp().reducer.prepare_for_backward([p.view_as(p) for p in params])

    @_torch.compiler.never_compile
    def restore_buckets(self) -> None:
        if self.has_buckets:
            return
        ddp = self.ddp()
        reducer, logger = ddp.reducer, ddp.logger
        trainable = {param: param.requires_grad for param in ddp.module.parameters()}
        try:
            for param in trainable:  # as they were when DDP was built
                param.requires_grad = id(param) in self.covered
            with torch.inference_mode(False), torch.enable_grad():
                _torch.ddp.make_reducer(ddp)
            reducer.real, logger.real = ddp.reducer, ddp.logger
        finally:
            ddp.reducer, ddp.logger = reducer, logger
            for param, was in trainable.items():
                param.requires_grad = was

    @cached_property
    def _sparse(self) -> bool:
        kinds = nn.Embedding, nn.EmbeddingBag
        tables = (m for m in self.ddp().module.modules() if isinstance(m, kinds))
        return any(table.sparse and id(table.weight) in self.covered for table in tables)

    def _warn_if_asked(self, obstacle: str) -> None:
        if not self.covered.isdisjoint(self._takeover.offered(insisting=True)):
            self._warned = True
            warnings.warn(
                "DistributedDataParallel keeps averaging the gradients, despite grad_sync: "
                + obstacle,
                stacklevel=2,
            )


class _Proxy:
    """Stands for DDP's reducer or logger. Whatever needs the real one brings it back."""

    def __init__(self, wrapper: Wrapper, real: Any) -> None:
        self._wrapper, self.real = wrapper, real

    @_torch.compiler.never_compile
    def prepare_for_backward(self, outputs: Any) -> None:
        self._wrapper.note_forward(intent := self._wrapper.choose())
        if intent is Intent.DDP:
            self.real.prepare_for_backward(outputs)

    @_torch.compiler.never_compile_callback
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if self.real is None and name in _torch.ddp.BEFORE_FORWARD and not self._wrapper.joining:
            return bool  # whose call says that nothing was done
        if name == _torch.ddp.BEFORE_NEW_HOOK:
            self._wrapper.stop_listening()  # until the next forward pass
        self._wrapper.restore_buckets()
        return getattr(self.real, name)
