"""Keeps each cell's recordings for as long as the code that made them stays the same.

Rates and the replay are no part of that code, so a change to them needs no new recording.
"""

import hashlib
import os
import pickle
import sys
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from benchmarks.dryrun.cells import Cell
from benchmarks.dryrun.trace import Recording

ROOT = Path(__file__).parents[2]
_RECORDING_CODE = ("cells", "contenders", "model", "rank", "server", "trace")


class Cache:
    """For the code as it is when this is made."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        sources = [Path(__file__).with_name(f"{name}.py") for name in _RECORDING_CODE]
        sources += (ROOT / "tests/simdevice" / name for name in ("__init__.py", "simdevice.cpp"))
        self._benchmark = _digest(sources), version("torch"), sys.version
        switches = {k: v for k, v in os.environ.items() if k.startswith("ZERO1_OPTIM_")}
        product = [*(ROOT / "zero1_optim").rglob("*.py"), Path(__file__).with_name("handshakes.py")]
        self._product = _digest(product), switches

    def load(self, cell: Cell) -> list[Recording] | None:
        try:
            with self._path(cell).open("rb") as file:
                return pickle.load(file) if pickle.load(file) == self._key(cell) else None
        except (OSError, EOFError, pickle.UnpicklingError):
            return None

    def save(self, cell: Cell, recordings: list[Recording]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        unfinished = self._path(cell).with_suffix(f".{os.getpid()}")
        unfinished.write_bytes(pickle.dumps(self._key(cell)) + pickle.dumps(recordings))
        unfinished.replace(self._path(cell))

    def _path(self, cell: Cell) -> Path:
        return self._folder / f"{hashlib.sha256(repr(cell).encode()).hexdigest()[:16]}.pickle"

    def _key(self, cell: Cell) -> object:
        return self._benchmark, self._product if cell.contender.kind == "ours" else None


def _digest(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"\0".join(sorted(path.read_bytes() for path in paths))).hexdigest()
