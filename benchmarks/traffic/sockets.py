"""Counts the bytes that this process sends, by asking the kernel."""

import os
import socket
import stat
import struct
import sys
from collections.abc import Container, Iterator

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
