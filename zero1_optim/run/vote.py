"""Makes all ranks take one decision about an optimizer, or none.

The vote goes through the group's store. A collective would pair up with one of the script's own if
a rank ran a forward pass alone, or had an optimizer that the others lack.
"""

import time

import torch.distributed as dist

from ..comm.attempts import group_store
from ..comm.control import digest

WAIT_SECONDS = 60.0
YES, LATE = "yes", "late"


def vote(group: dist.ProcessGroup, name: str, params: list[str], objection: str | None) -> str:
    """YES, LATE if a rank did not come in time, or some rank's objection. All get the same."""
    store = dist.PrefixStore(f"run/{digest([name, sorted(params)])}", group_store(group))
    turn = str(store.add(f"turns/{group.rank()}", 1))
    order = str(digest(params))
    if store.compare_set(f"{turn}/order", "", order).decode() != order:
        objection = objection or (
            "its parameters are in a different order on each rank, as when they come from a set; "
            "list them in the model's order"
        )
    proposal = objection or (YES if store.add(f"{turn}/count", 1) == group.size() else LATE)
    deadline = time.monotonic() + WAIT_SECONDS
    while proposal == LATE and not store.check([turn]) and time.monotonic() < deadline:
        time.sleep(0.01)
    return store.compare_set(turn, "", proposal).decode()
