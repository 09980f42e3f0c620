"""A sharded optimizer for PyTorch that leaves the training loop as it is."""
