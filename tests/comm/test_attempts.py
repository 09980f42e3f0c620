"""torchrun's restarts: a store that outlives the job, and counts that differ between nodes."""

import os

import pytest
import torch.distributed as dist

from tests.harness import ranks
from tests.reference import compare, rank
from zero1_optim.comm.attempts import attempt_store


@ranks(2)
def test_nodes_that_have_counted_different_restarts():
    os.environ.update(GROUP_RANK=str(rank()), TORCHELASTIC_RESTART_COUNT=str(rank()))
    compare()


@pytest.mark.parametrize(
    "attempts",  # each lists who arrives, in order: rank, node and the node's restart count
    [
        [[(0, 0, 0), (1, 0, 0)], [(1, 0, 1), (0, 0, 1)]],
        [[(0, 0, 0)], [(1, 0, 1), (0, 0, 1)]],  # the first failed before all had arrived
        [[(0, 0, 0), (1, 1, 0)], [(0, 0, 0), (1, 1, 1)], [(1, 1, 0), (0, 0, 0)]],
        [[(0, 0, 0), (1, 1, 0)], [(2, 2, 0), (0, 0, 0), (1, 1, 0)]],  # a node has joined
    ],
)
def test_each_attempt_shares_keys_that_no_other_has_used(attempts, monkeypatch):
    store = dist.HashStore()
    for number, arrivals in enumerate(attempts):
        for count, (member, node, restarts) in enumerate(arrivals * 2, 1):
            monkeypatch.setenv("GROUP_RANK", str(node))
            monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
            part = attempt_store(store, member, max(len(arrivals), 2), f"process {number}")
            assert part.add("visits", 1) == count
