"""Benchmarks of zero1_optim. Start from the repository root: ``python -m benchmarks.race``."""
