"""Prints the results, and saves them as Markdown, JSON and a chart."""

import json
import platform
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks.common.contenders import CONTENDERS
from benchmarks.common.errors import BenchmarkError
from benchmarks.speed.race.jobs import usable_cores
from benchmarks.speed.race.results import Result
from benchmarks.speed.race.table import LEGEND, format_table


@dataclass
class Report:
    """Collects the results. Under torchrun, only the leader's report prints and writes."""

    folder: Path
    leader: bool
    bucket_cap_mb: float | None
    results: list[Result] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def prepare(self) -> None:
        """Makes the folder, and removes any chart that the new figures would contradict."""
        if not self.leader:
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / "race.png").unlink(missing_ok=True)
        except OSError as error:
            raise BenchmarkError(f"cannot write the results: {error}; change --output") from None

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self._print(f"Note: {text}")

    def add(self, result: Result) -> None:
        """Saves after every case, so that a late failure does not lose the earlier ones."""
        self.results.append(result)
        self._print(f"\n{format_table(result)}")
        if len(result.learners()) < 2:
            self.note(f"no loss was compared in case {result.case.name}: that takes two contenders")
        if self.leader:
            self._save()

    def disagreements(self) -> list[str]:
        return [line for result in self.results for line in result.disagreements()]

    def finish(self) -> None:
        if not self.leader:
            return
        print(f"\n{LEGEND}\n")
        if find_spec("matplotlib"):
            from benchmarks.speed.race.chart import draw_chart

            draw_chart(self.results, self.folder / "race.png")
        else:
            self.note("no chart: matplotlib is not installed; run pip install -e '.[bench]'")
        self._save()
        print(f"Saved in {self.folder}")

    def _print(self, text: str) -> None:
        if self.leader:
            print(text, flush=True)

    def _save(self) -> None:
        data = {
            "machine": self._machine(),
            "bucket_cap_mb": self.bucket_cap_mb,
            "notes": self.notes,
            "disagreements": self.disagreements(),
            "results": {result.case.name: asdict(result) for result in self.results},
        }
        (self.folder / "race.json").write_text(json.dumps(data, indent=1) + "\n")
        parts = [*map(format_table, self.results), LEGEND, *self.notes, *self.disagreements()]
        (self.folder / "race.md").write_text("\n\n".join(parts) + "\n")

    def _machine(self) -> dict[str, Any]:
        used = {CONTENDERS[name].package for result in self.results for name in result.entries}
        on_gpu = any(result.device == "cuda" for result in self.results)
        return {
            "system": f"{platform.system()} {platform.machine()}",
            "cores": usable_cores(),
            "gpu": torch.cuda.get_device_name() if on_gpu else None,
            "python": platform.python_version(),
            "torch": torch.__version__,
            **{package: version(package) for package in sorted(filter(None, used))},
        }
