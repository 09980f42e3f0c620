"""Plays the ranks' traces against a machine's rates.

A rank has a clock for its host, one for each stream, one for its link to the other ranks, and one
for each direction of its link to the host. Work starts once it has been launched and all that it
needs is free. A link serves its work in the order of launch.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.common.errors import BenchmarkError
from benchmarks.dryrun.machines import Machine
from benchmarks.dryrun.trace import STEP, Trace


class Span(NamedTuple):
    rank: int
    track: str
    name: str
    start: float
    end: float
    nbytes: int
    step: int  # in which the host asked for it, from 1


class _Joint:
    """A collective or a handshake. Its time is known once all of its ranks have reached it."""

    def __init__(self, name: str, missing: int) -> None:
        self.name, self.missing = name, missing
        self.start = 0.0
        self.nbytes = 0

    def join(self, ready: float) -> None:
        self.start = max(self.start, ready)
        self.missing -= 1


class Replay:
    """The traces of one job, ready to be played on any machine."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        self._size = len(traces)
        # Ranks with equal traces have equal timelines, so the first stands for the others.
        self._traces = {r: trace for r, trace in enumerate(traces) if traces.index(trace) == r}
        self._players: dict[int, int] = defaultdict(int)  # for each communicator
        absent: dict[int, int] = {}
        for trace in self._traces.values():
            for key, ranks in {op[6]: op[5] for op in trace if op[0] == "collective"}.items():
                self._players[key] += 1
                absent[key] = absent.get(key, ranks) - traces.count(trace)
        if any(count > 0 for count in absent.values()):
            raise BenchmarkError("some ranks launch nothing on a communicator that others use")

    def step_seconds(self, machine: Machine) -> float:
        """From the start of the last step to the start of the next, on the slowest rank."""
        *_, start, end = self.play(machine)
        return end - start

    def play(self, machine: Machine, spans: list[Span] | None = None) -> list[float]:
        """When the last device reaches each mark of `STEP`. Adds all work to ``spans``."""
        joints: dict[tuple[int, ...], _Joint] = {}
        starts: dict[int, list[float]] = {rank: [] for rank in self._traces}
        players = {r: self._play_rank(r, machine, joints, starts[r], spans) for r in self._traces}
        blocked: dict[int, _Joint | None] = dict.fromkeys(players)
        while blocked:
            free = [rank for rank, joint in blocked.items() if not (joint and joint.missing)]
            if not free:
                places = (f"rank {r} in {joint.name}" for r, joint in blocked.items() if joint)
                raise BenchmarkError(f"the ranks wait for each other: {', '.join(places)}")
            for rank in free:
                blocked[rank] = next(players[rank], None)
                if blocked[rank] is None:
                    del blocked[rank]
        return [max(times) for times in zip(*starts.values(), strict=True)]

    def _play_rank(
        self,
        rank: int,
        machine: Machine,
        joints: dict[tuple[int, ...], _Joint],
        starts: list[float],
        spans: list[Span] | None,
    ) -> Iterator[_Joint]:
        """Yields each collective or handshake for which it has to wait for other ranks' times."""
        host = link = 0.0
        streams: dict[int, float] = defaultdict(float)
        copiers: dict[str, float] = defaultdict(float)
        events: dict[int, float] = defaultdict(float)  # those from before the trace are complete
        launched: dict[int, int] = defaultdict(int)  # on each communicator
        ends = [0.0] * machine.queue_depth  # of every launch so far

        def show(track: str, name: str, start: float, end: float, nbytes: int = 0) -> None:
            if spans is not None and end >= start:
                spans.append(Span(rank, track, name, start, end, nbytes, len(starts)))

        def launch(name: str, seconds: float) -> float:
            start = max(host, ends[-machine.queue_depth])
            if spans is not None:
                if start > host:
                    show("host", "launch queue is full", host, start)
                show("host", name, start, start + seconds)
            return start + seconds

        for kind, stream, name, nbytes, flops, count, key in self._traces[rank]:
            if kind == "kernel":
                host = launch(name, machine.kernel_launch + count * machine.per_tensor)
                start = max(host, streams[stream])
                work = max(machine.shortest_kernel, nbytes / machine.memory, flops / machine.flops)
                streams[stream] = start + work
                ends.append(start + work)
                if spans is not None:
                    show(f"stream {stream}", name, start, start + work, nbytes)
            elif kind == "record":
                host += machine.event_call
                events[key] = max(host, streams[stream])
            elif kind == "wait":
                host += machine.event_call
                streams[stream] = max(streams[stream], events[key])
            elif kind == "collective":
                if name in ("send", "recv"):
                    raise BenchmarkError("sends and receives on the device are not modelled")
                host = launch(name, machine.collective_launch)
                launched[key] += 1
                what = name if name == "all_to_all" else f"{name} of {nbytes} bytes"
                joint = joints.setdefault((key, launched[key]), _Joint(what, self._players[key]))
                if joint.name != what:
                    raise BenchmarkError(f"rank {rank} launches {what}, and a peer {joint.name}")
                joint.nbytes = max(joint.nbytes, nbytes)
                joint.join(max(host, link, streams[stream]))
                if joint.missing:
                    yield joint
                link = joint.start + machine.collective_seconds(name, joint.nbytes, count)
                streams[stream] = link
                ends.append(link)
                show("collectives", name, joint.start, link, nbytes)
            elif kind in ("copy", "pageable_copy"):
                host = launch(f"copy {name}", machine.kernel_launch)
                rate = machine.host_link if kind == "copy" else machine.pageable
                start = max(host, streams[stream], copiers[name])
                streams[stream] = copiers[name] = start + machine.copy_latency + nbytes / rate
                ends.append(copiers[name])
                show(f"copies {name}", kind, start, copiers[name], nbytes)
            elif kind in ("sync", "sync_device"):
                done = events[key] if kind == "sync" else max(streams.values(), default=0.0)
                start, host = host, max(host, done) + machine.wake_up
                show("host", f"waits for the device: {name or 'all streams'}", start, host)
            elif kind == "host_kernel":
                start, host = host, host + machine.kernel_launch + nbytes / machine.host_memory
                show("host", f"{name} on the CPU", start, host, nbytes)
            elif kind == "arrive":
                joints.setdefault((key,), _Joint("a handshake", len(self._traces))).join(host)
            elif kind == "leave":
                if (handshake := joints.get((key,))) is not None:  # else from before the trace
                    if handshake.missing:
                        yield handshake
                    end = handshake.start + machine.handshake_seconds(self._size)
                    show("host", f"waits for the ranks: {name}", host, end)
                    host = max(host, end)
            elif kind == "mark":
                reached = max(host, streams[stream])
                if name == STEP:
                    starts.append(reached)
                show("host", name, host, host)
                show(f"stream {stream}", name, reached, reached)
            else:
                raise BenchmarkError(f"the trace has an entry of the unknown kind {kind!r}")
