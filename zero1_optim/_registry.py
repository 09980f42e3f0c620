"""All the state that the package keeps for a whole process.

torch's hooks and finalizers are given no optimizer, so they look here for what they belong to.
"""

import threading
import uuid
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.distributed import ProcessGroup
    from torch.utils.hooks import RemovableHandle

    from .comm.context import CommContext
    from .ddp.overwritten import OverwrittenWeights
    from .ddp.wrapper import Wrapper
    from .engine.background_save import BackgroundSave
    from .engine.engine import Engine
    from .gradients.averager import Averager
    from .gradients.backward import BackwardPass
    from .state.local_state import LocalState
    from .update.overlap.overlap import Overlap


class Registry:
    def __init__(self) -> None:
        self.token = uuid.uuid4().hex  # tells processes apart, as containers repeat their ids
        self.contexts: weakref.WeakKeyDictionary[ProcessGroup, CommContext] = (
            weakref.WeakKeyDictionary()
        )
        self.teams_lock = threading.RLock()
        self.parked_communicators: dict[str, Any] = {}
        self.exit_code: int | None = None  # of a child of multiprocessing, once it is known

        self.averagers: list[Averager] = []  # those that have hooks on parameters, oldest first
        self.backward: BackwardPass | None = None  # the pass that is running, or that raised
        self.unsent: dict[
            CommContext, tuple[BackwardPass, Any]
        ] = {}  # what a pass that raised owes the peers
        self.backward_lock = threading.RLock()  # autograd runs hooks on a thread for each device

        self.wrappers: weakref.WeakKeyDictionary[nn.Module, Wrapper] = weakref.WeakKeyDictionary()
        self.wrappers_made = 0
        self.watching: set[str] = set()  # the parts of torch that report to us by now
        self.originals: weakref.WeakSet[OverwrittenWeights] = weakref.WeakSet()
        self.modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.notes_modules = False  # as they are built
        self.collection_is_due = False  # a new optimizer may have replaced an old one

        self.unconnected: list[Engine] = []  # oldest first, which is the same on every rank
        self.connect_hook: RemovableHandle | None = None  # connects them before a forward pass

        self.joining: dict[
            CommContext, Any
        ] = {}  # those that are inside Join, each with its session
        # By id(), each hidden parameter with its data, and what waits for that.
        self.arriving: dict[int, tuple[Tensor, Tensor, Callable[[], None]]] = {}
        self.guard: Any = None  # keeps its kernels registered
        self.overlaps: weakref.WeakSet[Overlap] = weakref.WeakSet()
        self.save: BackgroundSave | None = None  # the latest, until something has waited for it
        self.state_lock = threading.RLock()  # a thread may save a state dict beside training
        self.lenders: weakref.WeakSet[LocalState] = weakref.WeakSet()  # that made a state dict
        self.subclasses: dict[tuple[type, type, bool], Any] = {}  # of ours and the user's class
        self.optimizer_packages: set[str] = set()  # whose objects may be rebuilt from saved state


registry = Registry()
