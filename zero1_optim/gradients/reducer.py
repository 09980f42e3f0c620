"""Our counterpart of DDP's reducer: what lasts from one round to the next, under one layout.

Buckets must be sent in one order on all ranks, and should be sent as they become complete. So, as
DDP does, the ranks take the order in which the first of them completed the buckets last time.
"""

import math

from ..comm.peer_channel import PeerChannel
from ..layout.options import Options
from .prefetch import Prefetcher
from .report import ReportFormat
from .store import GradientStore


class Reducer:
    def __init__(self, store: GradientStore, options: Options, channel: PeerChannel) -> None:
        self.store, self.options, self.channel = store, options, channel
        self.number, self.prefetcher = channel.number, Prefetcher()
        plan, tensors = store.layout.plan, store.layout.params.tensors
        self.order = list(plan.order)
        # For each place in the order, when rank 0 completed that bucket. At first it is a guess.
        trainable = [tensors[plan.buckets[n].spans[0].param].requires_grad for n in self.order]
        self.stamps = [i / len(trainable) if on else math.inf for i, on in enumerate(trainable)]
        self.impatient_rounds = self.backoff = 0  # see `EagerSchedule`
        self.numbers = [[span.param for span in bucket.spans] for bucket in plan.buckets]
        self.keys = [{id(tensors[param]) for param in params} for params in self.numbers]
        self.buckets_of = [[bucket.number for bucket, _ in spans] for spans in plan.spans]

        self.report_format = ReportFormat(len(plan.buckets), len(tensors))

    def turn(self, position: int) -> tuple[bool, float, int]:
        """Sorts a place in the order among those of other optimizers."""
        done = position == len(self.stamps)
        return done, math.inf if done else self.stamps[position], self.number
