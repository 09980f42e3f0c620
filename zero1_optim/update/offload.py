"""``offload_state=True``: the state lives in pinned host memory, and visits the device in a step.

The class runs where and as it would without offload, on a chunk of proxies at a time. Scalars, such
as step counts, stay wherever the class keeps them. A step costs the time that the rank's state
takes to cross the link, and the device holds four chunks of it at most.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..comm.all_gather import Gather
from ..gradients.step_gradients import StepGradients
from ..layout.options import Options
from ..layout.parameters import Layout, Parameters
from ..layout.plan import Bucket, part_numel
from .chunked_step import chunk_by_chunk
from .copy_pipeline import CopyPipeline, chunk_numel, in_chunks, pinned
from .elementwise import Elementwise
from .masters import MASTER
from .proxies import ProxyParam
from .updater import Updater
from .values import State, map_value
from .whole_shard import WholeShard


def is_offloaded(options: Options, params: Parameters) -> bool:
    return any(options.state_device(device) != device for device in set(params.devices))


def _travels(tensor: Tensor) -> bool:
    return tensor.dim() > 0 and tensor.layout is torch.strided


class _Streaming(Updater):
    """Lends the class device copies of the state. Proxies on the CPU need none."""

    def __init__(self, layout: Layout, *args: Any) -> None:
        self._pipeline = CopyPipeline()
        self._visiting: dict[ProxyParam, State] = {}
        self._homes: dict[ProxyParam, dict[int, tuple[Tensor, Tensor]]] = {}  # by the copy's id()
        own = sum(map(part_numel, layout.parts.values()))
        self._chunk_numel = chunk_numel(own, layout.bucket_bytes)
        super().__init__(layout, *args)
        self._bring_state_home()

    def _longest_slice(self, param: int) -> int | None:
        divisible = self.inner_class.elementwise or param in self._layout.plan.divisible
        if divisible and not self._params.locals[param].is_cpu:
            return self._chunk_numel
        return super()._longest_slice(param)

    def _bring_state_home(self) -> None:
        """What was loaded, or assigned by the loop, is not pinned yet."""
        for param in self._layout.parts:
            outer = self._params.tensors[param]
            entry = {} if outer.is_cpu else self._state.get(outer, {})
            for key, value in entry.items():
                if type(value) is not Tensor or not value.dim():
                    continue
                if value.is_sparse and self._longest_slice(param):
                    value = entry[key] = value.to_dense()
                if _travels(value) and not (value.is_cpu and value.is_pinned()):
                    home = pinned(value.shape, value.dtype).copy_(value)
                    if value.is_cpu:
                        value.data = home  # the same tensor, or it would count as replaced
                    else:
                        entry[key] = home

    def _streamed(self, chunks: list[list[ProxyParam]]) -> contextlib.closing[Any]:
        self._bring_state_home()
        self._visiting, self._homes = {}, {}  # of a step that raised
        return contextlib.closing(self._pipeline.carry(chunks, self._fetch))  # type: ignore[type-var]

    def _chunks(self, proxies: Iterable[ProxyParam]) -> list[list[ProxyParam]]:
        return in_chunks(proxies, lambda proxy: proxy.tensor.numel(), self._chunk_numel)

    def _fetch(self, proxies: list[ProxyParam]) -> None:
        for proxy in proxies:
            if not proxy.outer.is_cpu:
                self._visiting[proxy] = self._uploaded(proxy)

    def _uploaded(self, proxy: ProxyParam) -> State:
        homes, copies = self._homes.setdefault(proxy, {}), dict[int, Tensor]()

        def upload(home: Tensor) -> Tensor:
            if not (_travels(home) and home.is_cpu):
                return home
            if id(home) not in copies:
                copy = copies[id(home)] = self._pipeline.upload(home, proxy.outer.device)
                homes[id(copy)] = copy, home
            return copies[id(home)]

        # Every slice starts from the state as it was before this step.
        before = self._before.setdefault(proxy.piece.param, dict(self._state.get(proxy.outer, {})))
        entry = before if proxy.whole else {key: proxy.borrow(v) for key, v in before.items()}
        return {key: map_value(value, upload) for key, value in entry.items()}

    def _lend_all(self, proxies: list[ProxyParam]) -> dict[ProxyParam, State]:
        for proxy in proxies:
            entry = {k: v for k, v in self._visiting.get(proxy, {}).items() if k != MASTER}
            if entry:
                self.inner.state[proxy.tensor] = entry
        return super()._lend_all([proxy for proxy in proxies if proxy.outer.is_cpu])

    def _master(self, proxy: ProxyParam) -> tuple[Tensor, bool]:
        if proxy.outer.is_cpu:
            return super()._master(proxy)
        entry = self._visiting[proxy]
        existed = MASTER in entry
        if not existed:
            entry[MASTER] = proxy.placeholder.new_empty(proxy.placeholder.shape)
        return entry[MASTER], existed

    def _collect_all(self, proxies: list[ProxyParam], lent: dict[ProxyParam, State]) -> None:
        super()._collect_all(proxies, lent)
        for proxy in proxies:
            if not proxy.outer.is_cpu:
                masters = {k: v for k, v in self._visiting.pop(proxy).items() if k == MASTER}
                self._send_home(proxy, {**self.inner.state.get(proxy.tensor, {}), **masters})

    def _send_home(self, proxy: ProxyParam, result: State) -> None:
        homes, sent = self._homes.pop(proxy), dict[int, Tensor]()

        def download(tensor: Tensor) -> Tensor:
            if tensor.is_cpu or not _travels(tensor):
                return tensor
            if id(tensor) not in sent:
                _, home = homes.get(id(tensor), (None, None))
                fits = home is not None and (home.shape, home.dtype) == (tensor.shape, tensor.dtype)
                if not (home is not None and fits and home.is_pinned()):  # a loaded one is not
                    home = pinned(tensor.shape, tensor.dtype)
                sent[id(tensor)] = self._pipeline.download(home, tensor.detach())
            return sent[id(tensor)]

        if proxy.whole:
            if result or proxy.outer in self._state:
                self._state[proxy.outer] = {k: map_value(v, download) for k, v in result.items()}
            return
        for key, value in result.items():
            entry = self._state[proxy.outer]
            if not (isinstance(value, Tensor) and value.shape == proxy.tensor.shape):
                entry[key] = value
                continue
            if not isinstance(entry.get(key), Tensor):
                entry[key] = pinned(self._layout.part_shape(proxy.piece.param), value.dtype)
            self._pipeline.download(proxy.cut(entry[key]), value)


class OffloadedElementwise(_Streaming, Elementwise):
    def update_all(
        self, waves: Iterable[list[Bucket]], source: StepGradients, gather: Gather
    ) -> Iterator[list[Bucket]]:
        buckets = [bucket for wave in waves for bucket in wave]
        due: dict[ProxyParam, int] = {}  # the first bucket that waits for each proxy
        for index, bucket in enumerate(buckets):
            for proxy in self._by_bucket.get(bucket.number, ()):
                if source.stepping[proxy.piece.param] and not proxy.outer.is_cpu:
                    due.setdefault(proxy, index)
        chunks, sent = self._chunks(due), 0
        ends = [due[chunk[0]] for chunk in chunks[1:]] + [len(buckets)]
        with self._streamed(chunks) as arriving:
            for chunk, end in zip(arriving, ends):
                self._update_proxies(chunk, source, gather)
                if ready := buckets[sent:end]:
                    self.update(ready, source, gather)  # the proxies on the CPU
                    yield ready
                sent = end
        if ready := buckets[sent:]:
            self.update(ready, source, gather)
            yield ready


class OffloadedWholeShard(_Streaming, WholeShard):
    """A class that cannot take its step in chunks has all of the rank's state on the device."""

    def _run_shard(
        self,
        action: Callable[[], Any],
        updated: list[bool],
        source: StepGradients,
        gather: Gather,
        is_step: bool,
    ) -> Any:
        if not (is_step and self._may_step_in_chunks()):
            with self._streamed([self._proxies]) as arriving:
                results = [
                    self._run_proxies(proxies, action, updated, source, gather)
                    for proxies in arriving
                ]
            return results[0]
        active = [proxy for proxy in self._proxies if updated[proxy.piece.param]]
        chunks = self._chunks(active) or [[]]
        own = self._params.left_out()
        tensors = [[p.tensor for p in chunk] + own * (chunk is chunks[0]) for chunk in chunks]
        positions = [list(each) for each in self._positions]
        narrowing: Any = chunk_by_chunk(self.inner.param_groups, tensors)
        try:
            with self._streamed(chunks) as arriving, contextlib.closing(narrowing):
                for chunk, kept in zip(arriving, narrowing, strict=True):
                    for now, whole, places in zip(self._positions, positions, kept):
                        now[:] = [whole[at] for at in places]
                    self._run_proxies(chunk, action, updated, source, gather)
        finally:
            for now, whole in zip(self._positions, positions):
                now[:] = whole
        return None

    def _may_step_in_chunks(self) -> bool:
        groups = self._params.groups
        pairs = zip(groups, self._positions)
        lists = any(self.inner_class.cut_lists(group, at) for group, at in pairs)
        return not (lists or self.keywords) and self.inner_class.steps_in_chunks(groups)
