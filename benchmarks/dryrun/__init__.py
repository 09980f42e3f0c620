"""Simulated step times at full size: ``python -m benchmarks.dryrun``. See docs/simulation.rst.

The real code of each contender runs on the simulated device's dry mode, which leaves a trace for
each rank. `replay` then plays the traces against the rates of each of the `machines`.

Only `server` and what it imports need torch, so results that are cached come at once.
"""
