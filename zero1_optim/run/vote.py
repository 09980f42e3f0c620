"""Makes all ranks take one decision about an optimizer, or none.

The vote goes through the group's store. A collective would pair up with one of the script's own if
a rank ran a forward pass alone, or had an optimizer that the others lack.
"""

import torch.distributed as dist

from ..comm.attempts import group_store
from ..comm.rendezvous import ALL_CAME, SOME_ABSENT, counted_turn, matches_first, rendezvous
from ..layout.checksum import digest

WAIT_SECONDS = 60.0
YES, LATE = ALL_CAME, SOME_ABSENT


def vote(group: dist.ProcessGroup, name: str, params: list[str], objection: str | None) -> str:
    """YES, LATE if a rank did not come in time, or some rank's objection. All get the same."""
    store = dist.PrefixStore(f"run/{digest([name, sorted(params)])}", group_store(group))
    turn = counted_turn(store, group.rank())
    if not matches_first(turn, str(digest(params))):
        objection = objection or (
            "its parameters are in a different order on each rank, as when they come from a set; "
            "list them in the model's order"
        )
    return rendezvous(turn, group.size(), WAIT_SECONDS, objection)
