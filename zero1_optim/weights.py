"""The parameters' memory while it is being updated and shared.

Parameters keep their own storage, so saving, moving and swapping them work as ever. Large ones
are sent and received in place; small ones go through a packed buffer.
"""

import functools
from collections import deque
from collections.abc import Callable

from torch import Tensor

from . import _torch
from .comm.transport import Native, Pairwise, Transfer
from .parameters import Parameters
from .plan import Bucket


class Weights:
    """Lives for one exchange. Nothing is kept longer, as the user may replace ``p.data``."""

    def __init__(self, params: Parameters, staging_bytes: float) -> None:
        self._params, self._staging_bytes = params, staging_bytes
        self._data: dict[int, Tensor] = {}
        self._strided: dict[int, Tensor] = {}  # these are worked on in a contiguous copy
        self._transfers: dict[int, list[Transfer]] = {}
        self._all: list[Transfer] = []
        self._staged: deque[tuple[Transfer, int]] = deque()

    def data(self, param: int) -> Tensor:
        """The parameter in row-major order, outside autograd."""
        data = self._data.get(param)
        if data is None:
            data = self._params.tensors[param].data
            if not data.is_contiguous():
                self._strided[param], data = data, data.contiguous()
            self._data[param] = data
        return data

    def share(self, bucket: Bucket, transport: Pairwise | Native) -> None:
        """Starts sending this rank's shard of a bucket, and receiving the others."""
        blocks = [self.data(span.param) for span in bucket.spans]
        unpack: Callable[[], None]
        if len(blocks) == 1:
            flat, unpack = (
                blocks[0].view(-1)[bucket.spans[0].start : bucket.spans[0].stop],
                _nothing,
            )
        else:
            flat = _torch.flatten(blocks)
            unpack = functools.partial(_unpack, flat, blocks)
        transfer = transport.all_gather(bucket, flat, unpack)
        self._all.append(transfer)
        for span in bucket.spans:
            self._transfers.setdefault(span.param, []).append(transfer)
        if len(blocks) > 1 or isinstance(transport, Native):
            self._staged.append((transfer, flat.nbytes))
            while len(self._staged) > 2 and sum(n for _, n in self._staged) > self._staging_bytes:
                self._staged.popleft()[0].finish()

    def arriving(self) -> list[int]:
        return list(self._transfers)

    def finish(self, param: int) -> None:
        """Waits until one parameter is current."""
        for transfer in self._transfers.pop(param, ()):
            transfer.finish()
        if param in self._strided:
            self._strided.pop(param).copy_(self._data[param])

    def finish_all(self) -> None:
        for transfer in self._all:
            transfer.finish()
        self._transfers.clear()
        for param in list(self._strided):
            self.finish(param)


def _nothing() -> None:
    pass


def _unpack(flat: Tensor, blocks: list[Tensor]) -> None:
    blocks = [block for block in blocks if block.numel()]  # older torch loses the shape of these
    if blocks:
        _torch.foreach_copy_(blocks, _torch.unflatten(flat, blocks))
