"""What several benchmarks share: the model, the contenders, local jobs and tables."""
