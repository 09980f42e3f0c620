"""The report, which is written anew after each case, so that an interrupted run leaves one too."""

import os
import platform
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.dryrun.cells import KINDS
from benchmarks.gpu_check.measure import MEASURED, REHEARSED, Figures


@dataclass(frozen=True)
class Result:
    verdict: str
    seconds: float = 0
    note: str = ""
    output: str = ""  # of the ranks of a case that failed
    figures: Figures | None = None


class Report:
    def __init__(self, folder: Path, heading: list[str]) -> None:
        self.failed = False
        self._folder, self._lines = folder, [*heading, ""]
        self._figures: Figures = {}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "failures.log").write_text("")
        print(*self._lines, sep="\n", flush=True)

    def add(self, name: str, result: Result) -> None:
        self.failed |= result.verdict == "FAILED"
        self._figures |= result.figures or {}
        note = result.note or _first_error(result.output)
        self._lines.append(
            f"{name:<24} {result.verdict:<7} {result.seconds:4.0f} s  {note}".strip()
        )
        print(self._lines[-1], flush=True)
        if result.output:
            with (self._folder / "failures.log").open("a") as log:
                log.write(f"==== {name} ====\n{result.output}\n")
        (self._folder / "report.txt").write_text("\n".join([*self._lines, self._table()]))

    def ending(self) -> str:
        failures = ", and the output of the failed cases is beside it" * self.failed
        return f"{self._table()}\nThe report is {self._folder / 'report.txt'}{failures}."

    def _table(self) -> str:
        rows = [("ranks", "", "ms a step", "forecast", "peak MiB", "forecast")]
        for ranks, name in sorted({(ranks, name) for _, name, ranks in self._figures}):
            pairs = (
                self._figures.get((source, name, ranks)) for source in ("measured", "forecast")
            )
            times, peaks = zip(*(pair or (None, None) for pair in pairs))
            cells = [*map(_number, times), *(_number(peak, 2**20) for peak in peaks)]
            rows.append((str(ranks), KINDS[name], *cells))
        lines = (f"{a:<6}{b:<12}" + "".join(f"{c:>11}" for c in cells) for a, b, *cells in rows)
        return "\n" + "\n".join(lines) + "\n" if self._figures else ""


def describe_machine(rehearse: bool) -> list[str]:
    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for package in ("transformers", "accelerate", "lightning"):
        try:
            versions.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            versions.append(f"no {package}")
    if rehearse:
        hardware = "A REHEARSAL on the simulated device, which says nothing about a GPU"
    else:
        gpu, nccl = torch.cuda.get_device_properties(0), torch.cuda.nccl.version()
        hardware = (
            f"{torch.cuda.device_count()} x {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, "
            f"CUDA {torch.version.cuda}, NCCL {'.'.join(map(str, nccl))}"
        )
    return [
        hardware,
        f"{platform.platform()}, {os.cpu_count()} cores",
        ", ".join(versions),
        f"Figures are for {REHEARSED if rehearse else MEASURED}; forecasts are for H100s",
    ]


def _number(value: float | None, unit: int = 1) -> str:
    return "-" if value is None else f"{value / unit:.1f}"


def _first_error(output: str) -> str:
    errors = [line for line in output.splitlines() if "Error" in line.partition(":")[0]]
    return "; ".join(["a rank hung"] * (": hung ----" in output) + errors[:1])[:160]
