"""What a rank records."""

from dataclasses import dataclass
from typing import NamedTuple

STEP = "step begins"  # the mark before a step's first forward pass
_SLACK_BYTES = 1 << 16  # less than any machine moves in the latency of one launch


class Op(NamedTuple):
    """An entry of `tests.simdevice.take_trace`, which lists the kinds, or one of two more.

    With ``arrive`` the host enters the handshake ``key``, and with ``leave`` it waits for its end.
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


def repeats(before: Trace, after: Trace) -> bool:
    """Whether two steps ask for the same work. Streams, events and jobs have new numbers in each.

    Sizes may differ a little: zero1_optim compares the ranks' weights by samples, whose places
    move from step to step, and whose count changes with them.
    """
    return len(before) == len(after) and all(
        (old.kind, old.name) == (new.kind, new.name)
        and abs(old.nbytes - new.nbytes) <= _SLACK_BYTES
        for old, new in zip(map(Op._make, before), map(Op._make, after))
    )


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
