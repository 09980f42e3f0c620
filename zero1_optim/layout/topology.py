"""Which ranks share one state, and which hold copies of a shard."""

from collections import defaultdict
from collections.abc import Sequence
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

    @classmethod
    def of_size(cls, rank: int, size: int, shard_size: int) -> "Topology":
        if size % shard_size:
            raise ValueError(
                f"shard_size={shard_size} does not divide the {size} ranks of the process group; "
                'pass a divisor, or "node"'
            )
        starts = range(0, size, shard_size)
        return cls(rank, tuple(tuple(range(start, start + shard_size)) for start in starts))

    @classmethod
    def of_nodes(cls, rank: int, nodes: Sequence[str]) -> "Topology":
        """``nodes`` has a name for each rank's node."""
        members = defaultdict(list)
        for member, node in enumerate(nodes):
            members[node].append(member)
        sizes = sorted({len(group) for group in members.values()})
        if len(sizes) > 1:
            raise ValueError(
                f'shard_size="node" needs as many ranks on every node, but the nodes have '
                f"{' or '.join(map(str, sizes))}; start the same number on each, or pass a number "
                f"that divides {len(nodes)}"
            )
        return cls(rank, tuple(map(tuple, members.values())))

    @cached_property
    def sharing(self) -> tuple[int, ...]:
        """The rank of each owner in this rank's shard group."""
        return next(group for group in self.groups if self.rank in group)

    @cached_property
    def owner(self) -> int:
        """This rank's number in the plan."""
        return self.sharing.index(self.rank)

    @cached_property
    def copies(self) -> tuple[int, ...]:
        """The ranks that own the same shard as this one, itself included."""
        return tuple(group[self.owner] for group in self.groups)

    @property
    def is_original(self) -> bool:
        """Whether this rank's copy is the one that counts, where a shard must count once."""
        return self.rank == self.copies[0]
