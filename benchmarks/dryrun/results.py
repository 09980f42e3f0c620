"""Turns the ranks' recordings into figures."""

from collections import Counter
from dataclasses import dataclass, field

from benchmarks.dryrun.machines import MACHINES
from benchmarks.dryrun.replay import Replay
from benchmarks.dryrun.trace import Recording


@dataclass
class Entry:
    """One contender's figures in one case. Peaks and counts are the worst rank's."""

    ms: dict[str, float]  # a step, on each machine
    parameters: int
    peak_bytes: int
    startup_peak_bytes: int
    launches: int
    collectives: int
    syncs: int
    handshakes: int
    copied_bytes: int  # to and from the host
    steps: int  # the timed one is the last of these
    steady: bool

    @classmethod
    def of(cls, recordings: list[Recording]) -> "Entry":
        replay, first = Replay([r.trace for r in recordings]), recordings[0]
        counts = [_count(recording) for recording in recordings]
        names = "launches", "collectives", "syncs", "handshakes", "copied_bytes"
        return cls(
            ms={name: 1e3 * replay.step_seconds(machine) for name, machine in MACHINES.items()},
            parameters=first.parameters,
            peak_bytes=max(r.peak_bytes for r in recordings),
            startup_peak_bytes=max(r.startup_peak_bytes for r in recordings),
            steps=first.steps,
            steady=first.steady,
            **{name: max(count[name] for count in counts) for name in names},
        )


def _count(recording: Recording) -> dict[str, int]:
    step = recording.timed_step()
    kinds = Counter(op[0] for op in step)
    return {
        "launches": kinds["kernel"] + kinds["copy"] + kinds["pageable_copy"],
        "collectives": kinds["collective"],
        "syncs": kinds["sync"] + kinds["sync_device"],
        "handshakes": kinds["arrive"],
        "copied_bytes": sum([op[3] for op in step if op[0] in ("copy", "pageable_copy")]),
    }


@dataclass
class Result:
    """The figures of one case, on one number of ranks."""

    case: str
    ranks: int
    quick: bool
    entries: dict[str, Entry] = field(default_factory=dict)

    def describe(self) -> str:
        parameters = next(iter(self.entries.values())).parameters
        ranks = f"{self.ranks} rank{'s' * (self.ranks > 1)}"
        how = "simulated from rank 0 alone" if self.quick else "simulated"
        return f"{self.case}: {parameters / 1e6:,.0f}M parameters on {ranks}, {how}"

    def ratios(self, name: str, *references: str) -> list[float]:
        """On each machine, a step over that of the fastest reference. Empty if one is missing."""
        if not all(reference in self.entries for reference in references):
            return []
        return [
            ms / min(self.entries[reference].ms[machine] for reference in references)
            for machine, ms in self.entries[name].ms.items()
        ]
