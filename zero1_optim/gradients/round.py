"""A round: one averaging of gradients over the ranks, usually during one backward pass.

A round gives what DDP gives: the mean over the ranks of ``p.grad``, whatever each holds there.
Buckets leave in one order on all ranks, a *wave* of them as soon as it is complete and its turn has
come. Ranks match buckets, not waves, so one that has to send early may cut a wave short.
"""

import bisect
import itertools
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from .. import _torch
from ..comm.transport import Transfer, Transports
from ..options import Options
from ..plan import Bucket, Span, gradient_wave_limit
from .store import GradientStore

_AWAITED = "the end of a backward pass"
_PATIENCE_SECONDS = 2.0


class Reducer:
    """What lasts from one round to the next."""

    def __init__(self, store: GradientStore, options: Options, transports: Transports) -> None:
        self.store, self.options, self.transports = store, options, transports
        self.order = list(store.layout.plan.order)
        self.divide_by_all = True  # under Join, False divides by the ranks that still have inputs
        # Waiting for old buckets bounds the memory in flight. But a peer with another graph may
        # send its share only after we have gone on, so rounds skip the wait after one ran out.
        self.impatient_rounds = 0
        self.backoff = 0


class Round:
    """The order of buckets and the closing exchange. Subclasses say how a bucket travels.

    ``ours`` are the parameters to average. Those in ``held`` may still be written by DDP, and
    are left alone until backward ends. ``await_peers`` waits for the others to begin this pass.
    """

    def __init__(
        self,
        reducer: Reducer,
        ours: set[int],
        held: set[int],
        await_peers: Callable[[], bool],
        following: bool,
    ) -> None:
        self.reducer, self.store, self.ours = reducer, reducer.store, ours
        self.params, self.plan = self.store.layout.params, self.store.layout.plan
        self.following = following
        self.present: set[int] = set()  # parameters for which this rank has a gradient
        self._held, self._await_peers = held, await_peers
        self._arrived: set[int] = set()
        self._sent: set[int] = set()
        self._late: set[int] = set()
        self._missing = [0] * len(self.plan.buckets)
        for param in ours:
            if self.params.tensors[param].requires_grad:
                for bucket, _ in self.plan.spans[param]:
                    self._missing[bucket.number] += 1
        self._expected = [count > 0 for count in self._missing]
        self._completed: list[int] = []
        # A frozen bucket never completes, and must not hold others back.
        stretches = itertools.groupby(reducer.order, self._expected.__getitem__)
        waves = (wave for _, numbers in stretches for wave in self._in_waves(numbers))
        self._large_ends = self._after_last_slices()
        ends = {0, *itertools.accumulate(map(len, waves)), *self._large_ends}
        self._wave_ends = sorted(ends)  # positions in the order
        self._launched = 0
        self._in_flight: deque[tuple[Transfer, int]] = deque()
        self._in_flight_bytes = 0
        self._patient = reducer.impatient_rounds == 0
        reducer.impatient_rounds = max(reducer.impatient_rounds - 1, 0)
        self._streams: set[torch.Stream] = set()
        self._postponed = False
        weights = torch.tensor([*self.carry(), not following], dtype=torch.float64, device="cpu")
        self._weights = reducer.transports.start_total(weights)
        self._shares: tuple[float, list[float]] | None = None

    # What subclasses provide.

    def carry(self) -> list[float]:
        """For each parameter, the multiple of the old shard that this rank's gradient holds."""
        return []

    def gradient(self, param: int) -> Tensor | None:
        """The plain gradient that waits in ``p.grad``."""
        raise NotImplementedError

    def send(self, wave: list[Bucket], again: bool) -> list[Transfer]:
        """A transfer for each bucket."""
        raise NotImplementedError

    def publish(self, present: set[int], unsent: list[Bucket]) -> None:
        """Puts the averages in ``p.grad``."""
        raise NotImplementedError

    # During backward.

    def arrive(self, param: int, tensor: Tensor) -> None:
        if param not in self.ours or param in self._held:
            return
        if not tensor.is_cpu:
            self._streams.add(torch.accelerator.current_stream(tensor.device))
        ready, self._postponed = self._postponed, False
        if param in self._sent:  # a weight shared with a reentrant checkpoint
            self._late.add(param)
        elif param not in self._arrived:
            self._arrived.add(param)
            for bucket, _ in self.plan.spans[param]:
                self._missing[bucket.number] -= 1
                if not self._missing[bucket.number]:
                    self._completed.append(bucket.number)
                    ready = True
        if ready:
            # The user's hooks on this parameter may run after ours, and expect the gradient.
            self._postponed = _torch.gradient_hook_count(tensor) > 1
            self._launch_complete(but=param if self._postponed else None)

    def _launch_complete(self, but: int | None) -> None:
        complete: list[Bucket] = []
        for number in itertools.islice(self.reducer.order, self._launched, None):
            bucket = self.plan.buckets[number]
            if self._missing[number] or not self._expected[number]:
                break
            if but is not None and any(span.param == but for span in bucket.spans):
                break
            complete.append(bucket)
        layout = self.store.layout
        if not (self._launched or layout.on_cpu or self.opened()):
            # A peer may still be reading from this rank, which a waiting collective can stall.
            if sum(map(layout.nbytes, complete[:-1])) <= layout.bucket_bytes:
                return
            if self._patient:
                self._await_peers()
        whole_waves = bisect.bisect_right(self._wave_ends, self._launched + len(complete)) - 1
        self._launch_up_to(self._wave_ends[whole_waves])

    # When backward has ended.

    def flush(self) -> None:
        """Sends what is left, with zeros for unused parameters, as a peer may be waiting."""
        needed = list(self._expected)
        for param in self.ours - self._sent:
            if self.gradient(param) is not None:
                for bucket, _ in self.plan.spans[param]:
                    needed[bucket.number] = True
        order = self.reducer.order
        self._launch_up_to(max((i + 1 for i, n in enumerate(order) if needed[n]), default=0))

    def finish(self) -> None:
        """All ranks call this together, after `flush`."""
        launched, present, late, order = self._compare()
        self._launch_up_to(launched)
        self._land_all()
        repeats = {bucket.number for param in late for bucket, _ in self.plan.spans[param]}
        for wave in self._in_waves(sorted(repeats)):
            self._launch(wave, again=True)
        self._land_all()
        self.publish(present, [self.plan.buckets[n] for n in self.reducer.order[launched:]])
        self.reducer.order = order
        if self._patient:
            self.reducer.backoff = 0

    def drain(self) -> None:
        """Pairs up the messages of a round whose backward raised. All ranks call this together."""
        self.ours = set()
        self._patient = False
        self._launch_up_to(self._compare()[0])
        self._land_all()

    def _compare(self) -> tuple[int, set[int], set[int], list[int]]:
        """How far any rank has sent, who has which gradients, and the order that rank 0 saw."""
        count, buckets = len(self.params), len(self.plan.buckets)
        order = [0] * buckets
        if self.store.layout.rank == 0:
            order = list(dict.fromkeys(self._completed + self.reducer.order))
        sets = [(range(self._launched), buckets), (self.present, count), (self._late, count)]
        layout = struct.Struct("<" + "".join(f"{-(-n // 8)}s" for _, n in sets) + f"{buckets}I")
        mine = layout.pack(*(_to_bits(*pair) for pair in sets), *order)
        launched, present, late, *order = layout.unpack(
            self.reducer.transports.team.gate.union(mine, _AWAITED)
        )
        return len(_from_bits(launched)), _from_bits(present), _from_bits(late), order

    # Sending.

    def opened(self) -> bool:
        """Whether every rank is known to have begun this round."""
        return self._weights.done()

    def shares(self) -> tuple[float, list[float]]:
        """The factor for the sum of new gradients, and for each parameter's old shard."""
        if self._shares is None:
            transports = self.reducer.transports
            total = transports.team.watch.wait(self._weights, "the exchange of gradients")
            assert total is not None
            *weights, active = total.tolist()
            divisor = self.plan.world_size if self.reducer.divide_by_all else active
            self._shares = 1 / divisor, [weight / divisor for weight in weights]
        return self._shares

    def pack(self, bucket: Bucket, sources: Sequence[Tensor | None]) -> tuple[Tensor, float]:
        """The bucket as it travels, and the factor that undoes any scaling for the journey."""
        first = bucket.spans[0].param
        dtype, device = self.params.dtypes[first], self.params.devices[first]
        for stream in self._streams:  # autograd may have written on any of these
            torch.accelerator.current_stream(device).wait_stream(stream)
        blocks = [
            torch.zeros(span.stop - span.start, dtype=dtype, device=device)
            if source is None
            else self._cut(span, source)
            for span, source in zip(bucket.spans, sources)
        ]
        flat = _torch.flatten(blocks)  # no copy for a single contiguous block
        travel = self.reducer.options.travel_dtype(dtype)
        if travel is torch.float16 and dtype is not travel:
            return (flat / self.plan.world_size).to(travel), float(self.plan.world_size)
        return flat.to(travel), 1.0

    def _cut(self, span: Span, source: Tensor) -> Tensor:
        if source.layout is not torch.strided:
            raise RuntimeError(
                f"{self.params.label(span.param)} has a sparse gradient, which ShardedOptimizer "
                'cannot average. Wrap the model in DistributedDataParallel with grad_sync="auto", '
                "or build the layer with sparse=False"
            )
        if len(self._streams) > 1:
            source.record_stream(torch.accelerator.current_stream(source.device))
        if span.stop - span.start == self.plan.numels[span.param]:
            return source
        return source.reshape(-1)[span.start : span.stop]

    def _in_waves(self, numbers: Iterable[int]) -> Iterator[list[Bucket]]:
        layout = self.store.layout
        limit = gradient_wave_limit(layout.bucket_bytes, layout.on_cpu)
        buckets = [self.plan.buckets[number] for number in numbers]
        # An owner receives a copy of its buckets from every peer.
        return layout.waves(buckets, limit, owner_bytes=layout.bucket_bytes)

    def _after_last_slices(self) -> set[int]:
        """Where each large gradient ends. A slice that waited would keep all of it alive."""
        params = (self.plan.buckets[number].spans[0].param for number in self.reducer.order)
        ends = {param: end for end, param in enumerate(params, 1)}
        return {end for param, end in ends.items() if len(self.plan.spans[param]) > 1}

    def _launch_up_to(self, count: int) -> None:
        while self._launched < count:
            end = self._wave_ends[bisect.bisect_right(self._wave_ends, self._launched)]
            numbers = self.reducer.order[self._launched : min(end, count)]
            self._launch([self.plan.buckets[number] for number in numbers], again=False)
            self._launched += len(numbers)
            if self._launched in self._large_ends:
                self._in_flight[-1][0].hand_over()  # so that the gradient is freed on arrival

    def _launch(self, wave: list[Bucket], again: bool) -> None:
        sizes = list(map(self.store.layout.nbytes, wave))
        self._make_room(sum(sizes))
        with torch.no_grad(), _torch.phase("reduce_bucket"):
            transfers = self.send(wave, again)
        self._sent.update([span.param for bucket in wave for span in bucket.spans])
        self._in_flight += zip(transfers, sizes)
        self._in_flight_bytes += sum(sizes)

    def _make_room(self, coming_bytes: int) -> None:
        """Lands what has arrived, and waits until the next wave will make two buckets at most."""
        full = self.store.layout.bucket_bytes
        staying_bytes = 2 * full - max(coming_bytes, full)
        reducer = self.reducer
        while self._in_flight:
            oldest = self._in_flight[0][0]
            if not oldest.arrived(0):
                if not self._patient or self._in_flight_bytes <= staying_bytes:
                    return
                if not (self._await_peers() and oldest.arrived(_PATIENCE_SECONDS)):
                    self._patient = False
                    reducer.impatient_rounds = reducer.backoff
                    reducer.backoff = 8 * reducer.backoff + 8
                    return
            self._land_oldest()

    def _land_all(self) -> None:
        while self._in_flight:
            self._land_oldest()
        self.shares()

    def _land_oldest(self) -> None:
        transfer, nbytes = self._in_flight.popleft()
        self._in_flight_bytes -= nbytes
        with torch.no_grad():
            transfer.finish()


def _to_bits(members: Iterable[int], count: int) -> bytes:
    return sum([1 << member for member in members]).to_bytes(-(-count // 8), "little")


def _from_bits(data: bytes) -> set[int]:
    digits = reversed(bin(int.from_bytes(data, "little")))
    return {position for position, digit in enumerate(digits) if digit == "1"}
