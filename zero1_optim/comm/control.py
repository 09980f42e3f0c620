"""The control plane: ranks exchange a header before each collective phase, in a *handshake*.

Messages pair up by position, so ranks that disagree would hang or mix unrelated data. A header fits
one receive buffer whatever it is for, so it always pairs up, and a mismatch becomes an error that
says who is where. Exchanges of other sizes (`bitwise_or`, `sum`, `all_gather`) are safe only after
one. A handshake takes log2 N messages of some 200 bytes, and no work of the device.
"""

import enum
import itertools
import json
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .link import CONTROL_TAG, Link, Worker, host_bytes, to_bytes, to_tensor
from .monitor import BYSTANDER_SECONDS, Monitor, Status

FLAG_BITS = 256  # a member is flagged by its number modulo this; a header has two such sets
PAYLOAD_BYTES = 1 << 16  # the most that can ride along with a handshake


class Operation(enum.Enum):
    """What a handshake may precede."""

    BUILD = "the construction of an optimizer"
    BACKWARD = "a backward pass"
    BACKWARD_END = "the end of a backward pass"
    STEP = "step()"
    DDP_FORWARD = "a forward pass of DistributedDataParallel"
    REPAIR = "the first backward pass or step() after a change"
    ADD_GROUP = "add_param_group()"
    LOAD_STATE = "load_state_dict()"
    SAVE_CHECKPOINT = "save_checkpoint()"
    LOAD_CHECKPOINT = "load_checkpoint()"
    FULL_STATE = "full_state()"
    FULL_STATE_END = "the end of full_state()"
    METHOD = "a method of the optimizer's class"
    AVERAGE = "the construction of a WeightAverage"
    SWAP = "WeightAverage.swapped()"
    SWAP_END = "the end of WeightAverage.swapped()"
    JOIN_TURN = "the next iteration under Join"
    JOIN_END = "the end of Join"
    CLOSE = "close()"
    EXIT = "the exit of the process"


class Handshake(NamedTuple):
    operation: Operation
    member: int
    flags: int  # the union over the ranks
    agreed: tuple[bool, ...]  # for each digest, whether all ranks gave the same
    followers: bool  # whether some rank has run out of inputs under Join
    payload: bytes = b""  # the union over the ranks


class _Header(NamedTuple):
    """What a rank brings to a handshake, or the bitwise union of what all brought."""

    claim: bytes = b""  # the operation, the member and the digests
    complement: bytes = b""  # a bit that is set in both unions is a disagreement
    flags: bytes = b""
    repairs: bytes = b""
    follower: bool = False
    repeated: bool = False  # this handshake was interrupted by a repair
    payload: bytes = b""

    def agreed(self) -> tuple[bool, ...]:
        pairs = zip(_CLAIM.unpack(self.claim), _CLAIM.unpack(self.complement))
        return tuple([not one & zero for one, zero in pairs])


class PendingHandshake(NamedTuple):
    """A handshake that this rank has entered."""

    operation: Operation | None
    member: int
    header: _Header
    future: "Future[_Header]"

    def is_uneventful(self) -> bool:
        """Whether all came at once, with no flags and the same first digest. For worker threads."""
        union = self.future.result()
        events = any(union.flags + union.repairs) or union.follower or union.repeated
        return not events and all(union.agreed()[:3])


_OPERATIONS = list(Operation)
_DIGESTS = 5
_CLAIM = struct.Struct(f"<BI{_DIGESTS}Q")
_MASK = FLAG_BITS // 8
_HEADER = struct.Struct(f"<{_CLAIM.size}s{_CLAIM.size}s{2 * _MASK}s{_MASK}s??")
_INVERTED = bytes(range(255, -1, -1))


def flags_of(members: Iterable[int]) -> int:
    return sum({1 << member % FLAG_BITS for member in members})


class ControlPlane:
    def __init__(self, link: Link, monitor: Monitor, repair: Callable[[int], None]) -> None:
        self.steps = 0  # for messages only
        self.worker = Worker("control")
        self._link, self._monitor, self._repair = link, monitor, repair
        self._unfinished: PendingHandshake | None = None

    def handshake(
        self,
        operation: Operation | None,
        member: int = 0,
        flags: int = 0,
        digests: tuple[int, ...] = (),
        payload: bytes = b"",
    ) -> Handshake:
        """Waits for all ranks. An operation of None follows whatever the others do."""
        handshake = self.finish_handshake(
            self.start_handshake(operation, member, flags, digests, payload)
        )
        assert handshake is not None
        return handshake

    def start_handshake(
        self,
        operation: Operation | None,
        member: int = 0,
        flags: int = 0,
        digests: tuple[int, ...] = (),
        payload: bytes = b"",
    ) -> PendingHandshake:
        header = _Header(flags=flags.to_bytes(2 * _MASK, "little"), follower=True, payload=payload)
        if operation is not None:
            claim = _CLAIM.pack(
                _OPERATIONS.index(operation), member, *digests, *[0] * (_DIGESTS - len(digests))
            )
            complement = claim.translate(_INVERTED)
            header = header._replace(claim=claim, complement=complement, follower=False)
        return self._post(operation, member, header)

    def finish_handshake(
        self, pending: PendingHandshake, give_up: Callable[[Status], bool] | None = None
    ) -> Handshake | None:
        """Waits for a handshake to complete. Raises if the ranks came for different things."""
        while True:
            awaited = pending.operation.value if pending.operation else "Join"
            header = self._wait(pending.future, awaited, give_up)
            if header is None:
                return None
            self._unfinished = None
            self._monitor.note_handshake()
            repairs = int.from_bytes(header.repairs, "little")
            if not repairs:
                return self._read(pending, header)
            self._repair(repairs)
            if pending.operation is Operation.REPAIR:
                return Handshake(Operation.REPAIR, pending.member, 0, (), False)
            pending = self._post(
                pending.operation, pending.member, pending.header._replace(repeated=True)
            )

    def exit(self, give_up: Callable[[Status], bool]) -> bool:
        """The last handshake. Returns whether all ranks have come to it.

        Ctrl-C may have left one unfinished, after which the peers expect another kind of message.
        """
        unfinished = None if self._monitor.following else self._unfinished
        if unfinished and not self.finish_handshake(unfinished, give_up):
            return False
        return bool(self.finish_handshake(self.start_handshake(Operation.EXIT), give_up))

    def request_repair(self, members: Iterable[int]) -> None:
        """Has all ranks repair some members, at whichever handshake each comes to next.

        A rank whose backward never reaches such an optimizer could not know of the need.
        """
        wish = flags_of(members).to_bytes(_MASK, "little")
        self.finish_handshake(self._post(Operation.REPAIR, 0, _Header(repairs=wish)))

    def bitwise_or(self, data: bytes, awaited: str) -> bytes:
        return self._wait(self.worker.submit(self._bitwise_or, data), awaited)

    def sum(self, tensor: Tensor, awaited: str) -> Tensor:
        future = self.worker.submit(self._link.all_reduce, CONTROL_TAG, tensor, torch.add)
        return self._wait(future, awaited)

    def all_gather(self, value: Any, awaited: str) -> list[Any]:
        return self._wait(self.worker.submit(self._all_gather, json.dumps(value).encode()), awaited)

    def _post(self, operation: Operation | None, member: int, header: _Header) -> PendingHandshake:
        self._monitor.check()
        self._monitor.entered += 1
        future = self.worker.submit(self._combine, header)
        self._unfinished = PendingHandshake(operation, member, header, future)
        return self._unfinished

    def _combine(self, header: _Header) -> _Header:
        mine = _HEADER.pack(*header[:-1]) + header.payload
        union = self._link.bitwise_or(
            CONTROL_TAG, mine, host_bytes(8 + _HEADER.size + PAYLOAD_BYTES)
        )
        return _Header._make((*_HEADER.unpack_from(union), union[_HEADER.size :]))

    def _wait(
        self, future: "Future[Any]", awaited: str, give_up: Callable[[Status], bool] | None = None
    ) -> Any:
        with self._monitor.propagating_errors(awaited):
            return self._monitor.wait(future, awaited, give_up)

    def _read(self, pending: PendingHandshake, union: _Header) -> Handshake:
        agreed = union.agreed()
        if not all(agreed[:2]):
            raise self._out_of_step(pending)
        operation, member, *_ = _CLAIM.unpack(union.claim)
        flags = int.from_bytes(union.flags, "little")
        return Handshake(
            _OPERATIONS[operation], member, flags, agreed[2:], union.follower, union.payload
        )

    def _out_of_step(self, pending: PendingHandshake) -> RuntimeError:
        place = pending.operation.value if pending.operation else "Join, out of inputs"
        if pending.member > 1:
            place += f" of optimizer {pending.member}"
        places = defaultdict(list)
        for rank, theirs in enumerate(self.all_gather(place, place)):
            places[theirs].append(rank)
        where = "; ".join(f"{self._monitor.name(ranks)} in {p}" for p, ranks in places.items())
        exited = Operation.EXIT.value in places  # some crashes look like that
        error = self._monitor.fail(
            f"the ranks are out of step after {self.steps} steps: {where}. "
            + "If a rank has ended with an error, its output has the cause. " * exited
            + "Every rank must run the same backward passes and steps: decide to skip one on all "
            "ranks together, put a backward pass of one rank alone under no_sync(), and use Join "
            "for uneven inputs"
        )
        if exited and pending.operation is not Operation.EXIT:
            time.sleep(BYSTANDER_SECONDS)
        return error

    def _bitwise_or(self, data: bytes) -> bytes:
        return to_bytes(self._link.all_reduce(CONTROL_TAG, to_tensor(data), torch.bitwise_or))

    def _all_gather(self, data: bytes) -> list[Any]:
        link = self._link
        lengths = torch.zeros(link.size, dtype=torch.int64)
        lengths[link.rank] = len(data)
        ends = [0, *link.all_reduce(CONTROL_TAG, lengths, torch.add).cumsum(0).tolist()]
        joined = self._bitwise_or(
            bytes(ends[link.rank]) + data + bytes(ends[-1] - ends[link.rank + 1])
        )
        return [json.loads(joined[start:stop]) for start, stop in itertools.pairwise(ends)]
