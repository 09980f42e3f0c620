"""The address of the private gloo groups. Other hosts are played by addresses in 127.0.0.0/8."""

import os
import socket
import sys
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from tests import simdevice
from tests.harness import LOOPBACK, cpu_only, ranks, run
from zero1_optim import ShardedOptimizer
from zero1_optim.comm import address
from zero1_optim.comm.attempts import group_store
from zero1_optim.comm.context import _contexts
from zero1_optim.comm.link import Link, PeerLost, host_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")

NO_GLOO = f"{simdevice.DEVICE}:{simdevice.COLLECTIVES}"
TIMEOUT = timedelta(seconds=20)
LO, DOCKER, ETH10, ETH1, IB = (f"127.0.0.{n}" for n in range(1, 6))
INTERFACES = [("lo", LO), ("docker0", DOCKER), ("eth10", ETH10), ("eth1", ETH1), ("ib0", IB)]


def pretend(put=setattr, interfaces=INTERFACES):
    put(address, "_interfaces", lambda: interfaces)
    put(address, "_is_loopback", lambda found: found in (LO, "127.0.1.1"))


def sockets(status):
    return [c for c in psutil.Process().net_connections("tcp") if c.status == status]


def tcp_store():
    """Its host is 127.0.1.1, as a host's name often is on that host itself."""
    rank, port, options = dist.get_rank(), torch.zeros(1, dtype=torch.int64), {}
    if rank == 0:
        listener = socket.create_server(("127.0.1.1", 0))
        port += listener.getsockname()[1]
        options = {"master_listen_fd": listener.detach(), "wait_for_workers": False}
    dist.all_reduce(port)
    return dist.TCPStore("127.0.1.1", int(port), None, rank == 0, TIMEOUT, **options)


def join(tcp):
    """Leaves a default group that has no gloo backend, and no variable that names an interface."""
    if tcp:
        store, rank, size = tcp_store(), dist.get_rank(), dist.get_world_size()
        dist.destroy_process_group()
        dist.init_process_group(NO_GLOO, store=store, rank=rank, world_size=size)
    del os.environ["GLOO_SOCKET_IFNAME"]
    os.environ.pop("NCCL_SOCKET_IFNAME", None)


def choose(timeout=TIMEOUT):
    return address.choose_address(dist.group.WORLD, group_store(dist.group.WORLD), timeout)


def link_address():
    return _contexts[dist.group.WORLD].link.address


def bound():
    """Trains a step, adds a second private group, and says where the two listen."""
    before = sockets("LISTEN")
    param = torch.zeros(8, device="cpu", requires_grad=True)
    optimizer = ShardedOptimizer(torch.optim.SGD, [param], lr=1, timeout=TIMEOUT)
    param.sum().backward()
    optimizer.step()
    assert param.tolist() == [-1] * 8
    ours = _contexts[dist.group.WORLD]
    second = ours.link.another_gloo(dist.PrefixStore("second", ours.store), TIMEOUT)
    first, other = [c.laddr.ip for c in sockets("LISTEN") if c not in before]
    second.barrier().wait()
    assert first == other
    return first


@pytest.mark.parametrize(
    "setting, expected",
    [
        ("eth", ETH10),
        ("eth1", ETH10),
        ("=eth1", ETH1),
        ("ib,eth", ETH10),
        ("lo,eth", LO),
        ("=bond0,ib0", IB),
        ("^docker", ETH10),
        ("^lo,docker,eth1", IB),
        ("^=docker0,eth,eth10", ETH1),
        ("^docker,eth,ib", LO),
        (" ^ docker , eth ", IB),
        ("ib,", IB),
        ("^docker,", ETH10),
        *[(nothing, None) for nothing in ("", " ", ",", "^", "=", "^=", "=eth", "bond")],
    ],
)
def test_the_syntax_of_nccl(setting, expected, monkeypatch):
    pretend(monkeypatch.setattr)
    assert address._matching(setting) == expected


def test_the_interfaces_of_this_host():
    known = {(name, a.address) for name, found in psutil.net_if_addrs().items() for a in found}
    assert (LOOPBACK, LO) in address._interfaces() and set(address._interfaces()) <= known
    assert address._matching("=lo") == LO


def test_a_name_with_several_addresses(monkeypatch):
    both = [(socket.AF_INET6, "::1"), (socket.AF_INET, "127.0.1.1")]
    monkeypatch.setattr(address, "_resolve", lambda host: both)
    assert address._route("store") == LO
    del both[0]
    assert address._gloo_default() == "127.0.1.1"
    both.clear()
    assert (address._route("store"), address._gloo_default()) == (None, LO)


@pytest.mark.parametrize(
    "variables, expected",
    [
        ({"NCCL_SOCKET_IFNAME": "ib"}, IB),
        ({"NCCL_SOCKET_IFNAME": "ib", "GLOO_SOCKET_IFNAME": ""}, IB),
        ({"NCCL_SOCKET_IFNAME": "ib", "GLOO_SOCKET_IFNAME": LOOPBACK}, LO),
    ],
)
@ranks(2, backend=NO_GLOO)
def test_an_interface_that_is_named(variables, expected):
    pretend()
    os.environ.pop("GLOO_SOCKET_IFNAME")
    os.environ.update(variables)
    assert bound() == expected


@cpu_only
@ranks(2)
def test_a_gloo_group_of_the_user_proves_the_default():
    join(tcp=False)
    pretend()
    os.environ["NCCL_SOCKET_IFNAME"] = "ib"
    assert choose() is None


@ranks(2, backend=NO_GLOO)
def test_ranks_on_one_host_take_the_route_to_the_store():
    join(tcp=True)
    os.environ["NCCL_SOCKET_IFNAME"] = "=absent"
    assert bound() == LO == link_address()


@pytest.mark.parametrize("named", [False, True])
def test_the_host_of_the_store_takes_the_route_to_another_host(named):
    def body():
        join(tcp=True)
        pretend()
        if dist.get_rank() < 2:
            address._route = {"127.0.1.1": LO, ETH1: ETH10, IB: DOCKER}.get
        else:
            address._route = {"127.0.1.1": ETH1}.get
            os.environ["NCCL_SOCKET_IFNAME"] = "ib" if named else ""
            time.sleep(0.3)  # the others must wait for this rank
        return bound()

    assert run(3, body, backend=NO_GLOO) == (
        [DOCKER, DOCKER, IB] if named else [ETH10, ETH10, ETH1]
    )


@pytest.mark.parametrize("variable", ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"])
@ranks(2, backend=NO_GLOO)
def test_a_variable_on_one_rank_keeps_no_other_waiting(variable):
    join(tcp=True)
    if dist.get_rank() == 1:
        os.environ[variable] = LOOPBACK
    assert bound() == LO


@pytest.mark.parametrize("count, expected", [(5, IB), (4, ETH10)])
@ranks(2, backend=NO_GLOO)
def test_a_file_store_and_hosts_whose_names_are_loopback(count, expected):
    join(tcp=False)
    pretend(interfaces=INTERFACES[:count])
    address._gloo_default = lambda: "127.0.1.1"
    socket.gethostname = lambda: f"node{dist.get_rank()}"
    assert bound() == expected


@pytest.mark.parametrize("hosts, default", [(1, "127.0.1.1"), (2, ETH1)])
@ranks(2, backend=NO_GLOO)
def test_a_file_store_keeps_a_default_that_will_do(hosts, default):
    join(tcp=False)
    pretend()
    address._gloo_default = lambda: default
    socket.gethostname = lambda: f"node{dist.get_rank() % hosts}"
    assert choose() is None


@ranks(2, backend=NO_GLOO)
def test_a_rank_that_never_comes():
    join(tcp=True)
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="waited 0.3 s .* must build the ShardedOptimizer"):
            choose(short := timedelta(seconds=0.3))
        with pytest.raises(RuntimeError, match=f"used {IB}.*GLOO_SOCKET_IFNAME"):
            Link(group_store(dist.group.WORLD), 0, 2, short, IB)
    dist.all_reduce(torch.ones(1))


@cpu_only
@pytest.mark.parametrize("count", [1, 2, 3])
@ranks(2)
def test_closing_hangs_up_on_every_interface(count):
    os.environ["GLOO_SOCKET_IFNAME"] = ",".join([LOOPBACK] * count)
    before = len(sockets("ESTABLISHED"))
    link = Link(group_store(dist.group.WORLD), dist.get_rank(), 2, TIMEOUT, None)
    assert len(sockets("ESTABLISHED")) == before + count
    # Work that is under way keeps its connection open, unless that is closed outright.
    waiting = [link.post(tag, receives=[(1 - link.rank, host_bytes(1))]) for tag in range(count)]
    dist.barrier()
    if link.rank == 0:
        link.close()
        assert len(sockets("ESTABLISHED")) == before
    for posted in waiting:
        with pytest.raises(PeerLost):
            link.finish(posted)
    dist.barrier()
