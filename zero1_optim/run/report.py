"""The one line that rank 0 prints, and the warning about an optimizer that stays plain."""

import contextlib
import os
import sys
import warnings
import weakref
from pathlib import Path

import torch.distributed as dist

from ..comm.launch import read_launch
from ..engine.engine import Engine
from ..engine.summary import state_bytes
from ..memory.estimate import show_bytes
from .in_place import InPlace


def is_first_rank() -> bool:
    if dist.is_initialized():
        return dist.get_rank() == 0
    with contextlib.suppress(ValueError):  # the script may set the rest itself
        return read_launch(os.environ).rank == 0
    return True


class Report:
    """The line waits for the first step, which is when most optimizers make their state."""

    def __init__(self, unreported: str | None) -> None:
        self._unreported = unreported  # a file, for the process that was started first to see
        self._anything = False  # has been sharded, or said
        self._unmeasured: weakref.WeakSet[InPlace] = weakref.WeakSet()
        self._measured: list[str] = []

    def sharded(self, optimizer: InPlace) -> None:
        self._anything = True
        self._unmeasured.add(optimizer)

    def stepped(self, optimizer: InPlace) -> None:
        """All ranks call this. It waits for the other optimizers, unless one steps twice first."""
        if optimizer in self._unmeasured:
            self._unmeasured.remove(optimizer)
            self._measured.append(_measure(optimizer._engine))
            if self._unmeasured:
                return
        if self._measured:
            self._say(f"sharded {'; and '.join(self._measured)}")
            self._measured.clear()

    def stays_plain(self, name: str, reason: str, group: dist.ProcessGroup) -> None:
        if group.rank() == 0:
            warnings.warn(f"zero1_optim leaves {name} unsharded: {reason}", stacklevel=2)

    def nothing(self, reason: str) -> None:
        if not self._anything:
            self._anything = True
            self._say(f"sharded nothing so far: {reason}")

    def _say(self, text: str) -> None:
        if is_first_rank():
            print(f"zero1_optim: {text}", file=sys.stderr, flush=True)
            if self._unreported:
                Path(self._unreported).unlink(missing_ok=True)


def _measure(engine: Engine) -> str:
    held, channel = [state_bytes(engine)], engine.channel
    if channel is not None:
        everyone = channel.gate.share(held[0], "the sizes of the optimizer's state")
        held = [everyone[rank] for rank in channel.topology.sharing]
    count = sum(param.numel() for param in engine.params.tensors if param.requires_grad)
    place = " in host memory" * (engine.options.offload_state and not engine.params.on_cpu)
    saving = (
        f"each keeps {show_bytes(max(held))} of its {show_bytes(sum(held))} of state{place} and "
        f"saves {show_bytes(sum(held) - max(held))}"
    )
    return (
        f"{engine.inner_class.name} ({count:,} parameters) over {len(held)} "
        f"rank{'s' * (len(held) > 1)}: {saving if any(held) else 'it has no state to divide'} "
        f"(grad_sync: {engine.averager.describe()})"
    )
