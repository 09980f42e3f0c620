"""The local address on which the private gloo groups listen.

gloo's default is the address of the host's name. That is often 127.0.1.1, which no other host
reaches, and a job that only uses NCCL has had no reason to notice.
"""

import contextlib
import ctypes
import ipaddress
import os
import socket
import sys
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from .. import _torch

_NOTHING = "-"  # the store takes an empty value for a missing one
_IFF_RUNNING = 0x40
_ADDRESS_BYTES: dict[int, slice] = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}


def choose_address(group: dist.ProcessGroup, store: dist.Store, timeout: timedelta) -> str | None:
    """None stands for gloo's default. All ranks call this, with a store that is new to it."""
    if _torch.groups.has_gloo(group):  # which has connected with that default
        return None
    left_to_gloo = bool(os.environ.get("GLOO_SOCKET_IFNAME"))
    named = None if left_to_gloo else _matching(os.environ.get("NCCL_SOCKET_IFNAME", ""))
    host = _store_host(store)
    if host is not None:
        address = named or _route(host)
        news = None if address is None or _is_loopback(address) else address
    else:
        address, machine = _gloo_default(), _machine()
        first = store.compare_set("address/machine", "", machine).decode()
        news = None if first == machine else "several hosts"
    # Variables may differ between hosts, so a rank that needs no news still gives its own.
    _tell(store, group.size(), news)
    if left_to_gloo or named:
        return named
    heard = _hear(store, timeout) if address and _is_loopback(address) else None
    if host is not None:  # on the store's own host, the route to it may be loopback
        return (heard and _route(heard)) or address
    return heard and (_matching("ib") or _matching("^docker,lo"))  # NCCL's default


def _tell(store: dist.Store, size: int, news: str | None) -> None:
    """The first news stands. If there is none, the last rank says so."""
    if news is not None:
        store.compare_set("address/news", "", news)
    if store.add("address/told", 1) == size:
        store.compare_set("address/news", "", _NOTHING)


def _hear(store: dist.Store, timeout: timedelta) -> str | None:
    try:
        store.wait(["address/news"], timeout)
    except RuntimeError as error:
        raise RuntimeError(
            f"rank {dist.get_rank()} waited {timeout.total_seconds():g} s to learn whether other "
            "ranks are on other hosts. Every rank of the process group must build the "
            "ShardedOptimizer"
        ) from error
    news = store.get("address/news").decode()
    return None if news == _NOTHING else news


def _matching(setting: str) -> str | None:
    """The address of the first interface that a value of NCCL_SOCKET_IFNAME allows.

    As in NCCL, the system's order counts and the list's does not.
    """
    setting = "".join(setting.split())
    exclude, exact = setting.startswith("^"), setting.removeprefix("^").startswith("=")
    names = tuple(filter(None, setting.lstrip("^=").split(",")))
    found = [
        address
        for name, address in (_interfaces() if names else ())
        if (name in names if exact else name.startswith(names)) != exclude
    ]
    return min(found, key=lambda address: exclude and _is_loopback(address), default=None)


class _Interface(ctypes.Structure):
    """The start of Linux's ``struct ifaddrs``."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def _interfaces() -> list[tuple[str, str]]:
    """The names and addresses of the running interfaces, IPv4 first."""
    first, found = ctypes.c_void_p(), []
    if sys.platform != "linux" or (libc := ctypes.CDLL(None)).getifaddrs(ctypes.byref(first)):
        return []
    pointer = first.value
    while pointer:
        entry = _Interface.from_address(pointer)
        pointer = entry.next
        if entry.address and entry.flags & _IFF_RUNNING:
            if span := _ADDRESS_BYTES.get(ctypes.c_ushort.from_address(entry.address).value):
                address = ipaddress.ip_address(ctypes.string_at(entry.address, span.stop)[span])
                found.append((os.fsdecode(entry.name), str(address)))
    libc.freeifaddrs(first)
    return sorted((pair for pair in found if _is_usable(pair[1])), key=lambda pair: ":" in pair[1])


def _store_host(store: dist.Store) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def _route(host: str) -> str | None:
    """The local address from which packets to ``host`` would leave. None is sent."""
    # gloo needs one family on all ranks, and hosts order a name's addresses differently.
    for family, target in sorted(_resolve(host), key=lambda pair: pair[0] != socket.AF_INET):
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((target, 9))  # any port
            if _is_usable(address := probe.getsockname()[0]):
                return address
    return None


def _gloo_default() -> str:
    """The first address of the host's name that can be bound, or else loopback."""
    for family, address in _resolve(socket.gethostname()):
        with contextlib.suppress(OSError), socket.socket(family) as probe:
            probe.bind((address, 0))
            return address
    return "127.0.0.1"


def _resolve(host: str) -> Iterator[tuple[int, str]]:
    with contextlib.suppress(OSError):
        for family, *_, address in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM):
            yield family, str(address[0])


def node_name() -> str:
    """torchrun's node rank counts too, as one host may run several of its agents."""
    return f"{_machine()} {os.environ.get('GROUP_RANK', '').strip()}"


def _machine() -> str:
    """Hosts that were made from one image may share a name."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{socket.gethostname()} {boot.read_text() if os.access(boot, os.R_OK) else ''}"


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _is_usable(address: str) -> bool:
    """A link-local IPv6 address needs an interface's number, which differs between hosts."""
    return not (":" in address and ipaddress.ip_address(address).is_link_local)
