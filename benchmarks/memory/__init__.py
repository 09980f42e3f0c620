"""A rank's peak memory: the benchmarks `peaks` and `staging`, and the meter."""

from benchmarks.memory.meter import PeakMeter, can_measure, keep_freed_memory

__all__ = ["PeakMeter", "can_measure", "keep_freed_memory"]
