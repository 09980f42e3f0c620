"""What a transport needs of buckets and of their timing. The plan and the estimator read it too.

A *wave* is a few buckets that are sent, or updated, in one go.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    ordered: bool  # see Note [Launch order]
    small_buckets: bool  # whether buckets beyond a few MiB cost memory and gain no time
    wave_bytes: int  # the most bytes of gradients in a wave; 0 for one bucket at a time
    solo_bytes: float  # a larger tensor travels from where it lies, and is not packed
    round_robin_bytes: int  # the most that the one owner of a bucket receives; 0 if all own a shard
    packed_in_flight: int  # how many buckets of packed gradients may be under way

    def bucket_bytes(self, cap: int, shards: int) -> int:
        return min(cap, max(4, shards) << 20) if self.small_buckets else cap

    def gradient_wave_bytes(self, bucket_bytes: int) -> int:
        return min(2 * bucket_bytes, self.wave_bytes)

    def update_wave_bytes(self, bucket_bytes: int, shards: int) -> int:
        """An accelerator is done with a bucket before Python can launch the next."""
        return bucket_bytes * (min(2 * shards, 8) if self.small_buckets else 8)


# A CPU pays for each message, each copy and each pause in its backward pass. Packing takes it an
# uneven time, and a third bucket in flight spares each rank the wait for the slowest.
HOST = Traits(False, True, 8 << 20, 1 << 19, 12 << 20, 3)
# On an accelerator, two copies of a larger tensor take longer than a collective's latency.
ACCELERATOR = Traits(True, False, 0, 24 << 20, 0, 2)


def traits_of(on_cpu: bool) -> Traits:
    return HOST if on_cpu else ACCELERATOR
