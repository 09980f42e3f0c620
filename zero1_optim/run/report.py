"""One line for each optimizer, another if that stops being true, and ``--require``.

An unedited script cannot ask what was sharded. So the first rank prints it, and every rank appends
it to the supervisor's file, from which ``--require`` and ``compare`` judge the whole job. The sizes
in a line cost one exchange among the ranks, at the optimizer's first step.
"""

import contextlib
import os
import sys
import weakref
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ..comm.launch import read_launch
from ..engine.engine import Engine
from ..flags import with_flags
from ..layout.notice import users_frame
from ..memory.result import show_bytes
from ..optimizer import ShardedOptimizer
from .in_place import InPlace
from .startup._zero1_optim_hooks import add_note


def is_first_rank() -> bool:
    if dist.is_initialized():
        return dist.get_rank() == 0
    with contextlib.suppress(ValueError):  # the script may set the rest itself
        return read_launch(os.environ).rank == 0
    return True


def class_name(optimizer: Optimizer) -> str:
    if isinstance(optimizer, ShardedOptimizer):
        return optimizer._engine.inner_class.name
    return type(optimizer).__name__


@dataclass
class _Entry:
    place: str  # where the user's code built it
    said: str | None = None  # the reason in its last line, or "" for none


class Report:
    def __init__(self, notes: str | None, require: bool) -> None:
        self._notes, self._require = notes, require
        self._noted: set[str] = set()
        self._entries: weakref.WeakKeyDictionary[Optimizer, _Entry] = weakref.WeakKeyDictionary()

    def built(self, optimizer: Optimizer) -> None:
        if optimizer not in self._entries:
            _, frame = users_frame()
            place = f" at {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
            self._entries[optimizer] = _Entry(place)

    def check(self, optimizer: ShardedOptimizer) -> None:
        """All ranks call this, once it is sharded and after each step.

        The line waits for the first update, which is when most optimizers make their state.
        """
        engine, entry = optimizer._engine, self._entry(optimizer)
        stepper, group = engine.planner.stepper, engine.options.process_group
        if engine.unsharded:
            self.unsharded(optimizer, engine.unsharded, group)
        elif stepper is None or len(engine.channel.topology.sharing) == 1:
            self.unsharded(optimizer, _why_alone(engine), group)
        else:
            if own := sum(param.requires_grad for param in engine.params.left_out()):
                self._left(f"{self._name(optimizer)} has {_outside(own)}")
            rest = f"; it has {_outside(own)}" * bool(own)
            if stepper.steps and entry.said != rest:
                # Only of our own do we know that all ranks are here, and only the first time.
                jointly = isinstance(optimizer, InPlace) and entry.said is None
                entry.said = rest
                line = f"sharded {self._name(optimizer)} {_measure(engine, jointly)}{rest}"
                if not isinstance(optimizer, InPlace):
                    line += "; the script shards it itself, with its own options"
                add_note(self._notes, "sharded", self._name(optimizer))
                self._say(line, group)

    def unsharded(
        self, optimizer: Optimizer, reason: str, group: dist.ProcessGroup | None = None
    ) -> None:
        entry = self._entry(optimizer)
        line = f"left {self._name(optimizer)} unsharded: {with_flags(reason)}"
        if entry.said != reason:
            entry.said = reason
            self._say(line, group)
            self._left(line)

    def restart(self, optimizer: Optimizer) -> None:
        """It is about to be sharded, after a line that said otherwise."""
        if (entry := self._entry(optimizer)).said:
            entry.said = None

    def wrapper(self, optimizer: Optimizer, inner: list[Optimizer]) -> None:
        if (entry := self._entry(optimizer)).said is None:
            entry.said = ""
            names = " and ".join(map(class_name, inner))
            rest = "any state of its own stays whole"
            self._say(f"{self._name(optimizer)} passes its work to {names}; {rest}", None)

    def waiting(self, optimizer: Optimizer, reason: str) -> None:
        """For the supervisor to say, if the job ends before there is a line."""
        add_note(self._notes, "waiting", f"left {self._name(optimizer)} unsharded: {reason}")

    def _left(self, line: str) -> None:
        if line not in self._noted:
            self._noted.add(line)
            add_note(self._notes, "unsharded", line)
        if self._require:  # not an Exception, which a script might take for a bad batch
            raise SystemExit(f"zero1_optim: --require failed: {line}")

    def _entry(self, optimizer: Optimizer) -> _Entry:
        return self._entries.setdefault(optimizer, _Entry(""))

    def _name(self, optimizer: Optimizer) -> str:
        return class_name(optimizer) + self._entry(optimizer).place

    def _say(self, text: str, group: dist.ProcessGroup | None) -> None:
        if is_first_rank() if group is None else group.rank() == 0:
            print(f"zero1_optim: {text}", file=sys.stderr, flush=True)


def _outside(count: int) -> str:
    tensors = "1 tensor" if count == 1 else f"{count} tensors"
    return f"{tensors} outside DistributedDataParallel, whose state stays whole on every rank"


def _why_alone(engine: Engine) -> str:
    reason = "there is only one rank" if engine.connection is None else "each shard is one rank's"
    return reason + ", whose state is in host memory" * _is_offloaded(engine)


def _is_offloaded(engine: Engine) -> bool:
    return engine.options.offload_state and not engine.params.on_cpu


def _measure(engine: Engine, jointly: bool) -> str:
    channel, parts = engine.channel, engine.local.shard.parts
    values = (v for param in engine.params.tensors for v in parts.get(param, {}).values())
    mine = sum(v.nbytes for v in values if type(v) is Tensor and not v.is_sparse)
    place = " in host memory" * _is_offloaded(engine)
    saving = f"this one keeps {show_bytes(mine)} of state{place}"
    if jointly:
        everyone = channel.all_gather(mine, "the sizes of the optimizer's state")
        held = [everyone[rank] for rank in channel.topology.sharing]
        saving = (
            f"each keeps {show_bytes(max(held))} of its {show_bytes(sum(held))} of state{place} "
            f"and saves {show_bytes(sum(held) - max(held))}"
            if any(held)
            else "it has no state to divide"
        )
    count = sum(param.numel() for param in engine.params.tensors if param.requires_grad)
    return (
        f"({count:,} parameters) over {len(channel.topology.sharing)} ranks: {saving} "
        f"(gradients: {engine.averager.describe()})"
    )
