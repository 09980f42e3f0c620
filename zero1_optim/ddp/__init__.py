"""Everything that knows DistributedDataParallel.

The user keeps the wrapper, and we average exactly when it would have. A proxy in its reducer's
place hears when that is (`wrapper`). The optimizer is given tensors only, so it must first find
their wrapper (`discovery`), which may be built after it (`overwritten`).
"""
