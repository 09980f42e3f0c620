"""A round: one averaging of gradients over the ranks, usually during one backward pass.

A round gives what DDP gives: the mean over the ranks of ``p.grad``, whatever each holds there.
Buckets are sent in one order on all ranks, a *wave* of them at a time, when the round's `Schedule`
says so. Ranks match buckets, not waves, so one that has to send early may cut a wave short.
"""

import bisect
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future

import torch
from torch import Tensor

from .. import _torch
from ..comm.transport.interface import Transfer
from ..layout.plan import Bucket
from .hooks import is_watched
from .reducer import Reducer
from .report import Report

_AWAITED = "the end of a backward pass"


class Schedule:
    """When a round sends. This one sends nothing early; those that do are in `schedule`."""

    def __init__(self) -> None:
        self.clock = itertools.count(1)  # stamps the buckets as they become complete
        self.postponed = False  # a bucket waits for the user's hooks on its last parameter

    def add(self, round_: "Round") -> None:
        pass

    def advance(self, round_: "Round", busy: Tensor | None) -> None:
        """A bucket is complete. One that holds the parameter ``busy`` must stay for now."""

    def flush(self, round_: "Round") -> None:
        """Backward has ended. Sends what a peer may be waiting for before it can end its own."""

    def make_room(self, round_: "Round", staying_bytes: int) -> None:
        while round_.in_flight and round_.in_flight_bytes > staying_bytes:
            round_.land_oldest()


class Round:
    """The order of buckets and the closing exchange. Subclasses say how a bucket travels.

    ``ours`` are the parameters to average. Those in ``held`` may still be written by DDP, and
    are left alone until backward ends.
    """

    def __init__(self, reducer: Reducer, ours: set[int], held: set[int]) -> None:
        self.reducer, self.store, self.ours = reducer, reducer.store, ours
        self.channel, self.layout = reducer.channel, reducer.store.layout
        self.params, self.plan = self.layout.params, self.layout.plan
        self.present: set[int] = set()  # parameters for which this rank has a gradient
        self.launched = 0
        self.in_flight: deque[tuple[Transfer, int]] = deque()
        self.in_flight_bytes = 0
        self._largest_bytes = 0  # of the gradients that have been sent in slices
        self.schedule = Schedule()
        self.divide_by_all = True  # under Join, False divides by the ranks that still have inputs
        self.is_last = False  # of an optimizer that is gone, so a plain one will read all
        self._held = held
        self._sent: set[int] = set()
        self._late: set[int] = set()
        tensors = self.params.tensors
        trainable = {id(tensors[param]) for param in ours if tensors[param].requires_grad}
        # For each bucket, the parameters that have no gradient yet, by id().
        self._missing = [trainable & keys for keys in reducer.keys]
        self._expected = list(map(bool, self._missing))
        # Until a bucket's last gradient, a hook on the CPU has only to strike its parameter off.
        self.countdown: dict[int, set[int]] = {}
        for missing in self._missing if self.params.on_cpu and not held else ():
            self.countdown.update(dict.fromkeys(missing, missing))
        self._stamps = [0] * len(self.plan.buckets)
        # A frozen bucket never completes, and must not hold others back.
        stretches = itertools.groupby(reducer.order, self._expected.__getitem__)
        waves = (wave for _, numbers in stretches for wave in self._in_waves(numbers))
        self._large_ends = self._after_last_slices()
        ends = {0, *itertools.accumulate(map(len, waves)), *self._large_ends}
        self._wave_ends = sorted(ends)  # positions in the order
        self._streams: set[torch.Stream] = set()
        self._carried = self.carry()
        self._totals: Future[list[float]]
        self._shares: tuple[float, list[float]] | None = None

    @property
    def carries(self) -> bool:
        return any(self._carried)

    @property
    def is_started(self) -> bool:
        return hasattr(self, "_totals")

    def start(self, schedule: Schedule, none_carries: Callable[[], bool] | None = None) -> None:
        """Begins to sum what the ranks carry, unless a handshake shows that it is nothing."""
        self.schedule = schedule
        schedule.add(self)
        mine = [*self._carried, float(not self.channel.following)]
        everyone = [*self._carried, self.channel.size]

        def total() -> list[float]:
            return everyone if none_carries and none_carries() else self.channel.host_total(mine)

        self._totals = self.channel.ahead_of_buckets(total)

    # What subclasses provide.

    def carry(self) -> list[float]:
        """For each parameter, the factor by which this rank's gradient *carries* the old shard."""
        return []

    def gradient(self, param: int) -> Tensor | None:
        """The plain gradient that waits in ``p.grad``."""
        raise NotImplementedError

    def send(self, wave: list[Bucket], again: bool) -> list[Transfer]:
        """A transfer for each bucket."""
        raise NotImplementedError

    def use_on_this_stream(self, device: torch.device) -> None:
        """Keeps the allocator from reusing early what other streams made for `publish`."""
        raise NotImplementedError

    def publish(self, report: Report, unsent: list[Bucket]) -> None:
        """Puts the averages in ``p.grad``."""
        raise NotImplementedError

    # During backward.

    def arrive(self, param: int, tensor: Tensor) -> None:
        schedule = self.schedule
        ready = schedule.postponed
        if param in self._sent:
            self.note_if_late(param)
        elif param in self.ours and param not in self._held:
            for bucket in self.reducer.buckets_of[param]:
                if id(tensor) in (missing := self._missing[bucket]):
                    missing.remove(id(tensor))
                    if not missing:
                        self._stamps[bucket], ready = next(schedule.clock), True
        if not tensor.is_cpu:
            self._streams.add(_torch.memory.stream_of(tensor.get_device()))
        if ready:
            # The user's hooks on this parameter may run after ours, and expect the gradient.
            schedule.postponed = is_watched(tensor, _torch.autograd.running_node())
            schedule.advance(self, tensor if schedule.postponed else None)

    def note_if_late(self, param: int) -> None:
        """A weight that is shared with a reentrant checkpoint gets more after it has been sent."""
        if param in self._sent and param in self.ours:
            self._late.add(param)

    def is_complete(self, position: int, busy: Tensor | None) -> bool:
        """Whether the bucket at a place in the order can be sent, with nothing of ``busy``."""
        if position == len(self.reducer.order):
            return False
        number = self.reducer.order[position]
        if self._missing[number] or not self._expected[number]:
            return False
        return busy is None or self.params.numbers.get(id(busy)) not in self.reducer.numbers[number]

    # When backward has ended.

    def needed(self) -> int:
        """How far this rank has to send. Unused parameters on the way are sent as zeros."""
        needed = list(self._expected)
        for param in self.ours - self._sent:
            if self.gradient(param) is not None:
                self.present.add(param)
                for bucket in self.reducer.buckets_of[param]:
                    needed[bucket] = True
        return max([end for end, n in enumerate(self.reducer.order, 1) if needed[n]], default=0)

    def abandon(self) -> int:
        """From now on it sends zeros. Returns how far a pass that did not raise would send."""
        self.ours, self.schedule = set(), Schedule()
        tensors, numbers = self.params.tensors, self.reducer.numbers
        trainable = [any(tensors[p].requires_grad for p in numbers[n]) for n in self.reducer.order]
        return max(itertools.compress(itertools.count(1), trainable), default=0)

    def report(self) -> bytes:
        stamps = self._stamps if self.channel.rank == 0 else [0] * len(self._stamps)
        needed = self.needed()  # first, as it adds to those that are present
        mine = Report(self.launched, needed, self.present, self._late, self.store.read, stamps)
        return self.reducer.report_format.pack(mine)

    def finish(self, report: Report) -> None:
        """All ranks call this together, once they have launched alike."""
        reducer = self.reducer
        self.launch_up_to(report.needed)
        self.land_all()
        repeats = {bucket for param in report.late for bucket in reducer.buckets_of[param]}
        for wave in self._in_waves(sorted(repeats)):
            self._launch(wave, again=True)
        self.land_all()
        for device in {stream.device for stream in self._streams}:
            if self._join_streams(device):
                self.use_on_this_stream(device)
        self.publish(report, [self.plan.buckets[n] for n in reducer.order[self.launched :]])
        stamps = [stamp or math.inf for stamp in report.stamps]
        reducer.order, reducer.stamps = (
            sorted(reducer.order, key=stamps.__getitem__),
            sorted(stamps),
        )

    # Sending.

    def opened(self) -> bool:
        """Whether every rank is known to have begun this round."""
        return self._totals.done()

    def shares(self) -> tuple[float, list[float]]:
        """The factor for the sum of new gradients, and for each parameter's old shard."""
        if self._shares is None:
            total = self.channel.monitor.wait(self._totals, "the exchange of gradients")
            assert total is not None
            *factors, active = total
            divisor = self.channel.size if self.divide_by_all else active
            self._shares = 1 / divisor, [factor / divisor for factor in factors]
        return self._shares

    def pack(
        self, bucket: Bucket, sources: Sequence[Tensor | None], padding: int = 0
    ) -> tuple[Tensor, float]:
        """The bucket as it travels, and the factor that undoes any scaling for the journey."""
        first = bucket.spans[0]
        dtype, device = self.params.dtypes[first.param], self.params.devices[first.param]
        elsewhere = bool(self._streams) and self._join_streams(device)
        blocks = []
        for span, source in zip(bucket.spans, sources):
            if source is None:
                source = torch.zeros(span.stop - span.start, dtype=dtype, device=device)
            elif source.layout is not torch.strided:
                raise RuntimeError(
                    f"{self.params.label(span.param)} has a sparse gradient, which "
                    "ShardedOptimizer cannot average. Wrap the model in DistributedDataParallel, "
                    "or build the layer with sparse=False"
                )
            elif elsewhere:
                source.record_stream(torch.accelerator.current_stream(device))
            blocks.append(source)
        if blocks[0].numel() != first.stop - first.start:  # a slice has its bucket to itself
            blocks[0] = blocks[0].reshape(-1)[first.start : first.stop]
        if padding:
            blocks.append(blocks[0].new_zeros(padding))
        flat = _torch.kernels.flatten(blocks)  # no copy for a single contiguous block
        travel = self.reducer.options.travel_dtype(dtype)
        if travel is torch.float16 and dtype is not travel:
            return (flat / self.channel.size).to(travel), float(self.channel.size)
        return flat.to(travel), 1.0

    def _join_streams(self, device: torch.device) -> bool:
        """Waits for the other streams on which autograd has written. Returns whether any exist."""
        if device.type == "cpu":
            return False
        current = torch.accelerator.current_stream(device)
        others = [stream for stream in self._streams if stream != current]
        for stream in others:
            current.wait_stream(stream)
        return bool(others)

    def _in_waves(self, numbers: Iterable[int]) -> Iterator[list[Bucket]]:
        layout = self.layout
        limit = layout.traits.gradient_wave_bytes(layout.bucket_bytes)
        buckets = [self.plan.buckets[number] for number in numbers]
        # An owner receives a copy of its buckets from every peer.
        return layout.waves(buckets, limit, owner_bytes=layout.bucket_bytes)

    def _after_last_slices(self) -> set[int]:
        """Where each large gradient ends. A slice that waited would keep all of it alive."""
        params = (self.plan.buckets[number].spans[0].param for number in self.reducer.order)
        ends = {param: end for end, param in enumerate(params, 1)}
        return {end for param, end in ends.items() if len(self.plan.spans[param]) > 1}

    def launch_whole_waves(self, count: int) -> None:
        self.launch_up_to(self._wave_ends[bisect.bisect_right(self._wave_ends, count) - 1])

    def launch_up_to(self, count: int) -> None:
        while self.launched < count:
            end = self._wave_ends[bisect.bisect_right(self._wave_ends, self.launched)]
            numbers = self.reducer.order[self.launched : min(end, count)]
            self._launch([self.plan.buckets[number] for number in numbers], again=False)
            self.launched += len(numbers)
            if self.launched in self._large_ends:
                self.in_flight[-1][0].hand_over()  # so that the gradient is freed on arrival

    def _launch(self, wave: list[Bucket], again: bool) -> None:
        sizes = list(map(self.layout.nbytes, wave))
        full = self.layout.bucket_bytes
        allowed = self.layout.traits.packed_in_flight if len(wave[0].spans) > 1 else 2
        room = allowed * full - max(sum(sizes), full)
        if self.layout.traits.ordered:
            # Waiting would free nothing before a gradient's last slice, and would stop backward.
            if len(self.plan.spans[param := wave[0].spans[0].param]) > 1:
                self._largest_bytes = max(self._largest_bytes, self.params.locals[param].nbytes)
            room, sizes = room + self._largest_bytes, list(map(self._bytes_kept, wave))
            room -= max(sum(sizes) - full, 0)
        self.schedule.make_room(self, room)
        with torch.no_grad(), _torch.autograd.phase("reduce_bucket"):
            transfers = self.send(wave, again)
        for bucket in wave:
            self._sent.update(self.reducer.numbers[bucket.number])
        self.in_flight += zip(transfers, sizes)
        self.in_flight_bytes += sum(sizes)

    def _bytes_kept(self, bucket: Bucket) -> int:
        """The bytes of gradient that are freed when it lands."""
        span = bucket.spans[0]
        if len(self.plan.spans[span.param]) == 1:
            return self.layout.nbytes(bucket)
        return self.params.locals[span.param].nbytes * (span.stop == self.plan.numels[span.param])

    def land_all(self) -> None:
        while self.in_flight:
            self.land_oldest()
        self.shares()

    def land_oldest(self) -> None:
        transfer, nbytes = self.in_flight.popleft()
        self.in_flight_bytes -= nbytes
        with torch.no_grad():
            transfer.finish()


def finish(rounds: list[Round], shared: bytes | None = None) -> None:
    """Ends rounds of one context. ``shared`` is their reports' union, if a handshake has it."""
    for round_, report in zip(rounds, _launch_alike(rounds, shared)):
        round_.finish(report)


def drain(rounds: list[Round]) -> None:
    """Pairs up the messages of rounds whose backward raised. All ranks call this together."""
    for round_ in rounds:
        round_.abandon()
    _launch_alike(rounds, None)
    for round_ in rounds:
        round_.land_all()


def _launch_alike(rounds: list[Round], shared: bytes | None) -> list[Report]:
    """Ranks whose passes differed have sent more or less. Afterwards all have sent the same."""
    if rounds and shared is None:
        mine = b"".join(round_.report() for round_ in rounds)
        shared = rounds[0].channel.bitwise_or(mine, _AWAITED)
    reports, start = [], 0
    for round_ in rounds:
        assert shared is not None
        form = round_.reducer.report_format
        reports.append(form.unpack(shared[start : (start := start + form.size)]))
        round_.schedule = Schedule()  # every rank is here now, so waiting for a bucket is safe
    catch_up({round_: report.launched for round_, report in zip(rounds, reports)})
    return reports


def catch_up(counts: dict[Round, int]) -> None:
    """Launches as many buckets of each round as the rank that got furthest, in its order."""
    while behind := [round_ for round_, count in counts.items() if round_.launched < count]:
        round_ = min(behind, key=lambda round_: round_.reducer.turn(round_.launched))
        round_.launch_up_to(round_.launched + 1 if len(behind) > 1 else counts[round_])
