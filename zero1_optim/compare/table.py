"""The result of a comparison, as JSON values and as a table of those."""

import math
from typing import Any

from ..memory.result import show_bytes
from ..run.supervisor import still_waiting
from .gaps import Gaps, Series
from .records import Run
from .verdict import AGREE, Verdict


def result(plain: Run, sharded: Run, gaps: Gaps, verdict: Verdict) -> dict[str, Any]:
    return {
        "agree": verdict.status == AGREE,
        "verdict": verdict.name,
        "explanation": verdict.text,
        "ranks": plain.fullest.ranks,
        "gradient_norms": _series(gaps.norms),
        "weights": _series(gaps.weights),
        "plain": _costs(plain),
        "sharded": _costs(sharded),
        "optimizers_sharded": sharded.noted("sharded"),
        "left_unsharded": sharded.noted("unsharded") + still_waiting(sharded.notes),
    }


def _series(series: Series) -> dict[str, Any]:
    """JSON has no infinity, so null stands for it."""
    by_step = [gap if math.isfinite(gap) else None for gap in series.gaps]
    largest = None if None in by_step else max(series.gaps)
    return {"largest": largest, "part_at_step": series.parts_at(), "by_step": by_step}


def _costs(run: Run) -> dict[str, Any]:
    return {
        "steps": run.length,
        "step_seconds": run.step_seconds,
        "peak_bytes": run.fullest.peak_bytes,
        "peak_rank": run.fullest.rank,
        "memory": run.fullest.memory,
    }


def show(result: dict[str, Any]) -> str:
    runs = result["plain"], result["sharded"]
    times, peaks = ([run[key] for run in runs] for key in ("step_seconds", "peak_bytes"))
    rows = [
        ["", "plain", "sharded", "difference"],
        ["steps", *(str(run["steps"]) for run in runs), ""],
        ["gradient norms", "", "", _difference(result["gradient_norms"])],
        ["weights", "", "", _difference(result["weights"])],
        ["step time", *(f"{1000 * t:,.1f} ms" if t else "-" for t in times), _change(*times)],
        [f"peak memory ({runs[0]['memory']})", *map(show_bytes, peaks), _change(*peaks)],
    ]
    lines = [f"{name:<20}{one:>12}{two:>12}   {rest}".rstrip() for name, one, two, rest in rows]
    for title, key in (("sharded", "optimizers_sharded"), ("left unsharded", "left_unsharded")):
        for number, text in enumerate(result[key] or ["nothing"]):
            lines.append(f"{title * (number == 0):<20}{text.removeprefix('left ')}")
    idle = " But nothing was sharded." * (result["agree"] and not result["optimizers_sharded"])
    return "\n".join([*lines, "", result["explanation"] + idle])


def _difference(series: dict[str, Any]) -> str:
    largest, step = series["largest"], series["part_at_step"]
    size = "not comparable" if largest is None else f"up to {largest:.1e}" if largest else "none"
    return size + f"; they part at step {step}" * (step is not None)


def _change(plain: float | None, sharded: float | None) -> str:
    return f"{sharded / plain - 1:+.0%}" if plain and sharded else ""
