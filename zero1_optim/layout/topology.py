"""Which ranks share one state, and which hold copies of a shard."""

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Topology:
    """Ranks count within the process group. A plan's owners count within a shard group."""

    rank: int
    groups: tuple[tuple[int, ...], ...]  # each holds the whole state once

    @classmethod
    def flat(cls, rank: int, size: int) -> "Topology":
        return cls(rank, (tuple(range(size)),))

    @cached_property
    def sharing(self) -> tuple[int, ...]:
        """The rank of each owner in this rank's shard group."""
        return next(group for group in self.groups if self.rank in group)

    @cached_property
    def owner(self) -> int:
        """This rank's number in the plan."""
        return self.sharing.index(self.rank)
