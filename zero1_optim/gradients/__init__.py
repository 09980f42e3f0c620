"""From autograd's hooks to an averaged gradient of which each rank keeps a shard.

The loop must see what DDP would leave in ``p.grad``, though no rank holds all of it. A
`backward.BackwardPass` hears the hooks, and asks each optimizer's `averager` what there is to
average. That opens a `round`, which reduce-scatters each bucket as it becomes complete. The shard
stays in the `store`, and ``p.grad`` becomes a `stand_in`, whose `shortcuts` serve norms and scaling
without data. Any other read, of `slices` too, fetches a copy from the owners. What the optimizer's
class does to a gradient comes back through `scratch`.
"""

from . import shortcuts, slices  # noqa: F401  # which registers them
