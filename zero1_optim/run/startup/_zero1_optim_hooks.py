"""What the start-up code shares with the package. It is imported under both names, without torch.

Python has no hook that runs after an import, so `AfterImport` is a finder that wraps one loader. It
costs every other import a look at its name.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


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


def add_note(path: str | None, kind: str, text: str) -> None:
    """For the supervisor, whose file is not there on another host, or once it has ended."""
    with contextlib.suppress(OSError):
        with open(os.open(path or "", os.O_WRONLY | os.O_APPEND), "w") as file:
            file.write(json.dumps([kind, text]) + "\n")
