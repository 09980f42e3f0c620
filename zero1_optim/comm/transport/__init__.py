"""The ways to move a bucket: `pairwise` for CPU tensors, and `native` collectives for the rest."""
