"""What one optimizer knows of its gradients from one backward pass to the next.

DDP averages in some passes and not in others, and a loop may assign gradients by hand. The averager
says which of its parameters are ours to average in a pass, and opens the round for them. It notes
where each gradient came from, so that ``step()`` can tell whether the ranks have the same.
"""

import enum
import threading
from collections.abc import Callable, Iterable
from typing import Protocol

from torch import Tensor

from .. import _stand_in, ddp
from ..comm.context import CommContext
from ..comm.peer_channel import PeerChannel
from ..layout.dtensors import local
from ..layout.options import Options
from ..layout.parameters import Parameters, listed
from .hooks import Hooks, Listener
from .reducer import Reducer
from .reductions import AllReduce, ReduceScatter
from .round import Round, Schedule
from .stand_in import ShardedGradient, unfetched
from .store import UNFINISHED
from .tied_embeddings import TiedEmbeddings

lock = threading.RLock()  # autograd runs hooks on a thread for each device
hooked: list["Averager"] = []  # those that have hooks on parameters, oldest first
_connected: dict[CommContext, dict[int, "Averager"]] = {}


def averagers_of(context: CommContext) -> dict[int, "Averager"]:
    """By their members' numbers, in order. A pass involves all, whichever it has gradients for."""
    return dict(sorted(_connected.get(context, {}).copy().items()))


class Owner(Protocol):
    """The optimizer, as its averager sees it."""

    @property
    def params(self) -> Parameters: ...
    def has_peers(self) -> bool: ...
    def prepare(self) -> None: ...
    def let_go(self) -> None: ...
    def retire(self, keep_gradients: bool = False) -> None: ...


class Origin(enum.Enum):
    """What backward passes have left in a parameter's gradient since the last step."""

    LOCAL = enum.auto()
    AVERAGED = enum.auto()


class Unaveraged(enum.IntFlag):
    """What step() may find in ``p.grad``."""

    ASSIGNED = enum.auto()  # by the loop, which has no wrapper, and so no other way to average it
    LOCAL = enum.auto()  # what DDP would leave as it is on each rank


class Averager:
    """Its sets of parameters hold id()s."""

    def __init__(
        self, owner: Owner, options: Options, listener: Callable[["Averager"], Listener]
    ) -> None:
        self.owner, self.options = owner, options
        self.hooks, self.tied = Hooks(listener(self)), TiedEmbeddings()
        self.origins: dict[int, Origin] = {}
        self.reducer: Reducer | None = None  # once it has peers and a layout
        self.broken: Round | None = None  # of a pass that raised, until it is drained
        self.no_sync = 0
        self.all_reduces = options.grad_sync == "all_reduce"
        self.takes_over = options.grad_sync != "external"  # from a wrapper
        self.dropped = self.dropped_everywhere = False
        self.resigned = False  # it leaves all to DDP, as soon as no pass counts on it
        self.in_pass = self.stepped_in_pass = False
        self.has_averaged = False
        self.may_have_lost_gradients = False  # to a pass that raised after it had sent some

    @property
    def params(self) -> Parameters:
        return self.owner.params

    def connect(self, channel: PeerChannel) -> None:
        _stand_in.enable(ShardedGradient)
        _connected.setdefault(channel.context, {})[channel.number] = self

    def disconnect(self, channel: PeerChannel) -> None:
        members = _connected.get(channel.context, {})
        members.pop(channel.number, None)
        if not members:
            _connected.pop(channel.context, None)

    # What there is to average.

    def offered(self) -> set[int]:
        """What it would average in a wrapper's place."""
        held = map(id, listed(self.params.groups)) if self.takes_over else ()
        return self.hooks.params.keys() & held

    def intents(self) -> ddp.Intents:
        return ddp.Intents.of(self.hooks.params)

    def to_average(self, intents: ddp.Intents) -> set[int]:
        if self.no_sync or not self.takes_over or intents.is_no_sync:
            return set()
        params = self.hooks.params
        ours = params.keys() - intents.withheld()
        return ours if any(params[key].requires_grad for key in ours) else set()

    def forecast(self) -> bytes:
        """On an accelerator, which of the parameters to average the running pass will reach."""
        if self.reducer is None or self.params.on_cpu:
            return b""
        ours = self.to_average(self.intents())
        return self.hooks.reached([key for key in self.params.numbers if key in ours])

    def is_left_behind(self, reached: ddp.Intents) -> bool:
        """Whether a pass that misses our parameters must average what no_sync() left in them.

        DDP does so for all that it covers. Clipping may come next, so step() would be too late.
        """
        if self.in_pass or Origin.LOCAL not in self.origins.values():
            return False
        intents, params = self.intents(), self.hooks.params
        reached = intents.among(reached)
        self.note(reached.averaged_by_ddp(), Origin.AVERAGED)
        if self.no_sync or not self.takes_over or (intents and not reached):
            return False
        ours = params.keys() - intents.withheld()
        left = (key for key in ours if self.origins.get(key) is Origin.LOCAL)
        return any(local(params[key]).grad is not None for key in left)

    # Rounds.

    def open_round(self, ours: set[int], held: Iterable[int] = (), whole: bool = False) -> Round:
        """DDP may still write to those that are ``held``. ``whole`` leaves plain gradients."""
        assert self.reducer is not None
        numbers = self.params.numbers
        self.reducer.store.in_ddps_place = ddp.is_wrapped(numbers)
        kind = AllReduce if self.all_reduces or whole else ReduceScatter
        round_ = kind(self.reducer, {numbers[k] for k in ours}, {numbers[k] for k in held})
        round_.divide_by_all = ddp.divides_by_all(self.reducer.channel)
        return round_

    def open_missed_round(self, in_pass: bool) -> Round:
        """A round in which this rank's own backward pass, if there is one, has had no share."""
        assert self.reducer is not None
        ours = set() if self.reducer.channel.following else set(self.hooks.params)
        if in_pass:
            ours -= ddp.Intents.of(ours).withheld()
        round_ = self.open_round(ours)
        round_.start(Schedule())
        return round_

    def broken_round(self) -> Round:
        """The round of a pass that raised, or an empty one if that pass did not get this far."""
        if self.broken is None:
            self.broken = self.open_round(set())
        if not self.broken.is_started:  # Ctrl-C may come between the opening and the start
            self.broken.start(Schedule())
        return self.broken

    def note(self, params: Iterable[int], origin: Origin) -> None:
        self.origins.update(dict.fromkeys(params, origin))

    def check_finished(self) -> None:
        """Gradients that had left when backward raised are gone, so the user must zero them."""
        if self.may_have_lost_gradients:
            for number, param in enumerate(self.params.locals):
                gradient = unfetched(param.grad)
                if gradient is not None and gradient.unfinished:
                    raise RuntimeError(f"the gradient of {self.params.label(number)} {UNFINISHED}")
            self.may_have_lost_gradients = False

    # A step.

    def unaveraged(self, grads: list[Tensor | None]) -> Unaveraged:
        wrapped = ddp.is_wrapped(self.params.numbers)
        if wrapped and ddp.trains_locally(self.params.numbers):
            return Unaveraged.LOCAL
        if not (self.takes_over or wrapped):
            return Unaveraged(0)
        swapped = self.hooks.swapped()
        if swapped is not None and self.takes_over:
            raise RuntimeError(
                f"{self.params.label(self.params.numbers[id(swapped)])} has lost its "
                "gradient hooks to torch.utils.swap_tensors; convert or load the model before "
                "building the optimizer"
            )
        origins = map(self.origins.get, self.params.numbers)
        kinds = set(zip(origins, map(type, grads)))
        found = {
            o for o, kind in kinds if kind is not type(None) and (o or kind is not ShardedGradient)
        }
        if Origin.LOCAL in found or (None in found and wrapped):
            return Unaveraged.LOCAL
        return Unaveraged.ASSIGNED if None in found else Unaveraged(0)

    def note_step(self) -> None:
        self.origins.clear()
        ddp.note_step(self.params.numbers)
        if self.reducer is not None:
            self.reducer.prefetcher.note_step()
            self.reducer.store.clipped_at = None

    def describe(self) -> str:
        """The mode in force."""
        if not self.takes_over:
            return "external"
        keys, mode = self.params.numbers, "all_reduce" if self.all_reduces else "reduce_scatter"
        if obstacle := ddp.obstacle(keys):
            return f"external, by DistributedDataParallel, as {obstacle}"
        return mode + ", in place of DistributedDataParallel" * ddp.is_covered(keys)
