"""Runs at the start of every Python process of the user's command, whatever its version.

It does not import torch, since scripts set variables that torch reads when it is imported, and
most child processes never need it. It waits until the script has.
"""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import sys
from importlib.machinery import PathFinder
from typing import Any

from _zero1_optim_hooks import AfterImport, add_note  # type: ignore[import-not-found]

_HERE = os.path.dirname(__file__)
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))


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
