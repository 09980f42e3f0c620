"""This process's memory: how far its peak rises, and what the allocator does with freed blocks."""

import ctypes
import platform
from pathlib import Path

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h


def can_measure(device_type: str) -> bool:
    return device_type == "cuda" or platform.libc_ver()[0] == "glibc"


class PeakMeter:
    """Peak allocated bytes on a GPU, or peak RSS on the CPU, less the level at construction."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        if not self._on_gpu:
            _return_freed_memory()
        self._reset()
        self._baseline = self._peak_bytes()
        self._code_baseline = self._code_bytes()

    def take(self) -> int:
        """The growth of the peak since construction or the last call."""
        growth = self._peak_bytes() - self._baseline
        self._reset()
        return growth

    def code_growth(self) -> int:
        """The part of the growth that is library code, paged in on first use."""
        return self._code_bytes() - self._code_baseline

    def _reset(self) -> None:
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")

    def _peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated() if self._on_gpu else _status_bytes("VmHWM")

    def _code_bytes(self) -> int:
        return 0 if self._on_gpu else _status_bytes("RssFile")


def _status_bytes(key: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.split(f"{key}:")[1].split()[0]) * 1024


def keep_freed_memory() -> None:
    """Stops the page faults of a step, whose number follows from the chance layout of the heap."""
    if can_measure("cpu"):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def _return_freed_memory() -> None:
    """Makes RSS follow the live tensors, as starting with MALLOC_MMAP_THRESHOLD_=65536 does.

    The variable itself would reach the timed processes too, and slow them down.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 65_536)
    libc.mallopt(_M_TRIM_THRESHOLD, 131_072)  # the default, which glibc raises as it runs
    libc.malloc_trim(0)
