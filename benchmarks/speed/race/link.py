"""A slow network: a rate-limited loopback device in a network namespace of its own."""

import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager


class LinkUnavailable(Exception):
    """This machine cannot make the slow link."""


@contextmanager
def slow_link(mbit: int) -> Iterator[int]:
    """Yields the id of a process that holds the namespace open. The host's network is untouched."""
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
    for program in ("unshare", "ip", "tc"):
        if not shutil.which(program, path=path):
            raise LinkUnavailable(
                f"`{program}` is missing; it takes Linux, util-linux and iproute2"
            )
    script = (
        "ip link set lo up"
        f" && tc qdisc add dev lo root tbf rate {mbit}mbit burst 1mb latency 200ms"
        " && echo ready && exec cat"
    )
    with subprocess.Popen(
        ["unshare", "--map-root-user", "--net", "sh", "-c", script],
        env={**os.environ, "PATH": path},
        stdin=subprocess.PIPE,  # closing it ends the holder, even if this process is killed
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as holder:
        assert holder.stdout is not None
        answer = holder.stdout.readline().strip()
        if answer != "ready":
            raise LinkUnavailable(
                f"setting it up failed with {answer!r}; it takes a kernel that has the tbf "
                "queue and lets you create user and network namespaces"
            )
        yield holder.pid


def enter_link(holder_pid: int) -> None:
    """Moves this process behind the link. It must not have started any thread yet."""
    libc = ctypes.CDLL(None, use_errno=True)
    for kind in ("user", "net"):
        with open(f"/proc/{holder_pid}/ns/{kind}", "rb") as namespace:
            if libc.setns(namespace.fileno(), 0):
                code = ctypes.get_errno()
                raise OSError(code, f"cannot enter the slow link: {os.strerror(code)}")
