"""torchrun keeps its store when it restarts a job, so each attempt needs keys of its own.

Its restart count cannot name them: a node that is restarted for another's failure does not count.
"""

import itertools
import os
import uuid

import torch.distributed as dist

from .. import _torch

_TOKEN = uuid.uuid4().hex  # tells processes apart, as containers repeat their ids


def attempt_store(store: dist.Store, rank: int, size: int, who: str) -> dist.Store:
    """The first part of the store in which nothing contradicts this rank. It waits for no other."""
    node = f"node/{os.environ.get('GROUP_RANK')}"
    facts = {"size": str(size), node: os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")}
    facts[f"rank/{rank}"] = who
    numbers = itertools.count()
    while True:
        part = dist.PrefixStore(f"zero1_optim/attempt/{next(numbers)}", store)
        agreed = (part.compare_set(key, "", fact) == fact.encode() for key, fact in facts.items())
        if not part.check(["over"]) and all(agreed):
            return part
        part.set("over", "yes")


def group_store(group: dist.ProcessGroup) -> dist.Store:
    who = f"{_TOKEN} {os.getpid()}"
    return attempt_store(_torch.groups.group_store(group), group.rank(), group.size(), who)
