"""Every rate that the simulation assumes. None has been checked against a GPU by this project."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    """Rates are for each rank, in bytes or operations a second. Times are in seconds."""

    flops: float  # of a large bf16 matrix product
    memory: float  # the device's, read and written
    bus: float  # bus bandwidth of a collective, as nccl-tests reports it
    latency: float  # of one collective
    host_link: float  # a copy to or from pinned memory, each way at once

    # Estimates, the same for all machines.
    pageable: float = 10e9  # a copy to or from other host memory
    host_memory: float = 25e9  # a kernel on the CPU, read and written
    copy_latency: float = 5e-6
    shortest_kernel: float = 3e-6
    kernel_launch: float = 10e-6  # the host's time: Python, dispatch and the driver
    per_tensor: float = 0.5e-6  # on top, for each tensor that a kernel is given
    collective_launch: float = 30e-6
    event_call: float = 1e-6  # recording an event, or having a stream wait for one
    wake_up: float = 5e-6  # after the host has waited for the device
    handshake_round: float = 100e-6  # a message between two hosts, through gloo and a Python thread
    queue_depth: int = 1024  # launches by which the host may be ahead of the device

    def collective_seconds(self, name: str, nbytes: int, ranks: int) -> float:
        """``nbytes`` is the size of the whole tensor, and not of a rank's part."""
        if ranks == 1:
            return 0.0
        share = (ranks - 1) / ranks
        factor = {"all_reduce": 2 * share, "broadcast": 1, "reduce": 1}.get(name, share)
        return self.latency + nbytes * factor / self.bus

    def handshake_seconds(self, ranks: int) -> float:
        """From the last host's arrival until all know the outcome."""
        return self.handshake_round * math.ceil(math.log2(ranks))

    def describe(self) -> str:
        return (
            f"{self.flops / 1e12:g} TFLOP/s, memory {self.memory / 1e9:g} GB/s, collectives "
            f"{self.bus / 1e9:g} GB/s after {self.latency * 1e6:g} µs, host link "
            f"{self.host_link / 1e9:g} GB/s"
        )


# Only the figures with a source here are other than estimates.
MACHINES = {
    # H100s in one node. All-gathers of 2, 8, 32 and 128 MiB on 8 of them take 20, 43, 119 and
    # 385 µs in a public report. The host link is PCIe 5.
    "nvlink": Machine(flops=600e12, memory=3.0e12, bus=320e9, latency=17e-6, host_link=55e9),
    # Consumer cards in one box, on PCIe 4. Six RTX 4090s reach 24.5 GB/s in a public run of
    # nccl-tests.
    "pcie": Machine(flops=150e12, memory=0.9e12, bus=20e9, latency=40e-6, host_link=25e9),
    # H100s in a ring through one link of 400 Gbit/s InfiniBand, which reaches 46 to 48 GB/s.
    "network": Machine(flops=600e12, memory=3.0e12, bus=46e9, latency=60e-6, host_link=55e9),
}
