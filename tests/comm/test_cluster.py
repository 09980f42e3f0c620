"""The demo under real launchers: mpirun, and torchrun on two nodes made of network namespaces."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest

from tests.harness import LOOPBACK
from tests.programs import DEMO, Program

SHORT = ["--steps", "3", "--backend", "gloo"]
ADDRESSES = ["10.77.0.1", "10.77.0.2"]
LINK = "link0"
TIMEOUT_SECONDS = 6

# The demo's DDP half could be the one that notices a cut. Here only the optimizer can.
SHARDED_LOOP = f"""
import datetime, itertools, torch, zero1_optim

model = torch.nn.Linear(256, 256)
optimizer = zero1_optim.ShardedAdamW(model.parameters())
zero1_optim.init_distributed("gloo", datetime.timedelta(seconds={TIMEOUT_SECONDS}))
for step in itertools.count():
    model(torch.randn(4, 256)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 3:
        print("step/s", flush=True)
"""


def test_demo_under_open_mpi(tmp_path):
    mpirun = shutil.which("mpirun.openmpi") or shutil.which("mpirun")
    version = mpirun and subprocess.run([mpirun, "--version"], capture_output=True).stdout
    if not version or b"open-mpi.org" not in version:
        pytest.skip("needs Open MPI's mpirun (Debian: openmpi-bin)")
    command = [mpirun, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    command += ["--host", "localhost:2", "-n", "2", *DEMO, *SHORT]
    with Program(command, tmp_path, OMPI_MCA_oob_tcp_if_include=LOOPBACK) as job:
        assert job.wait() == 0, job.output
    assert "on 2 cpu ranks" in job.output
    assert job.output.count("The two runs agree.") == 1  # twice if each rank had run its own


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True, text=True)


@pytest.fixture
def nodes():
    """The names of two network namespaces, joined by one link and to nothing else."""
    if not shutil.which("ip"):
        pytest.skip("needs the ip command (Debian: iproute2)")
    names = [f"zero1-test-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                ip(f"netns add {name}")
                cleanup.callback(ip, f"netns delete {name}")
            ip(f"-n {names[0]} link add {LINK} type veth peer name {LINK} netns {names[1]}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"needs the right to make network namespaces: {error.stderr.strip()}")
        for name, address in zip(names, ADDRESSES):
            ip(f"-n {name} address add {address}/24 dev {LINK}")
            ip(f"-n {name} link set {LINK} up")
            ip(f"-n {name} link set lo up")
        yield names


@contextlib.contextmanager
def torchrun(nodes, folder, command, ranks_per_node=1):
    with contextlib.ExitStack() as stack:
        agents = []
        for index, node in enumerate(nodes):
            agent = ["ip", "netns", "exec", node, sys.executable, "-m", "torch.distributed.run"]
            agent += ["--nnodes=2", f"--node-rank={index}", f"--nproc-per-node={ranks_per_node}"]
            agent += [f"--master-addr={ADDRESSES[0]}", "--no-python", *command]
            program = Program(agent, folder / node, GLOO_SOCKET_IFNAME=LINK)
            agents.append(stack.enter_context(program))
        yield agents


@pytest.mark.parametrize("ranks_per_node", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_demo_on_two_nodes(nodes, tmp_path, ranks_per_node):
    with torchrun(nodes, tmp_path, [*DEMO, *SHORT], ranks_per_node) as (first, second):
        assert [first.wait(), second.wait()] == [0, 0], first.output + second.output
    assert f"on {2 * ranks_per_node} cpu ranks" in first.output
    assert "The two runs agree." in first.output and "two runs" not in second.output


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        pytest.param([sys.executable, "-c", SHARDED_LOOP], id="sharded_loop"),
        pytest.param(
            [*DEMO, *SHORT, "--steps", "1000000", "--timeout", str(TIMEOUT_SECONDS)],
            id="demo",
        ),
    ],
)
def test_a_cut_link_ends_the_job_with_an_error(nodes, tmp_path, command):
    with torchrun(nodes, tmp_path, command) as agents:
        agents[0].wait_for("step/s")
        assert not any("Traceback" in agent.output for agent in agents)
        ip(f"-n {nodes[1]} link set {LINK} down")
        for agent in agents:
            agent.wait_for("Traceback", TIMEOUT_SECONDS + 3)
        for agent in agents:
            assert agent.wait(30) != 0
