"""Checkpoints that each rank writes its own part of, and that load at any world size.

A checkpoint is a `folder` with a `manifest`, and a `store` of named values for each rank. Start at
`save` or `load`. A load reads only the pieces that its own plan gives it (`saved`), and checks all
of them before it changes anything. Nothing in a checkpoint can run code. docs/checkpoints.rst has
the format, every version of which must stay readable.
"""

from .load import load_checkpoint
from .save import save_checkpoint

__all__ = ["load_checkpoint", "save_checkpoint"]
