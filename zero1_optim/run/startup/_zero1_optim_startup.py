"""Runs at the start of every Python process of the user's command, whatever its version.

It does not import torch, since scripts set variables that torch reads when it is imported, and
most child processes never need it. It waits until the script has.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(__file__)
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))


class AfterImport:
    """A finder that calls an action once, after the first of some modules has been imported."""

    def __init__(self, names: tuple[str, ...], action: Callable[[], None]) -> None:
        self._names, self._action, self._searching = names, action, False
        if names[0] in sys.modules:
            action()
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.origin is None:
            return None
        spec.loader = _Loader(spec.loader, self)  # a library may only look, and not import
        return spec

    def load(self, loader: Any, module: ModuleType) -> None:
        names, self._names = self._names, ()  # as one of them may import another
        try:
            loader.exec_module(module)
        except BaseException:
            self._names = names
            raise
        if names:
            self._action()


class _Loader:
    """Stands in front of a loader and does not change it, as other tools may have hooked it."""

    def __init__(self, loader: Any, finder: AfterImport) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        if module.__spec__.loader is self:
            module.__spec__.loader = module.__loader__ = self._loader
        self._finder.load(self._loader, module)


def _watch(settings: dict[str, Any]) -> None:
    if "zero1_optim" not in sys.modules:  # the script's import path need not lead to it
        spec: Any = PathFinder.find_spec("zero1_optim", [os.path.dirname(_PACKAGE)])
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    from zero1_optim.run import watcher

    recorder = None
    if "compare" in settings:
        from zero1_optim.compare.recorder import Recorder

        recorder = Recorder(**settings["compare"])
        sys.modules["torch"].manual_seed(_seed())
    watcher.start(settings["flags"], settings["notes"], settings["require"], recorder)


def _seed() -> int:
    """The same in every run, and different on each rank, as it is where nobody seeds."""
    import multiprocessing
    import zlib

    names = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
    place = [multiprocessing.current_process().name, *map(os.environ.get, names)]
    return zlib.crc32(repr(place).encode())


def _seed_other_generators() -> None:
    """Each before the script can, so that its own seeds hold."""
    import random

    random.seed(_seed())
    AfterImport(("numpy.random",), lambda: sys.modules["numpy.random"].seed(_seed()))


def add_note(path: str | None, kind: str, text: str) -> None:
    """For the supervisor, whose file is not there on another host, or once it has ended."""
    with contextlib.suppress(OSError):
        with open(os.open(path or "", os.O_WRONLY | os.O_APPEND), "w") as file:
            file.write(json.dumps([kind, text]) + "\n")


@functools.lru_cache(None)  # a virtual environment reads its .pth files twice
def _hook() -> None:
    settings = json.loads(os.environ.get("ZERO1_OPTIM_RUN", "{}"))
    if not settings:
        return
    if os.path.realpath(settings["prefix"]) != os.path.realpath(sys.prefix):
        AfterImport(("torch",), lambda: add_note(settings["notes"], "other python", sys.prefix))
        return
    if "compare" in settings:
        _seed_other_generators()
    AfterImport(("torch", "zero1_optim"), lambda: _watch(settings))


def start() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    _hook()
