"""One optimizer's overlap: whether it pays, for which parameters, and what is under way."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ... import _torch, ddp
from ...comm.all_gather import Gather
from ...layout.options import enabled
from ...layout.parameters import Parameters
from . import guard
from .uses import Uses, compiled_modules

# Where the mean tensor is smaller, the guard costs the host more time than the journey takes.
LEAST_MEAN_BYTES = 1 << 20
_WATCHED_PASSES = 2
_MOST_COMPILATIONS = 2


class Overlap:
    def __init__(self) -> None:
        self._allowed, self._pays, self._asked = enabled("overlap"), False, False
        self._params: Parameters | None = None
        self._models: weakref.WeakKeyDictionary[nn.Module, Uses] = weakref.WeakKeyDictionary()
        self._compiled: list[tuple[weakref.ref[nn.Module], str]] = []
        self._hooks: list[RemovableHandle] = []
        self._blanks: dict[int, Tensor] = {}
        self._compilations = 0
        # While parameters are under way.
        self._gather: Gather | None = None
        self._hidden: list[Tensor] = []
        self._call_guards: list[_CompiledCallGuard] = []

    # Learning.

    def lay_out(self, params: Parameters) -> None:
        self._params, self._blanks = params, {}
        sizes = [param.nbytes for param in params.locals if param.requires_grad]
        self._pays = not params.on_cpu and sum(sizes) >= LEAST_MEAN_BYTES * len(sizes)
        for uses in self._models.values():
            uses.passes = 0
        if self._allowed and self._pays:
            _overlaps.add(self)
            ddp.watch_outputs(_after_forward, _explain)

    def ask_for(self, model: nn.Module) -> None:
        """It is then on for any sizes and on the CPU too, and the model needs no wrapper."""

        @_torch.compiler.never_compile
        def after_forward(model: nn.Module, args: Any, output: Any) -> None:
            if not self.note_forward(model, output):
                handle.remove()

        self._asked = True
        if self._allowed:
            self._hooks.append(handle := model.register_forward_hook(after_forward))

    def note_forward(self, model: nn.Module, output: Any) -> bool:
        """Returns whether it has yet to see a pass with gradients."""
        uses = self._models.setdefault(model, Uses())
        if uses.passes < _WATCHED_PASSES:
            uses.note(model, _torch.modules.tensors_in(output))
            found = (pair for each in list(self._models) for pair in compiled_modules(each))
            self._compiled = [(weakref.ref(module), name) for module, name in dict(found).items()]
        return not uses.passes

    def note_compilation(self) -> None:
        """Compiled code that no module of the model holds may have met a hidden parameter."""
        if self._hidden and not any(call_guard.running for call_guard in self._call_guards):
            self._compilations += 1
            self._allowed &= self._compilations < _MOST_COMPILATIONS

    # A step.

    @property
    def is_on(self) -> bool:
        return self._allowed and (self._pays or self._asked)

    def choose(self) -> set[int]:
        """The numbers of the parameters that may stay under way. We must hold no view of any."""
        assert self._params is not None
        models = list(self._models.values())
        return {
            number
            for number, param in enumerate(self._params.tensors)
            if type(param) is nn.Parameter
            and any(uses.is_guardable(param) for uses in models)
            and not _torch.memory.has_other_holders(param)
        }

    def leave_under_way(self, gather: Gather, chosen: set[int]) -> None:
        params = self._params
        assert params is not None
        self._gather = gather
        streams = {d: _current_stream(d) for d in set(params.devices) if d.type != "cpu"}

        def wait(number: int) -> None:
            """Lands on the step's stream, so that a first use on another one orders both."""
            device = params.devices[number]
            if device not in streams or streams[device] == (current := _current_stream(device)):
                return gather.finish(number)
            with torch.get_device_module(device).stream(streams[device]):
                gather.finish(number)
            current.wait_stream(streams[device])

        for number in gather.arriving():
            if number not in chosen:
                gather.finish(number)
                continue
            param = params.tensors[number]
            if number not in self._blanks or self._blanks[number].stride() != param.stride():
                self._blanks[number] = guard.blank_like(param)
            guard.hide(param, self._blanks[number], functools.partial(wait, number))
            self._hidden.append(param)
        modules = ((reference(), name) for reference, name in self._compiled)
        self._call_guards = [
            _CompiledCallGuard(m, name) for m, name in modules if m is not None and name in vars(m)
        ]
        _overlaps.add(self)
        _watch_compiler()

    def drain_pending_gathers(self) -> None:
        """Waits for every parameter."""
        if self._gather is not None:
            guard.reveal(self._hidden)
            self._gather.finish_all()
            for call_guard in self._call_guards:
                call_guard.remove()
            self._gather, self._hidden, self._call_guards = None, [], []

    def close(self) -> bool:
        """Returns whether parameters are under way. They keep their guard, which removes itself."""
        arriving, self._allowed = self._gather is not None, False
        _overlaps.discard(self)
        while self._hooks:
            self._hooks.pop().remove()
        self._gather, self._hidden, self._call_guards, self._params = None, [], [], None
        return arriving


class _CompiledCallGuard:
    """Takes the place of a module's compiled function for one call. Pickles leave that out."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self._module, self._name, self.running = weakref.ref(module), name, False
        self._compiled: Callable[..., Any] = vars(module)[name]
        vars(module)[name] = self._call = _torch.compiler.skip_only_this(self._run)

    def remove(self) -> None:
        if (module := self._module()) is not None and vars(module).get(self._name) is self._call:
            vars(module)[self._name] = self._compiled
        self._call = self._compiled

    @_torch.compiler.never_compile
    def _open(self) -> None:
        self.remove()
        if (module := self._module()) is not None:
            guard.reveal(module.parameters())

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        self._open()
        self.running = True
        try:
            return self._compiled(*args, **kwargs)
        finally:
            self.running = False


def _current_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).current_stream(device)


_overlaps = weakref.WeakSet[Overlap]()


@functools.cache
def _watch_compiler() -> None:
    _torch.compiler.before_compilation(_before_compilation)


@_torch.compiler.never_compile
def _after_forward(model: nn.Module, output: Any) -> None:
    for overlap in list(_overlaps) if torch.is_grad_enabled() else ():
        overlap.note_forward(model, output)


@_torch.compiler.never_compile
def _explain(error: RuntimeError) -> None:
    if guard.arriving and _torch.subclasses.is_about_data_pointer(error):
        raise RuntimeError(guard.REMEDY) from error


def _before_compilation() -> None:
    for overlap in list(_overlaps):
        overlap.note_compilation()
    guard.reveal_all()
