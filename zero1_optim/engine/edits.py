"""Notices weights that the loop has written differently on different ranks.

Only parameters whose version counter has moved since the last step are compared, by checksum. On an
accelerator the host does not wait for the result: the device writes it to pinned memory, where a
later step finds it. Nothing but the moment of a warning depends on when that is.
"""

from collections import deque

import torch
from torch import Tensor

from .. import _torch
from ..comm.channel import Channel
from ..layout.parameters import Parameters

_BITS = 1 << 16  # a parameter is flagged by its number modulo this
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_PENDING = -1


class Edits:
    def __init__(self, params: Parameters, channel: Channel) -> None:
        self._params, self._channel = params, channel
        self._versions = [-1] * len(params)
        self._verdicts: deque[tuple[list[int], Tensor]] = deque()

    def note_step(self) -> None:
        self._versions = list(map(_torch.version, self._params.tensors))

    def flags(self) -> bytes:
        """A bit for each parameter that has been written since the last step."""
        versions = list(map(_torch.version, self._params.tensors))
        if versions == self._versions:
            return b""
        pairs = enumerate(zip(versions, self._versions))
        bits = sum({1 << number % _BITS for number, (now, then) in pairs if now != then})
        return bits.to_bytes(-(-bits.bit_length() // 8), "little")

    def compare(self, flags: bytes, wait: bool) -> None:
        """Starts comparing the flagged parameters. All ranks call this with their flags' union."""
        bits, params = int.from_bytes(flags, "little"), self._params
        flagged = [number for number in range(len(params)) if bits >> number % _BITS & 1]
        for device in dict.fromkeys([params.devices[number] for number in flagged]):
            numbers = [number for number in flagged if params.devices[number] == device]
            sums = torch.zeros(self._channel.size, len(numbers), dtype=torch.int64, device=device)
            sums[self._channel.rank] = torch.stack([_checksum(params.tensors[n]) for n in numbers])
            sums = self._channel.on(device).total(sums)
            # Rank 0 equals itself, so the first position means that all do.
            first_difference = (sums != sums[0]).view(-1).byte().argmax()
            later = not (wait or first_difference.is_cpu)
            verdict = torch.full((), _PENDING, device="cpu", pin_memory=later)
            self._verdicts.append((numbers, verdict.copy_(first_difference, non_blocking=later)))

    def difference(self) -> str | None:
        """What the comparisons that have finished found."""
        while self._verdicts and (position := int(self._verdicts[0][1])) != _PENDING:
            numbers, _ = self._verdicts.popleft()
            if position:
                rank, index = divmod(position, len(numbers))
                name = self._channel.monitor.name
                return (
                    f"{self._params.label(numbers[index])} holds other values on {name([rank])} "
                    f"than on {name([0])}; load or edit weights alike on every rank, or do so "
                    "before building the optimizer, which copies the first rank's"
                )
        return None


def _checksum(param: Tensor) -> Tensor:
    """Integer sums wrap around, and are the same in any order."""
    flat = param.detach().reshape(-1).contiguous()
    dtype = _INTEGERS.get(flat.element_size(), torch.int32)
    return flat.view(dtype).sum(dtype=dtype)
