"""What a rank records."""

from dataclasses import dataclass
from typing import NamedTuple

STEP = "step begins"  # the mark before a step's first forward pass


class Op(NamedTuple):
    """An entry of `tests.simdevice.take_trace`, which lists the kinds, or one of two more.

    With ``arrive`` the host enters the meeting ``key``, and with ``leave`` it waits for its end.
    """

    kind: str
    stream: int = 0
    name: str = ""
    nbytes: int = 0
    flops: int = 0
    count: int = 0
    key: int = 0


# Plain tuples in the order of `Op`, which load and unpack several times faster.
Trace = list[tuple[str, int, str, int, int, int, int]]


@dataclass
class Recording:
    """Two steps of one rank: one that leads in, and the one to time. Marks of `STEP` frame each."""

    trace: Trace
    parameters: int
    peak_bytes: int  # in the timed step
    startup_peak_bytes: int  # in construction and the steps before it
    steps: int  # how many ran in all
    steady: bool  # whether the two steps asked for the same work, on all ranks

    def timed_step(self) -> Trace:
        *_, start, stop = (n for n, op in enumerate(self.trace) if op[2] == STEP)
        return self.trace[start:stop]
