"""Streams tensors from pinned host memory through the device and back.

While the current stream works on one chunk, a second stream uploads the next and a third downloads
the last. The link carries both directions at once, so the whole takes about as long as one way.
Device buffers belong to the current stream, which waits for their download before it frees them.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

_CHUNKS = 32  # the first upload and the last download overlap nothing
_LEAST_NUMEL, _MOST_NUMEL = 1 << 18, 1 << 24
_GRAIN = 256  # slices begin where a kernel's vectors do, so that they round as in the whole
_DOWNLOADS = 2  # chunks that may be on their way back
CHUNKS_ON_DEVICE = _DOWNLOADS + 2

Copies = list[tuple[Tensor, Tensor]]  # each a target and its source


def chunk_numel(total_numel: int, bucket_bytes: int) -> int:
    numel = min(max(total_numel // _CHUNKS, _LEAST_NUMEL), _MOST_NUMEL, bucket_bytes // 4)
    return max(numel // _GRAIN, 1) * _GRAIN


def in_chunks(items: Iterable[T], numel_of: Callable[[T], int], limit: int) -> list[list[T]]:
    chunks: list[list[T]] = []
    room = 0
    for item in items:
        if not chunks or numel_of(item) > room:
            chunks.append([])
            room = limit
        chunks[-1].append(item)
        room -= numel_of(item)
    return chunks


def pinned(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


class CopyPipeline:
    def __init__(self) -> None:
        self._streams: dict[tuple[torch.device, bool], Any] = {}
        self._waiting: Copies = []

    def upload(self, home: Tensor, device: torch.device) -> Tensor:
        """For ``fetch``. The result has its values once the chunk is yielded."""
        self._waiting.append((torch.empty_like(home, device=device), home))
        return self._waiting[-1][0]

    def download(self, home: Tensor, tensor: Tensor) -> Tensor:
        """For the body of the loop. ``home`` has the values once the loop has ended."""
        self._waiting.append((home, tensor))
        return home

    def carry(self, chunks: list[T], fetch: Callable[[T], None]) -> Iterator[T]:
        """Yields each chunk when the current stream may use what ``fetch`` has uploaded for it."""
        uploads: deque[tuple[list[Any], Copies]] = deque()
        downloads: deque[tuple[list[Any], Copies]] = deque()
        try:
            for index, chunk in enumerate(chunks):
                for ahead in chunks[index + len(uploads) : index + 2]:
                    fetch(ahead)
                    uploads.append(self._start(up=True))
                _wait(uploads.popleft()[0])
                yield chunk
                downloads.append(self._start(up=False))
                if len(downloads) > _DOWNLOADS:
                    _wait(downloads[0][0])
                    downloads.popleft()
        finally:
            self._waiting = []
            events = [pair for started, _ in (*uploads, *downloads) for pair in started]
            _wait(events)
            for _, event in dict(events).items():  # the host, or a peer, may read next
                event.synchronize()

    def _start(self, up: bool) -> tuple[list[Any], Copies]:
        copies, self._waiting, events = self._waiting, [], []
        for device in dict.fromkeys(pair[not up].device for pair in copies):
            module = torch.get_device_module(device)
            if (device, up) not in self._streams:
                self._streams[device, up] = module.Stream(device)
            stream = self._streams[device, up]
            stream.wait_stream(module.current_stream(device))
            with module.stream(stream):
                for pair in copies:
                    if pair[not up].device == device:
                        pair[0].copy_(pair[1], non_blocking=True)
            events.append((device, stream.record_event()))
        return events, copies


def _wait(events: list[Any]) -> None:
    for device, event in events:
        torch.get_device_module(device).current_stream(device).wait_event(event)
