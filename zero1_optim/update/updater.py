"""The user's optimizer, run on the pieces that this rank owns.

The state has one entry for each parameter's part. The inner optimizer borrows views of it for one
call, and keeps none.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _torch
from ..comm.all_gather import Gather
from ..comm.channel import Channel
from ..gradients.step_gradients import StepGradients
from ..layout.batches import Pairs, copy_all
from ..layout.options import Options
from ..layout.parameters import Layout, hyperparameters
from ..layout.plan import Bucket
from .coalesced import CPU_SLICE_NUMEL
from .inner.inner_class import InnerClass
from .masters import MASTER, take_up_edits
from .proxies import ProxyParam, make_proxies, own_ranges
from .values import State


class Updater:
    """A step is `begin`, then `update_all`, and then `end`."""

    def __init__(
        self,
        layout: Layout,
        inner_class: InnerClass,
        options: Options,
        state: State,
        channel: Channel,
    ) -> None:
        self.inner_class, self._channel = inner_class, channel
        self._update_dtype = options.update_dtype
        self._layout, self._params, self._state = layout, layout.params, state
        self._by_bucket: dict[int, list[ProxyParam]] = defaultdict(list)
        self._proxies: list[ProxyParam] = []
        for param in layout.parts:
            for proxy, buckets in make_proxies(layout, param, options, self._longest_slice(param)):
                self._proxies.append(proxy)
                for bucket in buckets:
                    self._by_bucket[bucket].append(proxy)
        self.inner = self._build()
        for proxy in self._proxies:
            if proxy.tensor is not proxy.outer:
                proxy.tensor.data = proxy.placeholder
        self._groups = list(self.inner.param_groups)
        self._step = _torch.optim.bare_step(self.inner)
        self.keywords: dict[str, Any] = {}  # of the running step
        self.whole_state: State = {}  # has the entries of the parameters that are left out
        self._step_count = 0
        self._before: dict[int, State] = {}
        fresh = [proxy for proxy in self._proxies if not state.get(proxy.outer)]
        for proxy in fresh:  # Adagrad makes its state in its constructor
            if self.inner.state.get(proxy.tensor):
                self._collect(proxy, {})
        self._forget_lent()

    def _build(self) -> Optimizer:
        """Makes the inner optimizer over the proxies."""
        raise NotImplementedError

    def _longest_slice(self, param: int) -> int | None:
        params = self._params
        fused = params.groups[params.group_of[param]].get("fused")  # makes one pass
        sliced = param in self._layout.plan.divisible and params.locals[param].is_cpu
        return CPU_SLICE_NUMEL if sliced and not fused else None

    def begin(self, source: StepGradients, gather: Gather) -> None:
        self._step_count += 1
        self._before = {}
        for outer, inner in zip(self._params.groups, self._groups):
            inner.update(hyperparameters(outer))

    def update_all(
        self, waves: Iterable[list[Bucket]], source: StepGradients, gather: Gather
    ) -> Iterator[list[Bucket]]:
        """Yields each wave of buckets once it may be sent."""
        for wave in waves:
            self.update(wave, source, gather)
            yield wave

    def update(self, buckets: list[Bucket], source: StepGradients, gather: Gather) -> None:
        """Brings this rank's shard of some buckets up to date, before they are sent."""

    def state_replaced(self) -> None:
        """Forgets whatever was kept of the old state."""

    def end(self) -> None:
        self._before = {}  # or it would keep alive what the loop replaces or moves

    @contextlib.contextmanager
    def _with_unsharded(self) -> Iterator[None]:
        """Lends the inner optimizer the state of the parameters that are each rank's own."""
        own, state = self._params.left_out(), self.whole_state
        self.inner.state.update({param: state[param] for param in own if param in state})
        yield
        state.update({p: self.inner.state.pop(p) for p in own if p in self.inner.state})

    def _run(
        self,
        proxies: list[ProxyParam],
        idle: list[ProxyParam],
        source: StepGradients,
        gather: Gather,
        action: Callable[[], Any],
    ) -> Any:
        """Lends proxies their weights, gradients and state for one call. Idle ones get state."""
        graded = [proxy for proxy in proxies if source.stepping[proxy.piece.param]]
        # Other classes may keep a gradient, and the next backward overwrites the shard.
        copies = not self.inner_class.elementwise or source.take_back is not None
        grads = dict(zip(graded, _gradients_of(graded, source, copies)))
        lent = self._lend_all(proxies + idle)
        for proxy in idle:
            lent.pop(proxy, None)
        targets = own_ranges(proxies, gather)
        homes = self._masters(proxies, targets)
        for proxy, home in zip(proxies, homes):
            proxy.tensor.data = home
            proxy.tensor.grad = grads.get(proxy)
        result = action()
        if source.take_back is not None:
            source.take_back([(p.piece, p.whole, grads.get(p), p.tensor.grad) for p in proxies])
        self._bring_back(proxies, homes)
        copy_all([(target, home) for target, home in zip(targets, homes) if target is not home])
        self._collect_all(proxies + idle, lent)
        for proxy in proxies:
            proxy.tensor.grad, proxy.tensor.data = None, proxy.placeholder
            proxy.updated = self._step_count
        self._forget_lent()
        return result

    def _lend_all(self, proxies: list[ProxyParam]) -> dict[ProxyParam, State]:
        # Hashing a tensor is a call in Python, so entries are looked up by id.
        entries = {id(key): entry for key, entry in self._state.items()} if proxies else {}
        lent = {}
        for proxy in proxies:
            if proxy.whole and not proxy.mastered:
                lent[proxy] = entry = entries.get(id(proxy.outer), {})
                if entry:  # a class may ask whether the parameter has an entry
                    self.inner.state[proxy.tensor] = entry
            else:
                lent[proxy] = self._lend(proxy)
        return lent

    def _collect_all(self, proxies: list[ProxyParam], lent: dict[ProxyParam, State]) -> None:
        results = {id(key): entry for key, entry in self.inner.state.items()}
        for proxy, given in lent.items():
            entry = results.get(id(proxy.tensor))
            if entry is not given and (entry or given):
                self._collect(proxy, given)

    def _bring_back(self, proxies: list[ProxyParam], homes: list[Tensor]) -> None:
        """Some classes assign to ``p.data``, and may keep the old tensor in their state."""
        pairs = zip(homes, [proxy.tensor for proxy in proxies])
        moved = [(home, new) for home, new in pairs if new.data_ptr() != home.data_ptr()]
        for home, new in moved:
            entry: Any = self.inner.state.get(new)
            for key, value in entry.items() if isinstance(entry, dict) else ():
                if type(value) is Tensor and _torch.memory.share_memory(value, home):
                    entry[key] = value.clone()
        copy_all(moved)

    def _masters(self, proxies: list[ProxyParam], weights: list[Tensor]) -> list[Tensor]:
        """What the class updates for each proxy: its master, brought up to date, or the weights."""
        homes = list(weights)
        old: Pairs = []
        new: Pairs = []
        for index, proxy in enumerate(proxies):
            if proxy.mastered:
                homes[index], existed = self._master(proxy)
                (old if existed else new).append((homes[index], weights[index]))
        take_up_edits(old)
        copy_all(new)
        return homes

    def _master(self, proxy: ProxyParam) -> tuple[Tensor, bool]:
        """With whether it has its values already."""
        state, param = self._state[proxy.outer], proxy.piece.param
        if MASTER not in state:
            state[MASTER] = proxy.placeholder.new_empty(self._layout.part_shape(param))
        master = state[MASTER] if proxy.whole else proxy.cut(state[MASTER])
        return master, MASTER in self._before[param]

    def _lend(self, proxy: ProxyParam) -> State:
        """A slice's state, or that of a whole tensor without its master."""
        # Every slice starts from the state as it was before this step.
        before = self._before.setdefault(proxy.piece.param, dict(self._state[proxy.outer]))
        lent = dict(before)
        lent.pop(MASTER, None)
        if not proxy.whole:
            lent = {key: proxy.borrow(value) for key, value in lent.items()}
        if lent:
            self.inner.state[proxy.tensor] = dict(lent)
        return lent

    def _collect(self, proxy: ProxyParam, lent: State) -> None:
        result, outer = self.inner.state[proxy.tensor], proxy.outer
        if proxy.whole:
            if proxy.mastered and MASTER in self._state[outer]:
                result[MASTER] = self._state[outer][MASTER]
            self._state[outer] = result
            return
        state = self._state[outer]
        for key, value in result.items():
            if not (isinstance(value, Tensor) and value.shape == proxy.tensor.shape):
                state[key] = value
            elif value is not lent.get(key):
                if not isinstance(state.get(key), Tensor):
                    state[key] = value.new_empty(self._layout.part_shape(proxy.piece.param))
                proxy.cut(state[key]).copy_(value)

    def _forget_lent(self) -> None:
        self.inner.state.clear()


def _gradients_of(proxies: list[ProxyParam], source: StepGradients, copies: bool) -> list[Tensor]:
    """Each proxy's gradient, in its shape and dtype, with any pending factor applied to a copy."""
    grads, casts = [], []
    scaled: dict[tuple[int, bool], tuple[Any, list[int]]] = {}
    for position, proxy in enumerate(proxies):
        grad, factor = source.piece(proxy.piece, proxy.whole)
        copied = grad.dtype is not proxy.tensor.dtype
        if copied and not grad.is_sparse:
            casts.append((torch.empty_like(grad, dtype=proxy.tensor.dtype), grad))
            grad = casts[-1][0]
        grads.append(grad.to(proxy.tensor.dtype) if copied else grad)
        if isinstance(factor, Tensor) or factor != 1 or (copies and not grad.is_sparse):
            scaled.setdefault((id(factor), copied), (factor, []))[1].append(position)
    copy_all(casts)
    for (_, copied), (factor, positions) in scaled.items():
        chosen = [grads[position] for position in positions]
        if isinstance(factor, Tensor):  # of the same dtype, to stay with one kernel
            dtype = chosen[0].dtype.to_real()  # but a loss scale would underflow in fp16
            factor = factor.to(torch.float32 if dtype is torch.float16 else dtype)
        if copied:
            _torch.kernels.foreach_mul_(chosen, factor)
            continue
        for position, product in zip(positions, _torch.kernels.foreach_mul(chosen, factor)):
            grads[position] = product.to(grads[position].dtype)
    for position, proxy in enumerate(proxies) if source.homes else ():
        alias, grad = source.homes.get(proxy.piece), grads[position]
        home = alias.revive(grad) if alias else None
        if home is not None and (home.shape, home.dtype) == (grad.shape, grad.dtype):
            grads[position] = home.copy_(grad)
    return grads
