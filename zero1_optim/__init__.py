"""A sharded optimizer for PyTorch that leaves the training loop as it is."""

from . import _old_pickles  # noqa: F401
from .average import WeightAverage
from .checkpoint import load_checkpoint, save_checkpoint
from .layout.notice import NotShardedWarning
from .memory import estimate_memory
from .optimizer import ShardedAdamW, ShardedOptimizer, sharded
from .world import World, init_distributed

__all__ = [
    "NotShardedWarning",
    "ShardedAdamW",
    "ShardedOptimizer",
    "WeightAverage",
    "World",
    "estimate_memory",
    "init_distributed",
    "load_checkpoint",
    "save_checkpoint",
    "sharded",
]
