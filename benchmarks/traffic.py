"""Counts the bytes that this process sends, by asking the kernel.

python -m benchmarks.traffic   # what crosses between shard groups, beside what DDP sends
"""

import os
import socket
import stat
import struct
import sys
from collections.abc import Container, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.model import SHAPES, build_model, make_batch
from benchmarks.training import Loop
from zero1_optim import ShardedAdamW

# tcpi_bytes_sent and tcpi_bytes_retrans in struct tcp_info, since Linux 4.19.
_COUNTERS = "200xQQ"
_INFO_BYTES = struct.calcsize(_COUNTERS)


def tcp_sockets() -> Iterator[tuple[int, int, bytes]]:
    """The local port, the remote port and the tcp_info of each of this process's connections."""
    for descriptor in os.listdir("/proc/self/fd"):
        try:
            if not stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode):
                continue  # fromfd would fail, and leak its duplicate
            with socket.fromfd(int(descriptor), socket.AF_INET, socket.SOCK_STREAM) as duplicate:
                info = duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _INFO_BYTES)
                yield duplicate.getsockname()[1], duplicate.getpeername()[1], info
        except OSError:  # closed by now, or not a connected TCP socket
            continue


def tcp_bytes_sent(only: Container[tuple[int, int]] | None = None) -> int | None:
    """The payload sent so far on this process's open TCP sockets, or None where that is unknown.

    An interface's counters would also hold headers, and the traffic of other programs. ``only``
    has the local and remote ports of the connections to count.
    """
    if sys.platform != "linux":
        return None
    total = 0
    for local, remote, info in tcp_sockets():
        if len(info) < _INFO_BYTES:
            return None
        if only is None or (local, remote) in only:
            sent, sent_again = struct.unpack(_COUNTERS, info)
            total += sent - sent_again
    return total


def _crossing(shard_size: int, sharded: bool) -> dict[str, float]:
    shape, rank = SHAPES["27m"], dist.get_rank()
    model = DistributedDataParallel(build_model(shape))
    options = {"shard_size": shard_size, "grad_sync": "reduce_scatter"} if sharded else {}
    loop = Loop(
        model,
        (ShardedAdamW if sharded else torch.optim.AdamW)(model.parameters(), fused=True, **options),
    )
    step = partial(loop.step, [make_batch(shape, 16, rank)])
    for _ in range(2):  # DDP rebuilds its buckets in the second
        step()
    ends: list = [None] * dist.get_world_size()
    dist.all_gather_object(ends, [(remote, local) for local, remote, _ in tcp_sockets()])
    abroad = {e for r, own in enumerate(ends) if r // shard_size != rank // shard_size for e in own}
    before = tcp_bytes_sent(), tcp_bytes_sent(abroad)
    step()
    dist.barrier()
    after = tcp_bytes_sent(), tcp_bytes_sent(abroad)
    names = "sent MB", "to other groups MB"
    return {name: (now - then) / 1e6 for name, now, then in zip(names, after, before)}


def main() -> None:
    from benchmarks.local import print_table, run_job

    rows = {}
    for ranks, shard_size in ((4, 2), (8, 4)):
        for label, sharded in (("DDP", False), ("shard_size", True)):
            job = partial(_crossing, shard_size, sharded)
            rows[f"{label}, {ranks} ranks in groups of {shard_size}"] = run_job(ranks, job)
    print_table("The rank that sends most in a step, 27M parameters", "contender", rows)


if __name__ == "__main__":
    main()
