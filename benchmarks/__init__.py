"""Benchmarks, grouped by what they measure. Run each with ``python -m`` from the repository's root.

==================================  ================================================================
``benchmarks.speed.race``           Step time, bytes and peak memory beside the peers, on real ranks
``benchmarks.speed.habits``         What it costs a loop to read whole gradients
``benchmarks.speed.launches``       Kernels, Python calls and waits in a step on an accelerator
``benchmarks.memory.peaks``         The peak on an accelerator, beside the peers
``benchmarks.memory.staging``       How far the peak lies above the level between steps
``benchmarks.traffic.groups``       The bytes that cross between shard groups
``benchmarks.traffic.scale``        Connections, messages and planning, as the ranks grow
``benchmarks.checkpoint``           Time and memory of a save and a load
``benchmarks.accuracy.precision``   The loss in bf16, with and without master weights
``benchmarks.accuracy.optimizers``  Which classes of other packages give the plain class's result
``benchmarks.dryrun``               Simulated step times and exact peaks at full size
``benchmarks.gpu_check``            Whether it all works on a GPU
==================================  ================================================================

Each has ``--help``. What several of them need is in ``common``.
"""
