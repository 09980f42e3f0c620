"""The gate: ranks meet before each joint operation, and compare what they are about to do.

Messages pair up by position, so ranks that disagree would hang or mix unrelated data. A meeting
has one size whatever it is for, so it always pairs up. Exchanges of other sizes (`union`, `total`,
`share`) are safe only after one.
"""

import enum
import hashlib
import json
import struct
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .link import GATE_TAG, Link, Worker, host_bytes, to_bytes, to_tensor
from .watch import BYSTANDER_SECONDS, Status, Watch

SLOTS = 256  # members are flagged by their number modulo this


class Point(enum.Enum):
    """Where ranks meet."""

    BUILD = "the construction of an optimizer"
    BACKWARD = "a backward pass"
    BACKWARD_END = "the end of a backward pass"
    STEP = "step()"
    REPAIR = "the first backward pass or step() after a change"
    ADD_GROUP = "add_param_group()"
    LOAD_STATE = "load_state_dict()"
    SAVE_CHECKPOINT = "save_checkpoint()"
    LOAD_CHECKPOINT = "load_checkpoint()"
    JOIN_END = "the end of Join"
    CLOSE = "close()"
    EXIT = "the exit of the process"


class Meeting(NamedTuple):
    point: Point
    member: int
    flags: int  # the union over the ranks
    agreed: tuple[bool, ...]  # for each digest, whether all ranks gave the same
    followers: bool  # whether some rank has run out of inputs under Join


class Ticket(NamedTuple):
    """A meeting that this rank has entered."""

    point: Point | None
    member: int
    header: bytes
    future: "Future[bytes]"


_POINTS = list(Point)
_CLAIM = struct.Struct("<BIQQ")  # the point, the member and two digests
_MASK = SLOTS // 8


def digest(value: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest(), "little")


class Gate:
    def __init__(self, link: Link, watch: Watch, repair: Callable[[int], None]) -> None:
        self.steps = 0  # for messages only
        self.worker = Worker("gate")
        self._link, self._watch, self._repair = link, watch, repair

    def meet(
        self,
        point: Point | None,
        member: int = 0,
        flags: int = 0,
        digests: tuple[int, int] = (0, 0),
    ) -> Meeting:
        """Waits for all ranks. A point of None follows whatever the others do."""
        meeting = self.leave(self.enter(point, member, flags, digests))
        assert meeting is not None
        return meeting

    def enter(
        self,
        point: Point | None,
        member: int = 0,
        flags: int = 0,
        digests: tuple[int, int] = (0, 0),
    ) -> Ticket:
        # Each claim travels with its complement: a bit set in both unions is a disagreement.
        claim = bytes(2 * _CLAIM.size)
        if point is not None:
            claim = _CLAIM.pack(_POINTS.index(point), member, *digests)
            claim += bytes(byte ^ 0xFF for byte in claim)
        header = claim + flags.to_bytes(_MASK, "little") + bytes(_MASK) + bytes([point is None])
        return self._post(point, member, header)

    def leave(
        self, ticket: Ticket, give_up: Callable[[Status], bool] | None = None
    ) -> Meeting | None:
        """Waits for a meeting to complete. Raises if the ranks came for different things."""
        while True:
            awaited = ticket.point.value if ticket.point else "Join"
            header = self._wait(ticket.future, awaited, give_up)
            if header is None:
                return None
            self._watch.passed_gate()
            repairs = int.from_bytes(header[-1 - _MASK : -1], "little")
            if not repairs:
                return self._read(ticket, header)
            self._repair(repairs)
            if ticket.point is Point.REPAIR:
                return Meeting(Point.REPAIR, ticket.member, 0, (), False)
            ticket = self._post(ticket.point, ticket.member, ticket.header)

    def request_repair(self, member: int) -> None:
        """Has all ranks repair a member, at whichever meeting each comes to next.

        A rank whose backward never reaches that optimizer could not know of the need.
        """
        wish = (1 << member % SLOTS).to_bytes(_MASK, "little")
        self.leave(self._post(Point.REPAIR, member, bytes(2 * _CLAIM.size + _MASK) + wish + b"\0"))

    def union(self, data: bytes, awaited: str) -> bytes:
        return self._wait(self.worker.submit(self._union, data), awaited)

    def total(self, tensor: Tensor, awaited: str) -> Tensor:
        future = self.worker.submit(self._link.combine, GATE_TAG, tensor, torch.add)
        return self._wait(future, awaited)

    def share(self, value: Any, awaited: str) -> list[Any]:
        """Every rank's JSON value. Costs a message for each peer, so it is not for every step."""
        return self._wait(self.worker.submit(self._share, json.dumps(value).encode()), awaited)

    def same(self, value: Any, awaited: str) -> bool:
        mine = digest(value)
        both = self.union(struct.pack("<QQ", mine, mine ^ (2**64 - 1)), awaited)
        ones, zeros = struct.unpack("<QQ", both)
        return not ones & zeros

    def first_problem(self, problem: str | None, awaited: str) -> tuple[int, str] | None:
        """The lowest rank that has a problem, with its words, so that all can refuse together."""
        if not any(self.union(bytes([problem is not None]), awaited)):
            return None
        return next((r, p) for r, p in enumerate(self.share(problem, awaited)) if p is not None)

    def _post(self, point: Point | None, member: int, header: bytes) -> Ticket:
        self._watch.check()
        return Ticket(point, member, header, self.worker.submit(self._union, header))

    def _wait(
        self, future: "Future[Any]", awaited: str, give_up: Callable[[Status], bool] | None = None
    ) -> Any:
        with self._watch.together(awaited):
            return self._watch.wait(future, awaited, give_up)

    def _read(self, ticket: Ticket, header: bytes) -> Meeting:
        ones, zeros = _CLAIM.unpack_from(header), _CLAIM.unpack_from(header, _CLAIM.size)
        agreed = tuple(not one & zero for one, zero in zip(ones, zeros))
        if not all(agreed[:2]):
            raise self._out_of_step(ticket)
        flags = int.from_bytes(header[2 * _CLAIM.size :][:_MASK], "little")
        return Meeting(_POINTS[ones[0]], ones[1], flags, agreed[2:], bool(header[-1]))

    def _out_of_step(self, ticket: Ticket) -> RuntimeError:
        place = ticket.point.value if ticket.point else "Join, out of inputs"
        if ticket.member > 1:
            place += f" of optimizer {ticket.member}"
        places = defaultdict(list)
        for rank, theirs in enumerate(self.share(place, place)):
            places[theirs].append(rank)
        where = "; ".join(f"{self._watch.name(ranks)} in {p}" for p, ranks in places.items())
        error = self._watch.fail(
            f"the ranks are out of step after {self.steps} steps: {where}. Every rank must run the "
            "same backward passes and steps: decide to skip one on all ranks together, put a "
            "backward pass of one rank alone under no_sync(), and use Join for uneven inputs"
        )
        if Point.EXIT.value in places and ticket.point is not Point.EXIT:
            time.sleep(BYSTANDER_SECONDS)
        return error

    def _union(self, data: bytes) -> bytes:
        return to_bytes(self._link.combine(GATE_TAG, to_tensor(data), torch.bitwise_or))

    def _share(self, data: bytes) -> list[Any]:
        link = self._link
        lengths = torch.zeros(link.size, dtype=torch.int64)
        lengths[link.rank] = len(data)
        slots = [host_bytes(n) for n in link.combine(GATE_TAG, lengths, torch.add).tolist()]
        mine = slots[link.rank] = to_tensor(data)
        link.exchange(
            GATE_TAG, [(p, mine) for p in link.peers], [(p, slots[p]) for p in link.peers]
        )
        return [json.loads(to_bytes(slot)) for slot in slots]
