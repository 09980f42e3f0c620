"""Which parameter groups may be cut anywhere, and which need whole tensors.

Cutting balances the ranks exactly, but is right only where each element's update depends on that
element alone. That is known of most of torch's classes. For any other it must be claimed, by the
user or by our list of well-known classes, and the probe must bear the claim out.
"""

from typing import Any

from ...layout.parameters import Groups, Partition
from . import packages
from .inner_class import InnerClass
from .probe import Probe

KEY = "partition"
_CHOICES = ("auto", "elements", "tensors")


class Partitioner:
    def __init__(self, inner_class: InnerClass, default: str) -> None:
        self._inner_class, self._default = inner_class, default
        self._verdicts: dict[str, bool] = {}  # by the switches of a group

    def choose(self, groups: Groups) -> Partition:
        """Refuses a false claim. ``groups`` are the last that the class has noted."""
        inner_class = self._inner_class
        first = len(inner_class.given) - len(groups)
        by_elements = tuple(self._divides(n, group) for n, group in enumerate(groups, first))
        return Partition(by_elements, packages.orthogonalizes(inner_class.cls))

    def still_holds(self, partition: Partition, groups: Groups) -> bool:
        """The loop may switch on an option, such as cautious updates, that needs whole tensors."""
        if self._inner_class.base is not None:
            return True
        pairs = enumerate(zip(partition.by_elements, groups))
        return all(self._is_elementwise(n, group) for n, (divided, group) in pairs if divided)

    def _divides(self, index: int, group: dict[str, Any]) -> bool:
        inner_class = self._inner_class
        own = "auto" if inner_class.has_argument(KEY) else inner_class.given[index].get(KEY, "auto")
        if own not in _CHOICES:
            raise ValueError(
                f'"partition" of group {index} must be one of '
                f"{', '.join(map(repr, _CHOICES))}, not {own!r}"
            )
        wanted = self._default if own == "auto" else own
        if wanted == "auto":
            claimed = inner_class.elementwise or packages.may_be_elementwise(inner_class.cls, group)
            return claimed and self._is_elementwise(index, group)
        if wanted == "elements" and not self._is_elementwise(index, group):
            raise ValueError(
                f"{inner_class.name} needs whole tensors in group {index}, so partition="
                '"elements" would change its result; use partition="tensors" or "auto" there'
            )
        return wanted == "elements"

    def _is_elementwise(self, index: int, group: dict[str, Any]) -> bool:
        inner_class = self._inner_class
        if inner_class.base is not None or not group["params"]:
            return inner_class.elementwise or inner_class.base is None
        if packages.is_blockwise(inner_class.cls) or inner_class.sums_over_model([group]):
            return False
        given = inner_class.given[index]
        keys = (key for key in group if key in given or key in inner_class.defaults)
        switches = {key: group[key] for key in keys if isinstance(group[key], bool | str)}
        if (kind := repr((switches, sorted(given)))) not in self._verdicts:
            probe: Probe = inner_class.probe(given | switches, group)
            self._verdicts[kind] = probe.is_elementwise()
        return self._verdicts[kind]
