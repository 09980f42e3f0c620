"""The parameters' memory while it is being updated and shared.

Parameters keep their own storage, so saving, moving and swapping them work as ever. Large ones
are sent and received in place; small ones go through a packed buffer.
"""

import bisect
import functools
import itertools
import operator
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..layout.parameters import Layout
from ..layout.plan import Bucket
from .transport.interface import Transfer, Transport

_OFFSET = operator.attrgetter("offset")


class Gather:
    """Lives for one exchange, as the user may replace ``p.data`` before the next.

    It shares the parameters, or else the contiguous ``tensors`` that are given in their place.
    """

    def __init__(
        self, layout: Layout, staging_bytes: float, tensors: dict[int, Tensor] | None = None
    ) -> None:
        self._layout, self._params, self._staging_bytes = layout, layout.params, staging_bytes
        self._data: dict[int, Tensor] = dict(tensors or {})
        self._of_parameters = tensors is None
        self._strided: dict[int, Tensor] = {}  # these are worked on in a contiguous copy
        self._packed: dict[int, tuple[Tensor, list[Tensor]]] = {}
        self._transfers: dict[int, Transfer] = {}
        self._staged: deque[tuple[Transfer, int]] = deque()

    def all(self, params: list[int]) -> list[Tensor]:
        """Some parameters in row-major order, outside autograd."""
        known, tensors = self._data, self._params.locals
        for param in params:
            if param not in known:
                data = known[param] = tensors[param].data
                if not data.is_contiguous():
                    self._strided[param], known[param] = data, data.contiguous()
        return [known[param] for param in params]

    def packed(self, bucket: Bucket) -> Tensor:
        """A bucket of several parameters, with a copy of this rank's shard. `share` fills it."""
        if bucket.number not in self._packed:
            views = self._flat_views(bucket)
            flat = views[0].new_empty(max(bucket.numel, bucket.shard_numel * self._shards(bucket)))
            start, stop = bucket.bounds(self._layout.rank)
            if start < stop:
                first = bisect.bisect_right(bucket.spans, start, key=_OFFSET) - 1
                last = bisect.bisect_left(bucket.spans, stop, key=_OFFSET) - 1
                end = bucket.spans[last].offset + bucket.spans[last].stop
                torch.cat(views[first : last + 1], out=flat[bucket.spans[first].offset : end])
            self._packed[bucket.number] = flat, views
        return self._packed[bucket.number][0]

    def _shards(self, bucket: Bucket) -> int:
        """Room for equal shards spares a collective the copy that pads them."""
        return self._layout.plan.world_size if bucket.owner is None else 0

    def share(self, wave: Sequence[Bucket], transport: Transport) -> None:
        """Starts sending this rank's shards of some buckets, and receiving the others.

        Messages leave in the buckets' order, so ranks need not cut their waves alike.
        """
        for packed, buckets in itertools.groupby(wave, lambda bucket: len(bucket.spans) > 1):
            if packed or not transport.gathers_waves:
                for bucket in buckets:
                    self._stage(bucket, transport)
            else:
                in_place = [(bucket, self._slice(bucket)) for bucket in buckets]
                transfer = transport.all_gather(in_place)
                self._transfers.update((bucket.number, transfer) for bucket, _ in in_place)

    def share_all(self, written: list[bool], on: Callable[[torch.device], Transport]) -> None:
        """Shares the buckets of some parameters, and waits for them."""
        for bucket in self._layout.plan.buckets:
            if any(written[span.param] for span in bucket.spans):
                self.share([bucket], on(self._layout.device(bucket)))
        self.finish_all()

    def _slice(self, bucket: Bucket) -> Tensor:
        span = bucket.spans[0]
        return self.all([span.param])[0].view(-1)[span.start : span.stop]

    def _stage(self, bucket: Bucket, transport: Transport) -> None:
        """Shares a bucket that may take memory of its own, of which only so much is under way."""
        if len(bucket.spans) == 1:
            flat = self._slice(bucket)
            transfer = transport.all_gather([(bucket, flat)])
        else:
            self.packed(bucket)
            flat, views = self._packed.pop(bucket.number)
            unpack = functools.partial(_unpack, flat, bucket, views)
            transfer = transport.all_gather([(bucket, flat)], unpack).hand_over()
        self._transfers[bucket.number] = transfer
        self._staged.append((transfer, flat.nbytes))
        while len(self._staged) > 2 and sum(n for _, n in self._staged) > self._staging_bytes:
            self._staged.popleft()[0].finish()

    def arriving(self) -> list[int]:
        """The parameters under way, which from now on land by themselves."""
        buckets = self._layout.plan.buckets
        for transfer in self._transfers.values():
            transfer.hand_over()
        return list({span.param: None for n in self._transfers for span in buckets[n].spans})

    def finish(self, param: int) -> None:
        """Waits until one parameter is current."""
        for bucket, _ in self._layout.plan.spans[param]:
            if bucket.number in self._transfers:
                self._transfers[bucket.number].finish()
        if param in self._strided:
            self._strided.pop(param).copy_(self._data[param])

    def finish_all(self) -> None:
        handed = [transfer.hand_over() for transfer in self._transfers.values()]
        for transfer in reversed(handed):  # who waits for the last is woken only once
            transfer.finish()
        for param in list(self._strided):
            self.finish(param)

    def _flat_views(self, bucket: Bucket) -> list[Tensor]:
        if not self._of_parameters:
            return [self._data[span.param].view(-1) for span in bucket.spans]
        tensors = [self._params.locals[span.param] for span in bucket.spans]
        contiguous = all(map(Tensor.is_contiguous, tensors))
        addresses = list(map(Tensor.data_ptr, tensors))
        known, views = self._layout.flat_views.get(bucket.number, ([], []))
        if not contiguous or addresses != known:
            views = [data.view(-1) for data in self.all([span.param for span in bucket.spans])]
            # Making views costs as much as copying small tensors. But kept views would pin an
            # accelerator's memory after the model has been moved off it.
            if contiguous and tensors[0].is_cpu:
                self._layout.flat_views[bucket.number] = addresses, views
        return views


def _unpack(flat: Tensor, bucket: Bucket, views: list[Tensor]) -> None:
    sizes = [span.stop for span in bucket.spans]
    torch.split_with_sizes_copy(flat[: bucket.numel], sizes, out=views)
