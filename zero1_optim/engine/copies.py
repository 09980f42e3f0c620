"""Keeps the copies of a shard equal when the optimizer's class draws random numbers."""

import contextlib
import random
from collections.abc import Iterable, Iterator

import numpy
import torch

from ..comm.channel import Channel
from ..comm.gate import Point, digest


class SameDraws:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._seed: bytes | None = None

    @contextlib.contextmanager
    def during(self, step: int, devices: Iterable[torch.device]) -> Iterator[None]:
        """Seeds the generators alike on a shard's copies, and restores them. All ranks enter."""
        channel = self._channel
        if self._seed is None:  # it follows from the user's, so that runs can be repeated
            mine = digest(torch.get_rng_state().tolist()) * (channel.rank == 0)
            self._seed = channel.gate.union(mine.to_bytes(8, "little"), Point.STEP.value)
        seed = digest((self._seed, step, channel.topology.owner)) % 2**32
        with contextlib.ExitStack() as restore:
            restore.callback(random.setstate, random.getstate())
            restore.callback(numpy.random.set_state, numpy.random.get_state())
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            for device in {device for device in devices if device.type != "cpu"}:
                module = torch.get_device_module(device)
                restore.callback(module.set_rng_state, module.get_rng_state(device), device)
                with module.device(device):
                    module.manual_seed(seed)
            random.seed(seed)
            numpy.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            yield
