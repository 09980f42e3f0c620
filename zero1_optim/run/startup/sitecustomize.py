"""Python imports this at start-up, in the script's process and in every one that it starts.

It does not import torch, since scripts set variables that torch reads when it is imported, and
most child processes never need it. It waits until the script has.
"""

import atexit
import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(__file__)
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))


class _AfterImport:
    """Starts the watcher after torch's import, or after ours if that is what imports torch."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._searching = settings, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in ("torch", "zero1_optim") or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.origin is None:
            return None
        loader: Any = spec.loader

        def exec_module(module: ModuleType) -> None:  # a library may only look, and not import
            del loader.exec_module
            sys.meta_path.remove(self)
            loader.exec_module(module)
            _watch(self._settings)

        loader.exec_module = exec_module
        return spec


def _watch(settings: dict[str, Any]) -> None:
    if "zero1_optim" not in sys.modules:  # the script's import path need not lead to it
        spec: Any = PathFinder.find_spec("zero1_optim", [os.path.dirname(_PACKAGE)])
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    from zero1_optim.run.watcher import start

    start(settings["flags"], settings["unreported"])


def _say_if_nobody_has(settings: dict[str, Any]) -> None:
    """Whichever process prints our one line deletes this file."""
    if os.getpid() == settings["pid"] and os.path.exists(settings["unreported"] or ""):
        os.remove(settings["unreported"])
        if not hasattr(sys, "last_value"):  # a traceback says why
            print("zero1_optim: sharded nothing: no optimizer took a step", file=sys.stderr)


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    settings = json.loads(os.environ.get("ZERO1_OPTIM_RUN", "{}"))
    if settings.get("prefix") == sys.prefix:  # else the script has started some other Python
        atexit.register(_say_if_nobody_has, settings)
        if "torch" in sys.modules:
            _watch(settings)
        else:
            sys.meta_path.insert(0, _AfterImport(settings))
    # The installation may have a sitecustomize of its own, which this one has hidden.
    if (hidden := PathFinder.find_spec(__name__)) and hidden.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    _start()
