"""Estimates of the memory that a rank will need."""

from .estimate import estimate_memory
from .result import MemoryEstimate

__all__ = ["MemoryEstimate", "estimate_memory"]
