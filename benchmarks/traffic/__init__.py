"""What the ranks send: the benchmarks `groups` and `scale`, and the counters of the sockets."""

from benchmarks.traffic.sockets import tcp_bytes_sent, tcp_sockets

__all__ = ["tcp_bytes_sent", "tcp_sockets"]
