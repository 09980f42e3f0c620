"""What a save and a load cost each rank: ``python -m benchmarks.checkpoint``."""
