"""What the scripts here have in common. None of them knows that it may be sharded.

Each takes a folder for its results, and to resume, an earlier run's folder.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.traffic import tcp_bytes_sent

OUT = Path(sys.argv[1])
RESUME = Path(sys.argv[2]) if sys.argv[2:] else None
DATA = torch.randn(24, 7, generator=torch.Generator().manual_seed(0))
_sent, _norms = [], []


def make_model():
    torch.manual_seed(1 if RESUME else 0)
    OUT.mkdir(exist_ok=True)
    return nn.Sequential(nn.Linear(7, 500), nn.Tanh(), nn.Linear(500, 500))


def note_norm(norm):
    """Clipping hides a wrong scale of the gradients from the weights, but not from their norm."""
    _norms.append(float(norm))


def note_step():
    dist.barrier()
    _sent.append(tcp_bytes_sent())
    dist.barrier()


def finish(model, optimizer):
    params = list(model.parameters())
    optimizer = getattr(optimizer, "optimizer", optimizer)  # the framework's wrapper
    states = optimizer.local_state() if hasattr(optimizer, "local_state") else optimizer.state
    held = sum(state["exp_avg"].numel() for state in states.values() if state)
    result = {
        "weights": [param.detach() for param in params],
        "state": held / sum(param.numel() for param in params),
        # The least, as a step with a checkpoint sends more.
        "traffic": torch.tensor(_sent).diff().min().item() / sum(p.nbytes for p in params),
        "steps": len(_sent),
        "norms": _norms,
    }
    torch.save(result, OUT / f"result{dist.get_rank()}.pt")
    dist.barrier()
