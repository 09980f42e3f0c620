"""Values that a class writes into its groups, such as a step count.

Many classes pass over a group in which they find no gradient. A rank that owns none of a group's
gradients would then fall behind, and save or later use old values. It takes them from an owner.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..comm import codec
from ..comm.channel import Channel
from ..layout.parameters import Groups, Layout, hyperparameters

_AWAITED = "the values that the optimizer's class keeps in its groups"
_RANKS_SHARE = "numerator_weighted"  # D-Adaptation keeps only its rank's term of this running sum


class GroupValues:
    def __init__(self, layout: Layout, channel: Channel) -> None:
        self._layout, self._channel = layout, channel
        self._written: list[set[str]] = []

    @contextlib.contextmanager
    def watching(self, groups: Groups) -> Iterator[None]:
        """Notes what is written inside."""
        before = [{k: (v, _stamp(v)) for k, v in hyperparameters(g).items()} for g in groups]
        self._written = [set() for _ in groups]
        yield
        self._written = [
            {
                key
                for key, value in hyperparameters(group).items()
                if key not in old or old[key][0] is not value or old[key][1] != _stamp(value)
            }
            for group, old in zip(groups, before)
        ]

    def synchronize(self, active: list[bool]) -> None:
        """All ranks call this together. It costs nothing if each owns some of every group."""
        layout, channel = self._layout, self._channel
        groups, owners = layout.params.groups, self._group_owners(active)
        lacking = [n for n, ranks in enumerate(owners) if 0 < len(ranks) < layout.plan.world_size]
        if not lacking:
            return
        written = [codec.encodable({k: groups[n][k] for k in self._written[n]}) for n in lacking]
        if channel.all_equal([sorted(values.items()) for values in written], _AWAITED):
            return
        speaks = [min(owners[n]) == layout.rank for n in lacking]
        told = [_pack(values) if mine else None for values, mine in zip(written, speaks)]
        shared = channel.all_gather(told, _AWAITED)
        for index, n in enumerate(lacking):
            if layout.rank not in owners[n]:
                text, on_device = shared[channel.topology.sharing[min(owners[n])]][index]
                values, device = codec.from_text(text), groups[n]["params"][0].device
                groups[n].update(values, **{key: values[key].to(device) for key in on_device})

    @contextlib.contextmanager
    def own_sums(self, stepping: list[bool], name: str) -> Iterator[None]:
        """For a step of a class that adds up over the ranks. Between steps, groups hold totals."""
        busy = set().union(*self._group_owners(stepping))
        if 0 < len(busy) < self._layout.plan.world_size:
            raise RuntimeError(
                f"{name} adds up sums over all ranks, but only {len(busy)} of them own a tensor "
                "that has a gradient, and the others would stay away; give it only parameters that "
                "train, at least one for each rank, or use it as a plain optimizer"
            )
        groups = [group for group in self._layout.params.groups if _RANKS_SHARE in group]
        for group in groups:
            group[_RANKS_SHARE] = group[_RANKS_SHARE] / self._layout.plan.world_size
        yield
        if groups:
            shares = [float(group[_RANKS_SHARE]) for group in groups]
            mine = torch.tensor(shares, dtype=torch.float64, device="cpu")
            for group, total in zip(groups, self._channel.sum(mine, _AWAITED).tolist()):
                group[_RANKS_SHARE] = total

    def _group_owners(self, active: list[bool]) -> list[set[int]]:
        owners: list[set[int]] = [set() for _ in self._layout.params.groups]
        for group, ranks, on in zip(self._layout.params.group_of, self._layout.owners, active):
            if on:
                owners[group].update(ranks)
        return owners


def _stamp(value: Any) -> int:
    return (
        _torch.memory.version(value)
        if isinstance(value, Tensor) and not value.is_inference()
        else 0
    )


def _pack(values: dict[str, Any]) -> tuple[str, list[str]]:
    on_device = [k for k, v in values.items() if isinstance(v, Tensor) and not v.is_cpu]
    return codec.to_text(values), on_device
