"""Notices weights and gradients that the loop has written differently on different ranks.

At every step, parameters whose version counter has moved are compared by checksum. Now and then an
*audit* compares all weights, since ``.data`` has a counter of its own, and the norms of all
gradients. On an accelerator the host does not wait for a result: the device writes it to pinned
memory, where a later step finds it. Nothing but the moment of a warning depends on when that is.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..comm.channel import Channel
from ..layout.parameters import Parameters

_BITS = 1 << 16  # a parameter is flagged by its number modulo this
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_PENDING = -1


def is_audited(steps: int) -> bool:
    return steps % 100 == 0 or steps == 20


class Edits:
    def __init__(self, params: Parameters, channel: Channel) -> None:
        self._params, self._channel = params, channel
        self._versions = [-1] * len(params)
        self._verdicts: deque[tuple[str, Callable[[int], str], Tensor]] = deque()

    def note_step(self) -> None:
        self._versions = list(map(_torch.version, self._params.tensors))

    def flags(self, audit: bool) -> bytes:
        """A bit for each parameter that has been written since the last step."""
        versions = (
            [-2] * len(self._params) if audit else list(map(_torch.version, self._params.tensors))
        )
        if versions == self._versions:
            return b""
        pairs = enumerate(zip(versions, self._versions))
        bits = sum({1 << number % _BITS for number, (now, then) in pairs if now != then})
        return bits.to_bytes(-(-bits.bit_length() // 8), "little")

    def flagged(self, flags: bytes) -> list[int]:
        bits = int.from_bytes(flags, "little")
        return [number for number in range(len(self._params)) if bits >> number % _BITS & 1]

    def compare(self, flags: bytes, wait: bool) -> None:
        """Starts comparing the flagged parameters. All ranks call this with their flags' union."""
        flagged, params = self.flagged(flags), self._params
        for device in dict.fromkeys([params.devices[number] for number in flagged]):
            numbers = [number for number in flagged if params.devices[number] == device]
            sums = torch.zeros(self._channel.size, len(numbers), dtype=torch.int64, device=device)
            sums[self._channel.rank] = torch.stack([checksum(params.locals[n]) for n in numbers])
            sums = self._channel.on(device).total(sums)
            differing = (sums != sums[0]).view(-1)
            self._await("weights", functools.partial(self._of_weights, numbers), differing, wait)

    def compare_gradients(self, wait: bool) -> None:
        """Starts comparing each gradient's norm with its mean. All ranks call this together."""
        params = self._params
        grads: dict[int, Any] = {
            n: g for n, p in enumerate(params.locals) if (g := p.grad) is not None
        }
        for device in dict.fromkeys([params.devices[number] for number in grads]):
            numbers = [number for number in grads if params.devices[number] == device]
            dense = [
                g.coalesce().values() if g.is_sparse else g for g in map(grads.__getitem__, numbers)
            ]
            mine = torch.stack([norm.double() for norm in _torch.foreach_norm(dense)])
            mean = self._channel.on(device).total(mine.clone()) / self._channel.size
            # A rank that has fetched a gradient adds up its squares in another order.
            rounding = max(1e-3, *(2 * torch.finfo(grad.dtype).eps for grad in dense))
            differing = (mine - mean).abs() > rounding * mean
            describe = functools.partial(self._of_gradients, numbers)
            self._await("gradients", describe, differing, wait)

    def differences(self) -> Iterator[tuple[str, str]]:
        """What the comparisons that have finished found, each with its topic."""
        while self._verdicts and (position := int(self._verdicts[0][2])) != _PENDING:
            topic, describe, _ = self._verdicts.popleft()
            if position:
                yield topic, describe(position - 1)

    def _await(
        self, topic: str, describe: Callable[[int], str], differing: Tensor, wait: bool
    ) -> None:
        first = torch.cat([differing.new_zeros(1), differing]).byte().argmax()  # 0 if none
        later = not (wait or first.is_cpu)
        verdict = torch.full((), _PENDING, device="cpu", pin_memory=later)
        self._verdicts.append((topic, describe, verdict.copy_(first, non_blocking=later)))

    def _of_weights(self, numbers: list[int], position: int) -> str:
        (rank, index), name = divmod(position, len(numbers)), self._channel.monitor.name
        return (
            f"{self._params.label(numbers[index])} holds other values on {name([rank])} than on "
            f"{name([0])}; load or edit weights alike on every rank, or do so before building the "
            "optimizer, which copies the first rank's"
        )

    def _of_gradients(self, numbers: list[int], position: int) -> str:
        return (
            f"the gradient of {self._params.label(numbers[position])} differs between the ranks at "
            "step(). Clip only gradients that have been averaged: those of parameters that a "
            "ShardedOptimizer holds or DistributedDataParallel covers. Edit them alike on every "
            'rank, and with grad_sync="external" average them before step()'
        )


def checksum(param: Tensor) -> Tensor:
    """Integer sums wrap around, and are the same in any order."""
    flat = param.detach().reshape(-1).contiguous()
    dtype = _INTEGERS.get(flat.element_size(), torch.int32)
    return flat.view(dtype).sum(dtype=dtype)
