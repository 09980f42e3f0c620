"""One step of a from-scratch class, taken as several calls on a few tensors each.

Many classes count their calls in their groups. So each call starts from the groups' values as they
were before the step, and a group ends with those of a call in which it had a gradient.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from ..layout.parameters import Groups, hyperparameters


def chunk_by_chunk(groups: Groups, chunks: Iterable[list[Tensor]]) -> Iterator[list[list[int]]]:
    """Narrows the groups to each chunk's tensors. Yields where those stand in the whole groups."""
    wholes, before = [dict(group) for group in groups], list(map(hyperparameters, groups))
    after: dict[int, dict[str, Any]] = {}
    try:
        for chunk in chunks:
            keys = set(map(id, chunk))
            kept = [[at for at, p in enumerate(g["params"]) if id(p) in keys] for g in wholes]
            for group, whole, values, places in zip(groups, wholes, before, kept):
                lists = whole.keys() - values.keys()
                group.clear()
                group.update({k: v.clone() if type(v) is Tensor else v for k, v in values.items()})
                group.update({key: [whole[key][at] for at in places] for key in lists})
            yield kept
            for index, group in enumerate(groups):
                if group["params"] or index not in after:
                    after[index] = hyperparameters(group)
    finally:
        for index, (group, whole) in enumerate(zip(groups, wholes)):
            group.clear()
            group.update(whole)
            for key, value in after.get(index, {}).items():
                same = type(whole.get(key)) is Tensor and type(value) is Tensor
                group[key] = whole[key].copy_(value) if same else value
