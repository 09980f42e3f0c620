"""Everything that knows DistributedDataParallel and Join.

The user keeps the wrapper, and we average exactly when it would have. A proxy in its reducer's
place hears when that is (`wrapper`), and a backward pass asks for that as `Intents`. The optimizer
is given tensors only, so it must first find their wrapper (`discovery`), which may be built after
it (`overwritten`). The rest of the package names parameters by id(), and looks into no wrapper.
"""

from .discovery import (
    hand_back,
    is_covered,
    is_wrapped,
    listen,
    may_leave_out,
    not_synced,
    note_step,
    obstacle,
    replicas,
    trains_locally,
    when_freed,
    wrappers_made,
)
from .forward import watch, watch_outputs
from .in_script import ScriptWrappers
from .intents import Intents
from .join import FollowHook, divides_by_all, is_joining, make_joinable, notify_join
from .overwritten import OverwrittenWeights
from .wrapper import Takeover

__all__ = [
    "FollowHook",
    "Intents",
    "OverwrittenWeights",
    "ScriptWrappers",
    "Takeover",
    "divides_by_all",
    "hand_back",
    "is_covered",
    "is_joining",
    "is_wrapped",
    "listen",
    "make_joinable",
    "may_leave_out",
    "not_synced",
    "note_step",
    "notify_join",
    "obstacle",
    "replicas",
    "trains_locally",
    "watch",
    "watch_outputs",
    "when_freed",
    "wrappers_made",
]
