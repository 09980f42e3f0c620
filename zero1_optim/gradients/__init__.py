"""From autograd's hooks to an averaged gradient of which each rank keeps a shard."""
