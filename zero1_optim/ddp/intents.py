"""What the wrappers of some parameters mean to do in one backward pass, as sets of parameters."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ..comm.monitor import name_ranks
from . import discovery
from .wrapper import Intent, Wrapper

_STAYING_LOCAL = (Intent.LOCAL, Intent.BARE)


class Intents:
    """It is false if there is no wrapper. Parameters go by id()."""

    def __init__(self, intents: dict[Wrapper, Intent]) -> None:
        self._intents = intents

    @classmethod
    def of(cls, params: Iterable[int]) -> "Intents":
        return cls({wrapper: wrapper.intent(params) for wrapper in discovery.wrappers(params)})

    @classmethod
    def merged(cls, several: Iterable["Intents"]) -> "Intents":
        return cls({w: intent for each in several for w, intent in each._intents.items()})

    def __bool__(self) -> bool:
        return bool(self._intents)

    def holding(self, params: Iterable[int]) -> "Intents":
        return Intents({w: intent for w, intent in self._intents.items() if w.holds_any(params)})

    def among(self, others: "Intents") -> "Intents":
        return Intents({w: intent for w, intent in self._intents.items() if w in others._intents})

    @property
    def is_no_sync(self) -> bool:
        return set(self._intents.values()) - {Intent.BARE} == {Intent.LOCAL}

    def averaged_by_ddp(self) -> set[int]:
        pairs = self._intents.items()
        return set[int]().union(*(w.covered for w, intent in pairs if intent is Intent.DDP))

    def withheld(self) -> set[int]:
        """Those that DDP averages itself, or leaves local."""
        pairs = self._intents.items()
        local = set[int]().union(*(w.inside for w, intent in pairs if intent in _STAYING_LOCAL))
        # A module that was wrapped anew may still be in its old wrapper.
        local.difference_update(*(w.inside for w, i in pairs if local and i not in _STAYING_LOCAL))
        return local | self.averaged_by_ddp()

    def may_be_written(self) -> set[int]:
        """DDP may average these too, and averaging again after it is harmless."""
        again = (w for w, intent in self._intents.items() if intent is Intent.AGAIN)
        return set[int]().union(*(wrapper.covered for wrapper in again if wrapper.has_buckets))

    def zero_if_undefined(self) -> set[int]:
        """DDP leaves zeros where autograd brought nothing, unless it looks for unused ones.

        See ``Reducer::mark_variable_ready_dense`` in torch/csrc/distributed/c10d/reducer.cpp.
        """
        taken = (w for w, intent in self._intents.items() if intent is Intent.TAKEN)
        return set[int]().union(*(w.covered for w in taken if not w.finds_unused))

    def ran_inside(self, node: Any) -> bool:
        """Whether an autograd node ran the forward pass of one of the wrappers."""
        return any(wrapper.inside_node is node for wrapper in self._intents)

    def check_ranks(self, params: Collection[int], ranks: Sequence[int], external: bool) -> None:
        for wrapper in self._intents:
            theirs, ours = set(wrapper.ranks), set(ranks)
            fits = theirs == ours or (external and theirs > ours)
            if not (fits or wrapper.covered.isdisjoint(params)):
                raise ValueError(
                    f"DistributedDataParallel averages over {name_ranks(wrapper.ranks)} but the "
                    f"optimizer is sharded over {name_ranks(ranks)}; give both the same "
                    'process_group, or pass grad_sync="external" to shard within part of DDP\'s'
                )

    def end(self, reached: set[int], kept_graph: bool) -> None:
        for wrapper in self._intents:
            wrapper.backward_ended(reached, kept_graph)
