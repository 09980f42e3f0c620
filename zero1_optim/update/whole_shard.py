"""The updater for any other class. It is called once a step, as it may count its calls.

Such a class may know a parameter by its identity, so it gets the user's own wherever it updates a
whole tensor in that tensor's dtype. It may also keep values in its groups, which all ranks need.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..comm.all_gather import Gather
from ..gradients.step_gradients import StepGradients
from ..layout.parameters import hyperparameters, listed
from .group_values import GroupValues
from .inner import packages
from .proxies import ProxyParam, own_ranges
from .savable import warn_if_unsavable
from .updater import Updater
from .values import extras


class WholeShard(Updater):
    def _build(self) -> Optimizer:
        params = self._params
        for proxy in self._proxies:
            same = getattr(proxy.outer, "grad_dtype", None) in (None, proxy.outer.dtype)
            if proxy.whole and not proxy.mastered and same:
                proxy.tensor = proxy.outer
        by_param = {id(param): [param] for param in params.left_out()}
        for proxy in self._proxies:
            by_param.setdefault(id(proxy.outer), []).append(proxy.tensor)
        found = [
            [(at, t) for at, p in enumerate(group["params"]) for t in by_param.get(id(p), ())]
            for group in params.groups
        ]
        self._positions = [[at for at, _ in pairs] for pairs in found]
        self.group_values = GroupValues(self._layout, self._channel)
        self._stepping: list[bool] = []
        with self._borrowed([proxy for proxy in self._proxies if proxy.tensor is proxy.outer]):
            # A constructor may copy the weights.
            for proxy, data in zip(
                self._proxies, own_ranges(self._proxies, Gather(self._layout, 0))
            ):
                proxy.tensor.data = data.to(proxy.tensor)
            tensors = [[tensor for _, tensor in pairs] for pairs in found]
            inner = self.inner_class.build(tensors, params.groups, self._positions)
        for value in vars(inner).values():  # else each rank would give its tensors the same noise
            if isinstance(value, torch.Generator):
                value.manual_seed((value.initial_seed() + self._layout.rank) % 2**63)
        me = weakref.proxy(self)  # a cycle would keep the model's memory until it is collected
        packages.fit(inner, params.groups, self._positions, lambda: me._norms())
        return inner

    def begin(self, source: StepGradients, gather: Gather) -> None:
        self._step_count += 1
        self._stepping = stepping = source.stepping
        keywords = {key: self.cut_argument(value) for key, value in self.keywords.items()}
        updated = self.live() if self.inner_class.writes_idle else [False] * len(stepping)
        updated = [one or other for one, other in zip(stepping, updated)]
        step = functools.partial(self._step, self.inner, **keywords)
        sums = self.inner_class.sums_over_ranks(self._params.groups)
        name = self.inner_class.name
        with self.group_values.own_sums(stepping, name) if sums else contextlib.nullcontext():
            self.call(step, updated, source, gather, is_step=True)
        self.group_values.synchronize(stepping)
        source.stepping = updated  # and so they are shared
        if self._step_count == 1:
            warn_if_unsavable(self.inner_class.name, self._params, self._state)

    def live(self) -> list[bool]:
        """The parameters that a class may write though they have no gradient."""
        return [param.requires_grad for param in self._params.tensors]

    def call(
        self,
        action: Callable[[], Any],
        updated: list[bool],
        source: StepGradients,
        gather: Gather,
        is_step: bool = False,
    ) -> Any:
        """Runs code of the class on the shard. It may write the ``updated`` parameters."""
        self._before = {}
        cut = self._lend_groups()
        self.inner.state.update(extras(self._state))
        with self.group_values.watching(self.inner.param_groups):
            with self.inner_class.attributes_for(self.inner):
                result = self._run_shard(action, updated, source, gather, is_step)
        self._state.update(extras(self.inner.state))
        for outer, inner, keys in zip(self._params.groups, self.inner.param_groups, cut):
            outer.update({k: v for k, v in hyperparameters(inner).items() if k not in keys})
        return result

    def _run_shard(
        self,
        action: Callable[[], Any],
        updated: list[bool],
        source: StepGradients,
        gather: Gather,
        is_step: bool,
    ) -> Any:
        return self._run_proxies(self._proxies, action, updated, source, gather)

    def _run_proxies(
        self,
        proxies: list[ProxyParam],
        action: Callable[[], Any],
        updated: list[bool],
        source: StepGradients,
        gather: Gather,
    ) -> Any:
        active = [proxy for proxy in proxies if updated[proxy.piece.param]]
        idle = [proxy for proxy in proxies if not updated[proxy.piece.param]]
        with self._borrowed([proxy for proxy in proxies if proxy.tensor is proxy.outer]):
            action = self._with_unsharded()(action)
            return self._run(active, idle, source, gather, action)

    def cut_argument(self, value: Any) -> Any:
        """A list with a tensor for each parameter, such as Hessians, is cut to the shard's."""
        groups = self._params.groups
        if not (
            isinstance(value, list | tuple)
            and len(value) == len(listed(groups))
            and all(isinstance(item, Tensor) for item in value)
        ):
            return value
        cut, start = [], 0
        for group, positions in zip(groups, self._positions):
            cut += [value[start + at] for at in positions]
            start += len(group["params"])
        if not all(proxy.whole for proxy in self._proxies):
            raise ValueError('a list with a tensor for each parameter needs partition="tensors"')
        return cut

    def _lend_groups(self) -> list[dict[str, Any]]:
        """Gives the inner groups the user's values. Returns the lists that were cut for that."""
        cuts = []
        for outer, inner, at in zip(self._params.groups, self.inner.param_groups, self._positions):
            cuts.append(self.inner_class.cut_lists(outer, at))
            inner.update(hyperparameters(outer), **cuts[-1])
        return cuts

    @contextlib.contextmanager
    def _borrowed(self, own: list[ProxyParam]) -> Iterator[None]:
        """The user's parameters come back with their own memory and gradients."""
        kept = [(proxy.placeholder, proxy.outer.grad) for proxy in own]
        for proxy in own:
            proxy.placeholder, proxy.outer.grad = proxy.outer.data, None
        try:
            yield
        finally:
            for proxy, (placeholder, grad) in zip(own, kept):
                proxy.outer.data, proxy.outer.grad = proxy.placeholder, grad
                proxy.placeholder = placeholder

    def _norms(self) -> Tensor:
        """The norm of each gradient in this step, whoever owns it. All ranks call this together."""
        params = self._params
        places = {n: at for at, n in enumerate(n for n, on in enumerate(self._stepping) if on)}
        grads = {places.get(proxy.piece.param): proxy.tensor.grad for proxy in self._proxies}
        dtype = functools.reduce(torch.promote_types, map(self._update_dtype, set(params.dtypes)))
        like = torch.empty(0, dtype=dtype.to_real(), device=params.devices[0])
        mine = {at: grad for at, grad in grads.items() if at is not None and grad is not None}
        rows = packages.norms_of(mine, len(places), like.to(torch.promote_types(like.dtype, _WIDE)))
        rows = self._channel.sum(rows, "the exchange of gradient norms")
        return (rows[0] / rows[1]).to(like)  # several ranks may hold copies of a shard

    def _forget_lent(self) -> None:
        kept = extras(self.inner.state)
        self.inner.state.clear()
        self.inner.state.update(kept)


_WIDE = torch.float32
