"""Draws the figures with matplotlib: a row of bar charts for each case."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.dryrun.cells import KINDS
from benchmarks.dryrun.machines import MACHINES
from benchmarks.dryrun.results import Result

_OURS, _PEER = "#0072b2", "#a9a9a9"


def draw_chart(results: list[Result], path: Path) -> None:
    heights = [1.0 + 0.22 * len(result.entries) for result in results]
    figure = Figure(figsize=(12, sum(heights)), layout="constrained")
    rows = figure.subfigures(len(results), 1, height_ratios=heights, squeeze=False)
    for row, result in zip(rows.flat, results):
        row.suptitle(result.describe(), fontweight="bold")
        entries = result.entries.values()
        measures = {
            f"ms a step, {name} ({machine.bus / 1e9:g} GB/s)": [e.ms[name] for e in entries]
            for name, machine in MACHINES.items()
        } | {"peak memory, GB": [entry.peak_bytes / 1e9 for entry in entries]}
        names = [name.partition(":") for name in result.entries]
        colours = [_OURS if kind == "ours" else _PEER for kind, _, _ in names]
        panels = row.subplots(1, len(measures), sharey=True)
        for axes, (title, values) in zip(panels, measures.items()):
            bars = axes.barh(range(len(values)), values, color=colours)
            axes.bar_label(
                bars, [f"{v:.0f}" if v >= 100 else f"{v:.3g}" for v in values], padding=3
            )
            axes.set_xlabel(title)
            axes.margins(x=0.2)
            axes.spines[["top", "right"]].set_visible(False)
        labels = [f"{KINDS[kind]} {options}".strip() for kind, _, options in names]
        panels[0].set_yticks(range(len(labels)), labels)
        panels[0].invert_yaxis()
    figure.savefig(path, dpi=120)
