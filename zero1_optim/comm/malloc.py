"""A speed-up: glibc keeps the memory of freed CPU buckets.

It hands freed memory back to the kernel beyond twice the largest block that it has seen freed.
Buckets come and go at every step, and would fault their pages in anew. The gain is in
docs/performance.rst. ``ZERO1_OPTIM_DISABLE=malloc`` turns it off.
"""

from ..layout.options import enabled
from .link import host_bytes


def retain_freed_buckets() -> None:
    if enabled("malloc"):
        host_bytes(31 << 20)  # glibc ignores blocks of 32 MiB and more
