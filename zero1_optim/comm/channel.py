"""The ranks that do something together, and the collectives on the host that they need for it.

The base class is a channel of one rank, so the same code serves a lone process and an optimizer
that is not sharded. A subclass that has peers need only say how to `all_gather`. Comparing a value
and raising on all ranks are built on that, once.
"""

import contextlib
import functools
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..layout.checksum import digest
from ..layout.topology import Topology
from .all_gather import Gather
from .control import Operation
from .monitor import name_ranks
from .rpc import Service

T = TypeVar("T")


class Channel:
    """Each method that takes ``awaited`` is a collective. Errors name it by that text."""

    rank, size = 0, 1
    ranks: Sequence[int] = (0,)  # each one's global rank
    topology = Topology.flat(0, 1)
    number = 0  # tells the optimizers of a process group apart
    timeout_seconds = 0.0

    def name(self, peers: Iterable[int]) -> str:
        return name_ranks(self.ranks[peer] for peer in peers)

    # What a channel with peers replaces.

    def all_gather(self, value: Any, awaited: str) -> list[Any]:
        """Every rank's JSON value. Its size grows with the ranks, so it is not for every step."""
        return [value]

    def bitwise_or(self, data: bytes, awaited: str) -> bytes:
        numbers = (int(text or "0", 16) for text in self.all_gather(data.hex(), awaited))
        return functools.reduce(operator.or_, numbers).to_bytes(len(data), "big")

    def sum(self, tensor: Tensor, awaited: str) -> Tensor:
        """Of a small tensor, on its device."""
        return tensor

    def share_weights(self, gather: Gather, written: list[bool]) -> None:
        """Gives all ranks the owners' values of some parameters, and waits for them."""
        gather.finish_all()

    def handshake(self, operation: Operation) -> None:
        """Raises unless all ranks are about to do the same. Other collectives may follow it."""

    def propagating_errors(self, doing: str) -> contextlib.AbstractContextManager[None]:
        """Marks work that the peers count on: an error here must not leave them waiting."""
        return contextlib.nullcontext()

    def serve(self, name: str, service: Service) -> None:
        """Answers the peers' `ask` on a thread of its own, until `withdraw`."""

    def withdraw(self, name: str) -> None:
        pass

    def ask(self, rank: int, name: str, awaited: str, **fields: Any) -> Any:
        raise RuntimeError(f"there is no rank {rank} to give {awaited}")

    def mark(self, devices: Iterable[torch.device]) -> None:
        """Answers may read what this thread has queued on the devices so far."""

    # What is built on those.

    def barrier(self, awaited: str) -> None:
        self.bitwise_or(b"\0", awaited)

    def anywhere(self, flags: Iterable[object], awaited: str) -> list[bool]:
        """For each flag, whether some rank has it set."""
        return list(map(bool, self.bitwise_or(bytes(map(bool, flags)), awaited)))

    def all_equal(self, value: Any, awaited: str) -> bool:
        """A bit that is set among the digests and among their complements differs."""
        mine = digest(value)
        both = self.bitwise_or(struct.pack("<QQ", mine, mine ^ (2**64 - 1)), awaited)
        ones, zeros = struct.unpack("<QQ", both)
        return not ones & zeros

    def first_problem(self, problem: str | None, awaited: str) -> tuple[int, str] | None:
        """The lowest rank that has a problem, with its words."""
        if not any(self.anywhere([problem is not None], awaited)):
            return None
        problems = enumerate(self.all_gather(problem, awaited))
        return next((rank, words) for rank, words in problems if words is not None)

    def run_on_all(self, action: Callable[[], T], awaited: str) -> T:
        """Runs an action on every rank, and raises on all of them if it raises on one."""
        try:
            result = action()
        except Exception as error:
            self.first_problem(f"{type(error).__name__}: {error}", awaited)
            raise
        if (problem := self.first_problem(None, awaited)) is not None:
            raise RuntimeError(f"{awaited} failed on {self.name(problem[:1])}: {problem[1]}")
        return result

    def run_on_first(self, action: Callable[[], object], awaited: str) -> None:
        self.run_on_all(action if self.rank == 0 else lambda: None, awaited)


ALONE = Channel()
