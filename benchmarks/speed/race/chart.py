"""Draws the figures with matplotlib: a row of bar charts for each case."""

from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.common.contenders import CONTENDERS
from benchmarks.speed.race.results import Entry, Result

_COLOURS = {"ours": "#0072b2", "peer": "#a9a9a9", "floor": "#e69f00"}
_TIME = "ms a step (median, quartiles)"
_MEASURES: dict[str, Callable[[Entry], float | None]] = {
    _TIME: lambda entry: entry.median_ms,
    "MB sent a step by each rank": lambda entry: (entry.bytes_per_step or 0) / 1e6,
    "peak memory, in model sizes": lambda entry: entry.peak_model_sizes,
}


def draw_chart(results: list[Result], path: Path) -> None:
    heights = [0.9 + 0.22 * len(result.entries) for result in results]
    figure = Figure(figsize=(11, sum(heights)), layout="constrained")
    rows = figure.subfigures(len(results), 1, height_ratios=heights, squeeze=False)
    for row, result in zip(rows.flat, results):
        row.suptitle(f"{result.case.describe()}, on {result.device}", fontweight="bold")
        titles = [t for t, read in _MEASURES.items() if any(map(read, result.entries.values()))]
        panels = row.subplots(1, len(titles), sharey=True, squeeze=False)[0]
        for axes, title in zip(panels, titles):
            _draw_bars(axes, result, title)
        labels = [CONTENDERS[name].label for name in result.entries]
        panels[0].set_yticks(range(len(labels)), labels)
        panels[0].invert_yaxis()
    figure.savefig(path, dpi=120)


def _draw_bars(axes: Axes, result: Result, title: str) -> None:
    for position, (name, entry) in enumerate(result.entries.items()):
        if not (value := _MEASURES[title](entry)):
            continue
        axes.barh(position, value, color=_COLOURS[CONTENDERS[name].kind])
        end = value
        if title == _TIME and entry.quartiles_ms:
            axes.hlines(position, *entry.quartiles_ms, color="black")
            end = entry.quartiles_ms[1]
        text = f"{value:.0f}" if value >= 100 else f"{value:.3g}"
        axes.annotate(text, (end, position), (3, 0), textcoords="offset points", va="center")
    axes.set_xlabel(title)
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)
