"""Copies accelerator tensors to the host for the thread that answers other ranks.

The device's own stream may be stuck behind a collective that waits for the very rank that
asks. So copies run on a stream that waits only for the last `mark`. The training thread may
also wait for that collective in a call that holds a lock of the driver. Making a stream, and
allocating or copying to pageable memory, can need that lock, so that thread does neither.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .link import host_bytes

CHUNK_BYTES = 1 << 22


def stream_apart(device: torch.device) -> Any:
    """A stream that is not NCCL's: torch hands out 32 of each priority in turn, to NCCL as well."""
    return torch.get_device_module(device).Stream(device, priority=-1)


class HostCopier:
    def __init__(self) -> None:
        self._streams: dict[torch.device, Any] = {}
        self._queued: dict[torch.device, Any] = {}
        self._staging: Tensor | None = None

    def connect(self, device: torch.device) -> None:
        if device.type != "cpu" and device not in self._streams:
            self._streams[device] = stream_apart(device)
            if self._staging is None:
                with torch.inference_mode(False):
                    self._staging = host_bytes(CHUNK_BYTES, pinned=True)

    def mark(self, devices: Iterable[torch.device]) -> None:
        for device in self._streams.keys() & devices:
            current = torch.get_device_module(device).current_stream(device)
            self._streams[device].wait_stream(current)

    def note_queued(self) -> None:
        """A `mark` that takes effect only at `catch_up`, as it may lie behind such a collective."""
        for device in self._streams:
            stream = torch.get_device_module(device).current_stream(device)
            self._queued[device] = stream.record_event()

    def catch_up(self) -> None:
        for device, event in self._queued.copy().items():
            self._streams[device].wait_event(event)

    def chunks(self, tensor: Tensor) -> Iterator[Tensor]:
        """A tensor's bytes on the host. Each chunk is overwritten by the next."""
        if self._staging is None or tensor.device not in self._streams:
            yield from byte_chunks(tensor.cpu())
            return
        module = torch.get_device_module(tensor.device)
        module.set_device(tensor.device)  # else leaving the stream would touch device 0
        with module.stream(self._streams[tensor.device]):
            for chunk in byte_chunks(tensor):
                yield self._staging[: len(chunk)].copy_(chunk)


def byte_chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    if not tensor.numel():
        return ()
    flat = tensor.resolve_conj().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).split(CHUNK_BYTES)
