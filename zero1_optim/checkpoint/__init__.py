"""Checkpoints that each rank writes its own part of, and that load at any world size."""

from .load import load_checkpoint
from .save import save_checkpoint

__all__ = ["load_checkpoint", "save_checkpoint"]
