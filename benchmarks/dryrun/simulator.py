"""The dry run from Python."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

from benchmarks.common.errors import BenchmarkError
from benchmarks.dryrun.cache import ROOT, Cache
from benchmarks.dryrun.cells import DEFAULT_RANKS, DEFAULT_WARM_UP, Case, Cell, Contender
from benchmarks.dryrun.results import Entry
from benchmarks.dryrun.trace import Recording

CACHE = ROOT / "build" / "dryrun"
# Collecting garbage would only slow the imports down.
_SERVE = "import gc; gc.disable(); from benchmarks.dryrun.server import main; main()"
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}


class Simulator:
    """Runs the code as it was at the first cell that was not cached. Use it in a ``with``."""

    def __init__(self, cache: Path = CACHE, fresh: bool = False) -> None:
        self._folder, self._fresh = cache, fresh
        self._cache = Cache(cache)
        self._server: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Simulator":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def measure(
        self,
        case: str,
        contender: str,
        ranks: int = DEFAULT_RANKS,
        warm_up: int = DEFAULT_WARM_UP,
        quick: bool = False,
    ) -> Entry:
        """The case and the contender are spelt as on the command line."""
        cell = Cell(Case.parse(case), Contender.parse(contender), ranks, warm_up, quick)
        return Entry.of(self.record(cell))

    def record(self, cell: Cell) -> list[Recording]:
        recordings = None if self._fresh else self._cache.load(cell)
        if recordings is None:
            recordings = self._ask(cell)
            self._cache.save(cell, recordings)
        return recordings

    def close(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            server.kill()  # any ranks that it has end with it
            server.communicate()

    def _ask(self, cell: Cell) -> list[Recording]:
        if self._server is None:
            self._cache = Cache(self._folder)  # of the code that the server is about to import
            self._server = subprocess.Popen(
                [sys.executable, "-c", _SERVE],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=ROOT,
                env={"TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ, **_ENVIRONMENT},
            )
        try:
            pickle.dump(cell, self._server.stdin)
            self._server.stdin.flush()
            answer = pickle.load(self._server.stdout)
        except (EOFError, BrokenPipeError):
            self.close()
            raise BenchmarkError("the process that starts the ranks ended; see above") from None
        if isinstance(answer, BenchmarkError):
            raise answer
        return answer
