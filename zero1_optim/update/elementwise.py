"""The updater for torch's elementwise optimizers, which may be called on any slice at any time.

So each wave of buckets gets a call of its own, and is all-gathered while the next is updated. A
call costs time in Python for each tensor, which on the CPU `coalesced` saves for small ones.
"""

import functools
import itertools
from collections import defaultdict

from torch import Tensor
from torch.optim import Optimizer

from ..comm.all_gather import Gather
from ..gradients.step_gradients import StepGradients
from ..layout.parameters import hyperparameters
from ..layout.plan import Bucket
from .coalesced import Coalesced
from .proxies import ProxyParam
from .updater import Updater


class Elementwise(Updater):
    def _build(self) -> Optimizer:
        self._stretches = {n: self._coalesce(n, proxies) for n, proxies in self._by_bucket.items()}
        members = self._grouped(self._proxies)
        return self.inner_class.build([members[n] for n in range(len(self._params.groups))])

    def update(self, buckets: list[Bucket], source: StepGradients, gather: Gather) -> None:
        """Updates what this step has not yet in some buckets."""
        joined: list[tuple[Coalesced, Bucket]] = []
        proxies: dict[ProxyParam, None] = {}  # a whole tensor may lie in several of the buckets
        stepping, now = source.stepping, self._step_count
        for bucket in buckets:
            for coalesced, members in self._stretches.get(bucket.number, ()):
                active = [p for p in members if stepping[p.piece.param] and p.updated != now]
                if (
                    coalesced is not None
                    and source.take_back is None
                    and len(active) == len(members)
                    and coalesced.adopt(self._state)
                ):
                    joined.append((coalesced, bucket))
                else:
                    proxies.update(dict.fromkeys(active))
        if proxies:
            self._update_proxies(list(proxies), source, gather)
        for coalesced, bucket in joined:  # last, as they work in the packed copy of the bucket
            self._update_coalesced(coalesced, source, gather.packed(bucket))

    def _update_proxies(
        self, proxies: list[ProxyParam], source: StepGradients, gather: Gather
    ) -> None:
        self._select(self._grouped(proxies))
        step = functools.partial(self._step, self.inner, **self.keywords)
        self._run(proxies, [], source, gather, step)

    def end(self) -> None:
        super().end()
        if self._params.is_partial:
            numbers, members = self._params.numbers, {}
            for index, group in enumerate(self._params.groups):
                members[index] = [param for param in group["params"] if id(param) not in numbers]
                self._groups[index].update(hyperparameters(group))
            self._select(members)
            with self._with_unsharded():
                self._step(self.inner, **self.keywords)

    def state_replaced(self) -> None:
        for coalesced, _ in itertools.chain(*self._stretches.values()):
            if coalesced is not None:
                coalesced.forget()

    def _grouped(self, proxies: list[ProxyParam]) -> dict[int, list[Tensor]]:
        members: dict[int, list[Tensor]] = defaultdict(list)
        for proxy in proxies:
            param = proxy.piece.param
            members[self._params.group_of[param]] += [proxy.tensor] * self._params.listed[param]
        return members

    def _select(self, members: dict[int, list[Tensor]]) -> None:
        """Only these groups take part in the next call, so its cost is not that of all."""
        for index, tensors in members.items():
            self._groups[index]["params"] = tensors
        self.inner.param_groups = [self._groups[index] for index in members]

    def _update_coalesced(
        self, coalesced: Coalesced, source: StepGradients, packed: Tensor
    ) -> None:
        flat = packed.narrow(0, coalesced.offset, coalesced.numel)
        grad, factor = source.joined(coalesced.pieces)
        grad = (grad if factor == 1 else grad * factor).to(flat.dtype)
        tensors: list[Tensor] = []
        for cut, state in coalesced.lend():
            tensors.append(tensor := flat[cut])
            tensor.grad, self.inner.state[tensor] = grad[cut], state
        self._select({self._params.group_of[coalesced.pieces[0].param]: tensors})
        self._step(self.inner, **self.keywords)
        coalesced.collect([self.inner.state[tensor] for tensor in tensors], self._state)
        tensors.clear()
        self._forget_lent()

    def _coalesce(
        self, number: int, proxies: list[ProxyParam]
    ) -> list[tuple[Coalesced | None, list[ProxyParam]]]:
        """A bucket's proxies in stretches, each with the coalesced tensor that may stand for it."""
        params = self._params
        offsets = {span.param: span.offset for span in self._layout.plan.buckets[number].spans}
        if len(offsets) == 1 or self._layout.plan.buckets[number].owner is not None:
            return [(None, proxies)]

        def group_if_joinable(proxy: ProxyParam) -> int | None:
            param = proxy.piece.param
            simple = not proxy.mastered and params.listed[param] == 1 and proxy.outer.is_cpu
            entire = proxy.tensor.shape == self._layout.part_shape(param)
            # The state of a 0-dim parameter cannot be told from a scalar.
            return params.group_of[param] if simple and entire and proxy.tensor.dim() else None

        places = dict(zip(offsets, itertools.count()))  # an empty parameter shares its offset
        stretches: list[tuple[Coalesced | None, list[ProxyParam]]] = []
        ordered = sorted(proxies, key=lambda proxy: (places[proxy.piece.param], proxy.piece.start))
        for group, found in itertools.groupby(ordered, group_if_joinable):
            members, coalesced = list(found), None
            if group is not None and sum(proxy.tensor.numel() > 0 for proxy in members) > 1:
                first = members[0].piece
                coalesced = Coalesced(
                    [proxy.piece for proxy in members],
                    [proxy.outer for proxy in members],
                    [proxy.tensor.shape for proxy in members],
                    offsets[first.param] + first.start,
                )
            stretches.append((coalesced, members))
        return stretches
