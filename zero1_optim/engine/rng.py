"""Random numbers for a class that draws them in its step.

Left alone, ranks with one seed would give their different tensors the same noise, and would leave
their generators out of step, as they draw different amounts. So the class draws from a seed of the
shard's own, which its copies share, and the generators are put back afterwards.
"""

import contextlib
import random
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
import torch

from ..comm.channel import Channel
from ..comm.control import Operation
from ..layout.checksum import digest


@contextlib.contextmanager
def own_rng(
    channel: Channel, devices: Iterable[torch.device], step: int, expected: bool
) -> Iterator[None]:
    """All ranks enter. Only if draws are ``expected`` do the ranks tell each other of them."""
    accelerators = [device for device in set(devices) if device.type != "cpu"]
    before = _states(accelerators)
    # The seed follows from the user's, so that a run can be repeated and resumed.
    seed = digest((zlib.crc32(before[2]), 0 if expected else step))
    if len(channel.topology.groups) > 1:
        mine = (seed * (channel.rank == 0)).to_bytes(8, "little")
        seed = int.from_bytes(channel.bitwise_or(mine, Operation.STEP.value), "little")
    _seed(digest((seed, channel.topology.owner)) % 2**32, accelerators)
    seeded = _states(accelerators) if expected else None
    try:
        yield
        drew = expected and _states(accelerators)[2:] != seeded[2:]  # type: ignore[index]
    finally:
        _restore(before, accelerators)
    if expected and any(channel.bitwise_or(bytes([drew]), Operation.STEP.value)):
        torch.rand((), device="cpu")  # for the next step's seed


def _states(accelerators: list[torch.device]) -> list[Any]:
    """Those of NumPy and the devices to restore, and then all in a form that can be compared."""
    of_numpy: Any = numpy.random.get_state()
    devices = [torch.get_device_module(d).get_rng_state(d) for d in accelerators]
    raw = [bytes(state.numpy()) for state in (torch.get_rng_state(), *devices)]
    return [of_numpy, devices, raw[0], random.getstate(), raw[1:], bytes(of_numpy[1]), of_numpy[2]]


def _restore(states: list[Any], accelerators: list[torch.device]) -> None:
    of_numpy, devices, of_torch, of_python, *_ = states
    numpy.random.set_state(of_numpy)
    random.setstate(of_python)
    torch.set_rng_state(torch.frombuffer(bytearray(of_torch), dtype=torch.uint8))
    for device, state in zip(accelerators, devices):
        torch.get_device_module(device).set_rng_state(state, device)


def _seed(seed: int, accelerators: list[torch.device]) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    for device in accelerators:
        module = torch.get_device_module(device)
        with module.device(device):
            module.manual_seed(seed)
