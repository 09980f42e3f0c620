"""The user's optimizer class, run on one rank's shard.

The class knows nothing of shards. So an `updater` builds one `inner` optimizer over `proxies` for
the pieces that the rank owns, and lends them weights, gradients and state for each call. torch's
classes are called a wave at a time (`elementwise`), and any other once (`whole_shard`). `masters`
and `offload` change where those tensors lie. The new weights are then all-gathered, which `overlap`
lets run on into the next forward pass.
"""
