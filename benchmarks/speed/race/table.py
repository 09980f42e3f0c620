"""Formats a case's figures as a Markdown table."""

import statistics

from benchmarks.common.contenders import CONTENDERS
from benchmarks.common.markdown import table_lines
from benchmarks.speed.race.results import Result

LEGEND = """\
ms: the median step. quartiles: the middle half of the steps lies between them.
speed: the fastest peer's median divided by this one. MB sent: by the average rank in a step.
peak: growth of the worst rank's peak memory in model sizes, from before the model is built;
  "start" covers construction and the first step, "steady" the next two steps.
code: the part of the peak that is library code paged in on first use, whatever the model.
loss gap: the largest relative difference from the first row, over all steps and ranks."""


def format_table(result: Result) -> str:
    lines = table_lines([_cells(result, name) for name in result.entries])
    size = f"one model size is {result.model_bytes / 1e6:.1f} MB"
    title = f"{result.case.name}: {result.case.describe()}, on {result.device}; {size}"
    return "\n".join([title, "", *lines])


def _cells(result: Result, name: str) -> dict[str, str]:
    entry, best_ms, learners = result.entries[name], result.best_peer_ms(), result.learners()
    sent, learns = entry.bytes_per_step, name in learners
    last_losses = next(iter(entry.losses.values()))[-1]
    return {
        "contender": CONTENDERS[name].label,
        "ms": _number(entry.median_ms, ".1f"),
        "quartiles": "{:.1f}-{:.1f}".format(*entry.quartiles_ms) if entry.quartiles_ms else "",
        "speed": f"{best_ms / entry.median_ms:.2f}x" if best_ms and entry.median_ms else "",
        "MB sent": _number(None if sent is None else sent / 1e6, ".2f"),
        "peak, start": _number(entry.startup_peak_model_sizes, ".2f"),
        "peak, steady": _number(entry.steady_peak_model_sizes, ".2f"),
        "code": _number(entry.code_model_sizes or None, ".2f"),
        "loss": f"{statistics.mean(last_losses):.4f}" if learns else "",
        "loss gap": f"{result.loss_gap(name):.0e}" if name in learners[1:] else "",
    }


def _number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)
