"""Formats a case's figures as a Markdown table."""

from benchmarks.common.markdown import table_lines
from benchmarks.dryrun.machines import MACHINES
from benchmarks.dryrun.results import Result

_RATES = "\n".join(f"  {name}: {machine.describe()}" for name, machine in MACHINES.items())
LEGEND = f"""\
Times are simulated, and have not been checked against a GPU. Three figures in a cell are for
{_RATES}
ms: from the start of one step to that of the next. best: the faster of DDP and FSDP2.
peak: GB allocated on the worst rank's device, in that step and at the start, before it.
syncs, handshakes: the host's waits for the device and other hosts. copied: GB to and from it."""


def format_table(result: Result) -> str:
    lines = table_lines([_cells(result, name) for name in result.entries])
    return "\n".join([result.describe(), "", *lines])


def _cells(result: Result, name: str) -> dict[str, str]:
    entry = result.entries[name]
    return {
        "contender": name,
        "ms": " / ".join(f"{ms:.1f}" for ms in entry.ms.values()),
        "over DDP": " / ".join(f"{ratio:.3f}" for ratio in result.ratios(name, "ddp")),
        "over best": " / ".join(f"{ratio:.3f}" for ratio in result.ratios(name, "ddp", "fsdp2")),
        "peak": f"{entry.peak_bytes / 1e9:.3f}",
        "start": f"{entry.startup_peak_bytes / 1e9:.3f}",
        "launches": str(entry.launches),
        "collectives": str(entry.collectives),
        "syncs": str(entry.syncs or ""),
        "handshakes": str(entry.handshakes or ""),
        "copied": f"{entry.copied_bytes / 1e9:.2f}" if entry.copied_bytes else "",
    }
