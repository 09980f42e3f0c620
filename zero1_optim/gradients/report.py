"""What the ranks tell each other at the end of a round, since their graphs may differ.

Each field is written so that the bitwise union of the ranks' bytes is the joint answer: a set as a
bit for each parameter, and a count as that many ones. It rides along with a handshake.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple


class Report(NamedTuple):
    launched: int  # buckets that some rank has sent
    needed: int  # buckets up to the last that some rank has to send
    present: set[int]  # the parameters that have a gradient
    late: set[int]  # that got more after they were sent
    read: set[int]  # whole, since the last round
    stamps: list[int]  # for each bucket, when rank 0 completed it; 0 if never


class ReportFormat:
    def __init__(self, buckets: int, params: int) -> None:
        self._sizes = [-(-bits // 8) for bits in 2 * [buckets] + 3 * [params]]
        self._struct = struct.Struct(f"<{'s'.join(map(str, self._sizes))}s{buckets}I")
        self.size = self._struct.size

    def pack(self, report: Report) -> bytes:
        counts = [(1 << count) - 1 for count in (report.launched, report.needed)]
        sets = map(_to_bits, (report.present, report.late, report.read))
        fields = [n.to_bytes(size, "little") for n, size in zip((*counts, *sets), self._sizes)]
        return self._struct.pack(*fields, *report.stamps)

    def unpack(self, data: bytes) -> Report:
        fields = self._struct.unpack(data)
        launched, needed, *sets = (int.from_bytes(field, "little") for field in fields[:5])
        counts = launched.bit_length(), needed.bit_length()
        return Report._make((*counts, *map(_from_bits, sets), list(fields[5:])))


def _to_bits(members: Iterable[int]) -> int:
    return sum([1 << member for member in members])


def _from_bits(bits: int) -> set[int]:
    return {position for position, digit in enumerate(reversed(bin(bits))) if digit == "1"}
