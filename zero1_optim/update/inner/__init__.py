"""The user's optimizer class: how to build one over a shard, and how far it may be divided.

torch's own classes are known by name (`subclasses`). Any other is examined by experiment (`probe`),
once for each kind of parameter group, and a few well-known `packages` get help. `inner_class` is
what the rest of the package sees.
"""
