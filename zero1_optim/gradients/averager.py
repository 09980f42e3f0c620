"""Decides, for each backward pass, who averages which of an optimizer's gradients."""

import contextlib
import enum
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import _torch
from .._registry import registry
from ..comm.monitor import name_ranks
from ..ddp import discovery
from ..ddp.wrapper import Intent, Wrapper, withheld
from ..layout.dtensors import local
from ..layout.options import Options
from ..layout.parameters import Parameters, listed
from . import claims
from .backward import BackwardPass
from .hooks import Hooks, watched
from .reductions import AllReduce, ReduceScatter
from .round import Reducer, Round, finish
from .schedule import Schedule
from .stand_in import ShardedGradient, aten, make_plain, plain, shortcut, unfetched
from .store import UNFINISHED
from .tied_embeddings import TiedEmbeddings


class Owner(Protocol):
    """The engine, as its averager sees it."""

    @property
    def params(self) -> Parameters: ...

    def has_peers(self) -> bool: ...

    def prepare(self) -> None: ...

    def notify_join(self) -> None: ...

    def let_go(self) -> None: ...

    def retire(self, keep_gradients: bool = False) -> None: ...


class Phase(enum.Enum):
    IDLE = enum.auto()  # no backward pass has reached the parameters
    LOCAL = enum.auto()  # one is running, and we send nothing: no_sync(), or DDP averages
    REDUCING = enum.auto()  # one is running, and `Averager.round` sends its buckets
    REDUCED = enum.auto()  # its averages are in p.grad
    FAILED = enum.auto()  # it raised, and gradients that had been sent are gone


class Origin(enum.Enum):
    """What backward passes have left in a parameter's gradient since the last step."""

    LOCAL = enum.auto()
    AVERAGED = enum.auto()


class Unaveraged(enum.IntFlag):
    """What step() may find in ``p.grad``."""

    ASSIGNED = enum.auto()  # by the loop, which has no wrapper, and so no other way to average it
    LOCAL = enum.auto()  # what DDP would leave as it is on each rank


class Averager:
    def __init__(self, owner: Owner, options: Options) -> None:
        self.owner, self.options = owner, options
        self.hooks = Hooks(self)
        self.phase = Phase.IDLE
        self.origins: dict[int, Origin] = {}  # by id()
        self.reducer: Reducer | None = None
        self.no_sync = 0
        self.all_reduces = options.grad_sync == "all_reduce"
        self.takes_over = options.grad_sync != "external"  # from a wrapper
        self.dropped = self.dropped_everywhere = False
        self.resigned = False  # it leaves all to DDP, as soon as no pass counts on it
        self.stepped_early = False  # in a backward pass that has not ended yet
        self._has_averaged = False
        self._tied = TiedEmbeddings()
        # Of the running pass.
        self.backward: BackwardPass | None = None
        self.round: Round | None = None
        self._wrappers: list[tuple[Wrapper, Intent]] = []
        self.touched: set[int] = set()

    @property
    def params(self) -> Parameters:
        return self.owner.params

    def offered(self) -> set[int]:
        """The parameters, by id(), that it would average in a wrapper's place."""
        held = map(id, listed(self.params.groups)) if self.takes_over else ()
        return self.hooks.params.keys() & held

    # Hooks.

    @_torch.never_compile_callback
    def before_accumulate(self, param: Tensor, gradients: Any) -> None:
        if self.backward is None or self.backward.callback() is None:
            self._join_pass(param)
        holder = local(param)
        grad = holder.grad
        if type(grad) is ShardedGradient:  # the round has noted its share; autograd starts anew
            holder.grad = None if grad.gradient.unfinished else plain(grad)
            if self.round is not None:
                self.round.note_if_late(self.round.params.numbers.get(id(param), -1))

    @_torch.never_compile_callback
    def after_accumulate(self, param: Tensor) -> None:
        if self.backward is None or self.backward.callback() is None:
            if not self.owner.has_peers():
                return
            self._join_pass(param)
        key, round_ = id(param), self.round
        self.touched.add(key)
        if round_ is None:
            return
        missing = round_.countdown.get(key)
        if missing and len(missing) > 1:
            return missing.discard(key)
        with registry.backward_lock:
            try:
                round_.arrive(round_.params.numbers.get(key, -1), param)
            except torch.OutOfMemoryError:
                raise  # a bucket is allocated before it is sent, so training can go on
            except BaseException:
                with round_.channel.propagating_errors("a backward pass"):
                    raise

    @_torch.never_compile  # compiled autograd inlines the hooks
    def _join_pass(self, param: Tensor) -> None:
        with registry.backward_lock:
            if self.backward is None or self.backward.callback() is None:
                self._begin(param)
            self.touched.add(id(param))

    # A backward pass.

    def _begin(self, first: Tensor) -> None:
        backward = BackwardPass.running()
        self.check_finished()
        self.backward, self.phase = backward, Phase.LOCAL
        backward.participants.append(self)
        self._tied.begin(self.hooks.params, self.hooks)
        if self.reducer is None and not self.no_sync:
            self.owner.prepare()
        self._wrappers = discovery.intents(self.hooks.params)
        intents = {intent for _, intent in self._wrappers}
        ours, held = self._divide(self._wrappers)
        if ours and _torch.in_compiled_autograd():
            raise RuntimeError(
                "compiled autograd does not tell when backward ends, so ShardedOptimizer cannot "
                "average the gradients. Switch off torch._dynamo.config.compiled_autograd, or let "
                'DistributedDataParallel average them and pass grad_sync="external"'
            )
        make_plain([p for key, p in self.hooks.params.items() if key not in ours or key in held])
        if not ours and Intent.DDP not in intents:
            return
        if not ours and self.reducer is not None:
            context = self.reducer.channel.context
            if context not in registry.joining and not any(
                member.averager.would_average() for member in context.members.copy().values()
            ):
                # DDP averages all, and a rank that misses our parameters would come to no meeting.
                return self._check_wrappers(context.monitor.ranks)
        self.owner.prepare()
        if self.reducer is None:
            return
        context = self.reducer.channel.context
        self._check_wrappers(context.monitor.ranks)
        self.owner.notify_join()
        ours, held = self._divide(self._wrappers)  # of what may be a new layout
        if ours:
            if not self._has_averaged and watched([self.hooks.params[key] for key in ours]):
                held = ours  # such a hook may call step(), which must find them
            self._has_averaged = True
            # Under create_graph the loop may differentiate them.
            self.round = self._open(ours, held, whole=torch.is_grad_enabled())
            self.phase = Phase.REDUCING
            pairs = zip(self.params.tensors, self.params.locals)
            carried = [p for p, holder in pairs if type(holder.grad) is ShardedGradient]
            self.hooks.add_before([p for p in carried if id(p) in self.hooks.params])
        number = self.params.numbers.get(id(first), -1)
        backward.announce(context, self.reducer.number, self, number)

    def forecast(self) -> tuple[Reducer | None, bytes]:
        """On an accelerator, which of the parameters that we will average this pass reaches."""
        if self.reducer is None or self.params.on_cpu:
            return None, b""
        ours, _ = self._divide(discovery.intents(self.hooks.params))
        keys = [key for key in self.params.numbers if key in ours]
        return (self.reducer, self.hooks.reached(keys)) if keys else (None, b"")

    def would_average(self) -> bool:
        return bool(self._divide(discovery.intents(self.hooks.params))[0])

    def _divide(self, wrappers: list[tuple[Wrapper, Intent]]) -> tuple[set[int], set[int]]:
        """The parameters that we average in this pass, and those of them that DDP may write to."""
        intents = {intent for _, intent in wrappers} - {Intent.BARE}
        if self.no_sync or self.options.grad_sync == "external" or intents == {Intent.LOCAL}:
            return set(), set()
        ours = self.hooks.params.keys() - withheld(wrappers)
        # DDP may average these, and averaging again after it is harmless.
        held = set().union(*(w.covered for w, i in wrappers if i is Intent.AGAIN and w.has_buckets))
        params = self.hooks.params
        if not any(params[key].requires_grad for key in ours):
            return set(), set()
        return ours, held & ours

    def _open(
        self, ours: set[int], held: set[int], following: bool = False, whole: bool = False
    ) -> Round:
        assert self.reducer is not None
        numbers = self.params.numbers
        self.reducer.store.in_ddps_place = bool(discovery.wrappers(numbers))
        kind = AllReduce if self.all_reduces or whole else ReduceScatter
        return kind(self.reducer, {numbers[k] for k in ours}, {numbers[k] for k in held}, following)

    def note_undefined(self) -> None:
        """DDP leaves zeros where autograd brought nothing, unless it looks for unused ones."""
        for wrapper, intent in self._wrappers:
            looks = getattr(wrapper.ddp(), "find_unused_parameters", True)
            if self.round is not None and intent is Intent.TAKEN and not looks:
                params, numbers = self.round.params, self.round.ours - self.round.present
                for number in numbers:
                    key, holder = id(params.tensors[number]), params.locals[number]
                    if key in self.touched and key in wrapper.covered and holder.grad is None:
                        holder.grad = torch.zeros_like(holder)
                        self.round.present.add(number)

    def finish_round(self) -> None:
        """Averages outside a backward pass. All ranks call this together."""
        with self.ending_round() as round_:
            round_.divide_by_all = False  # DDP would not scale these for ranks that have joined
            finish([round_])

    @contextlib.contextmanager
    def ending_round(self) -> Iterator[Round]:
        """The round to finish: this pass's, or one that this rank's own pass had no share in."""
        assert self.reducer is not None
        round_, self.round = self.round, None
        if round_ is None:
            following = self.reducer.channel.following
            ours = set() if following else set(self.hooks.params)
            if registry.backward is not None:
                ours -= withheld(discovery.intents(ours))
            round_ = self._open(ours, set(), following)
            round_.start(Schedule())
        round_.is_last = self.dropped_everywhere
        yield round_
        self._note(self.touched, Origin.LOCAL)
        self._note(map(id, map(round_.params.tensors.__getitem__, round_.ours)), Origin.AVERAGED)
        if self.backward is not None:
            self.phase = Phase.REDUCED

    def backward_ended(self) -> None:
        self._tied.end()
        self.hooks.end_pass()
        if self.phase is not Phase.REDUCED:
            self._note(self.touched, Origin.LOCAL)
        self._note_what_ddp_averaged(self.reached_wrappers())
        self.phase = Phase.FAILED if self.phase is Phase.REDUCING else Phase.IDLE
        if self.round is not None:
            self.round.reducer.broken = self.round
        self.backward, self.round, self._wrappers, self.touched = None, None, [], set()
        self.stepped_early = False
        claims.sweep()

    def reached_wrappers(self) -> list[tuple[Wrapper, Intent]]:
        return [pair for pair in self._wrappers if pair[0].holds_any(self.touched)]

    def is_left_behind(self, backward: BackwardPass) -> bool:
        """Whether a pass that misses our parameters must average what no_sync() left in them.

        DDP does so for all that it covers. Clipping may come next, so step() would be too late.
        """
        if self.backward is not None or Origin.LOCAL not in self.origins.values():
            return False
        wrappers = discovery.intents(params := self.hooks.params)
        reached = [pair for pair in wrappers if pair[0] in backward.reached_wrappers()]
        self._note_what_ddp_averaged(reached)
        if self.no_sync or self.options.grad_sync == "external" or (wrappers and not reached):
            return False
        ours = params.keys() - withheld(wrappers)
        left = (key for key in ours if self.origins.get(key) is Origin.LOCAL)
        return any(local(params[key]).grad is not None for key in left)

    def _note_what_ddp_averaged(self, reached: list[tuple[Wrapper, Intent]]) -> None:
        for wrapper, intent in reached:
            if intent is Intent.DDP:
                self._note(wrapper.covered, Origin.AVERAGED)

    def _note(self, keys: Iterable[int], origin: Origin) -> None:
        self.origins.update(dict.fromkeys(keys, origin))

    @property
    def broken(self) -> bool:
        """Whether the round of a pass that raised has yet to be drained."""
        return self.reducer is not None and self.reducer.broken is not None

    def broken_round(self) -> Round:
        """The round of a pass that raised, or an empty one if that pass did not get this far."""
        assert self.reducer is not None
        if self.reducer.broken is None:
            self.reducer.broken = self._open(set(), set())
            self.reducer.broken.start(Schedule())
        return self.reducer.broken

    def check_finished(self) -> None:
        """Gradients that had left when backward raised are gone, so the user must zero them."""
        if self.phase is Phase.FAILED:
            for number, param in enumerate(self.params.locals):
                gradient = unfetched(param.grad)
                if gradient is not None and gradient.unfinished:
                    raise RuntimeError(f"the gradient of {self.params.label(number)} {UNFINISHED}")
            self.phase = Phase.IDLE

    def _check_wrappers(self, ranks: list[int]) -> None:
        params = self.params
        external = self.options.grad_sync == "external"
        for wrapper, _ in self._wrappers:
            theirs, ours = set(wrapper.ranks), set(ranks)
            fits = theirs == ours or (external and theirs > ours)
            if not (fits or wrapper.covered.isdisjoint(params.numbers)):
                raise ValueError(
                    f"DistributedDataParallel averages over {name_ranks(wrapper.ranks)} but the "
                    f"optimizer is sharded over {name_ranks(ranks)}; give both the same "
                    'process_group, or pass grad_sync="external" to shard within part of DDP\'s'
                )

    # A step.

    def unaveraged(self, grads: list[Tensor | None]) -> Unaveraged:
        wrappers = discovery.wrappers(self.params.numbers)
        if any(_torch.ddp_trains_locally(wrapper.ddp()) for wrapper in wrappers):
            return Unaveraged.LOCAL
        if self.options.grad_sync == "external" and not wrappers:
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
        if Origin.LOCAL in found or (None in found and wrappers):
            return Unaveraged.LOCAL
        return Unaveraged.ASSIGNED if None in found else Unaveraged(0)

    def note_step(self) -> None:
        self.origins.clear()
        for wrapper in discovery.wrappers(self.params.numbers):
            wrapper.note_step(self.params.numbers)
        if self.reducer is not None:
            self.reducer.reads.note_step()
            self.reducer.store.clipped_at = None

    def describe(self) -> str:
        """The mode in force."""
        if self.options.grad_sync == "external":
            return "external"
        keys, mode = self.params.numbers, "all_reduce" if self.all_reduces else "reduce_scatter"
        wrappers = [w for w in discovery.wrappers(keys) if not w.covered.isdisjoint(keys)]
        if obstacle := next(filter(None, (wrapper.obstacle() for wrapper in wrappers)), None):
            return f"external, by DistributedDataParallel, as {obstacle}"
        return mode + ", in place of DistributedDataParallel" * bool(wrappers)


@shortcut(aten.add_.Tensor, aten.add.Tensor)
def _accumulate(func: Any, grad: Tensor, addend: Any, **options: Any) -> Any:
    """Autograd is adding to a stand-in whose node has no hook: the first of a pass, or a late one.

    A lasting hook on every parameter would cost each pass, though most loops clear their gradients.
    """
    param = getattr(_torch.running_node(), "variable", None)
    averager = next((a for a in registry.averagers if id(param) in a.hooks.params), None)
    if averager is None or param is None or (holder := local(param)).grad is not grad or options:
        return NotImplemented
    with torch.set_grad_enabled(func is aten.add.Tensor):  # which autograd uses under create_graph
        averager.before_accumulate(param, None)
    total = torch.zeros_like(holder, dtype=grad.dtype) if holder.grad is None else holder.grad
    holder.grad = total = func(total, addend)
    return grad if func is aten.add_.Tensor else total
