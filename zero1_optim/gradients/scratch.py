"""A step that uses the gradients as scratch space, as ``_multi_tensor_sgd`` does for Nesterov.

See torch/optim/sgd.py. Under DDP the loop then finds that in ``p.grad``, and a pass adds to it if
nothing is zeroed. So the class is lent the shard itself, with any pending factor applied in place.
That costs one more pass over the shard, and a norm that is taken after the step has to fetch.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..layout.parameters import Parameters
from .stand_in import all_unfetched
from .step_gradients import StepGradients
from .store import GradientStore


def is_used_by_sgd(params: Parameters) -> bool:
    """Weight decay and ``maximize`` make it work on copies."""
    return any(
        group.get("nesterov")
        and not (group.get("weight_decay") or group.get("maximize") or group.get("fused"))
        and (not params.on_cpu if group.get("foreach") is None else group["foreach"])
        for group in params.groups
    )


def detach_products(store: GradientStore) -> None:
    """Before the step's handshake. What the loop has kept of ``p.grad / 2`` needs the old shard."""
    current = all_unfetched(param.grad for param in store.layout.params.locals)
    for param, spare in list(store.spares.items()):
        if spare.gradient is not current[param]:
            del store.spares[param]
    store.fetch(g for g in store.alive() if g is not current[g.param] and not g.unfinished)


@contextlib.contextmanager
def lent(store: GradientStore, gradients: StepGradients) -> Iterator[None]:
    """Around the update. Afterwards the shard times the factor is what the class has left."""
    parts: dict[int, list[Tensor]] = defaultdict(list)  # by their factor's id()
    factors: dict[int, Any] = {}
    for param, factor in gradients.factors.items():
        if isinstance(factor, Tensor) or factor not in (None, 1):
            factors[id(factor)], gradients.factors[param] = factor, 1
            parts[id(factor)] += [store.parts[param]] if param in store.parts else []
    scaled = [(parts[key], factor) for key, factor in factors.items() if parts[key]]
    with store.rewriting():
        for tensors, factor in scaled:
            _torch.kernels.foreach_mul_(tensors, _like(factor, tensors[0]))
        yield
        for tensors, factor in scaled:
            _torch.kernels.foreach_div_(tensors, _like(factor + (factor == 0), tensors[0]))


def _like(factor: Any, tensor: Tensor) -> Any:
    wide = torch.promote_types(tensor.dtype.to_real(), torch.float32)
    return factor.to(wide) if isinstance(factor, Tensor) else factor
