"""Prints the results, and saves them as Markdown, JSON and a chart."""

import json
from dataclasses import asdict
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from benchmarks.common.errors import BenchmarkError
from benchmarks.dryrun.machines import MACHINES
from benchmarks.dryrun.results import Result
from benchmarks.dryrun.table import LEGEND, format_table


class Report:
    def __init__(self, folder: Path) -> None:
        """Makes the folder, and removes any chart that the new figures would contradict."""
        self._folder = folder
        self._results: list[Result] = []
        self._notes: list[str] = []
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "dryrun.png").unlink(missing_ok=True)
        except OSError as error:
            raise BenchmarkError(f"cannot write the results: {error}; change --output") from None

    def note(self, text: str) -> None:
        self._notes.append(text)
        print(f"Note: {text}", flush=True)

    def add(self, result: Result) -> None:
        """Saves after every case, so that a late failure does not lose the earlier ones."""
        self._results.append(result)
        print(f"{format_table(result)}\n", flush=True)
        self._save()

    def finish(self, chart: bool) -> None:
        print(f"{LEGEND}\n")
        if chart and not find_spec("matplotlib"):
            self.note("no chart: matplotlib is not installed; run pip install -e '.[bench]'")
        elif chart and self._results:
            from benchmarks.dryrun.chart import draw_chart

            draw_chart(self._results, self._folder / "dryrun.png")
        self._save()
        print(f"Saved in {self._folder}")

    def _save(self) -> None:
        data = {
            "simulated": True,
            "torch": version("torch"),
            "machines": {name: asdict(machine) for name, machine in MACHINES.items()},
            "notes": self._notes,
            "results": list(map(asdict, self._results)),
        }
        (self._folder / "dryrun.json").write_text(json.dumps(data, indent=1) + "\n")
        parts = [*map(format_table, self._results), LEGEND, *self._notes]
        (self._folder / "dryrun.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
