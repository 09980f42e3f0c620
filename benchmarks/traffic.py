"""Counts the bytes that this process sends, by asking the kernel."""

import os
import socket
import stat
import struct
import sys

# tcpi_bytes_sent and tcpi_bytes_retrans in struct tcp_info, since Linux 4.19.
_COUNTERS = struct.Struct("200xQQ")


def tcp_bytes_sent() -> int | None:
    """The payload sent so far on this process's open TCP sockets, or None where that is unknown.

    An interface's counters would also hold headers, and the traffic of other programs.
    """
    if sys.platform != "linux":
        return None
    total = 0
    for descriptor in os.listdir("/proc/self/fd"):
        try:
            if not stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode):
                continue  # fromfd would fail, and leak its duplicate
            with socket.fromfd(int(descriptor), socket.AF_INET, socket.SOCK_STREAM) as duplicate:
                info = duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _COUNTERS.size)
        except OSError:  # closed by now, or not a TCP socket
            continue
        if len(info) < _COUNTERS.size:
            return None
        sent, sent_again = _COUNTERS.unpack(info)
        total += sent - sent_again
    return total
