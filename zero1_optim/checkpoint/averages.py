"""The optimizer's weight averages in a checkpoint. Their parts are laid out as the state's are."""

from typing import Any

from ..layout.parameters import Parameters
from ..state.averages import KEY, Averages, Loaded
from ..state.edits import fingerprint
from .manifest import Average
from .ranks import Ranks
from .saved import Saved, average_name


def to_values(ranks: Ranks) -> tuple[list[Average], dict[str, Any]]:
    """What the manifest says of them, and what this rank writes. All ranks call this together."""
    described, values, unsharded = [], {}, set(ranks.unsharded())
    for index, average in enumerate(ranks.engine.local.averages.all):
        params = {n: p for n, p in enumerate(ranks.params.tensors) if id(p) in average.params}
        parts = {n: part for n, p in params.items() if (part := average.part(p)) is not None}
        digests = {
            str(n): fingerprint({KEY: part}).to_bytes(8, "little")
            for n, part in parts.items()
            if n in unsharded
        }
        per_rank = sorted(map(int, ranks.differing(digests)))
        writes = dict.fromkeys(unsharded, ranks.rank == 0) | dict.fromkeys(per_rank, True)
        for number, part in parts.items():
            if writes.get(number, ranks.topology.is_original):
                values[average_name(index, number)] = part
        described.append(Average(average.count, list(params), per_rank))
    return described, values


def stage(
    saved: Saved, averages: Averages, params: Parameters, numbers: dict[int, int]
) -> list[Loaded]:
    """``numbers`` lead from the saved parameters to ``params``."""
    staged = []
    for index, average in enumerate(saved.manifest.averages or ()):
        tensors = {was: params.tensors[numbers[was]] for was in average.parameters}
        targets = {was: averages.pieces(param) for was, param in tensors.items()}
        found = saved.average(index, {was: pieces for was, pieces in targets.items() if pieces})
        parts = {tensors[was]: part for was, part in found}
        staged.append(Loaded(average.updates, list(tensors.values()), parts))
    return staged
