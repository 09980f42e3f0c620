"""Writes a step's timeline as a Chrome trace, for ui.perfetto.dev or chrome://tracing."""

import json
from pathlib import Path
from typing import Any

from benchmarks.dryrun.machines import Machine
from benchmarks.dryrun.replay import Replay, Span


def write_timeline(replay: Replay, machine: Machine, path: Path) -> None:
    """The timed step, and what earlier ones left under way. Ranks that are alike appear once."""
    spans: list[Span] = []
    starts = replay.play(machine, spans)
    spans = [span for span in spans if span.step >= len(starts) - 1 or span.end > starts[-2]]
    origin = min(span.start for span in spans)  # the host's, which is ahead of the device
    tracks = sorted({span.track for span in spans}, key=lambda track: (track != "host", track))
    events: list[dict[str, Any]] = []
    for rank, track in sorted({(span.rank, span.track) for span in spans}):
        label = {"ph": "M", "pid": rank, "tid": tracks.index(track) + 1}
        events.append(label | {"name": "process_name", "args": {"name": f"rank {rank}"}})
        events.append(label | {"name": "thread_name", "args": {"name": track}})
    for span in spans:
        start, end = (round(1e6 * (time - origin), 3) for time in (span.start, span.end))
        shape = {"ph": "X", "dur": round(end - start, 3)} if end > start else {"ph": "i"}
        place = {"pid": span.rank, "tid": tracks.index(span.track) + 1, "ts": start}
        events.append({"name": span.name, **shape, **place, "args": {"bytes": span.nbytes}})
    notes = {"simulated": machine.describe(), "step_ms": 1e3 * (starts[-1] - starts[-2])}
    path.write_text(json.dumps({"traceEvents": events, "otherData": notes}))
