"""DTensor's local tensor, and the marks that FSDP leaves."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn


def is_dtensor_class(cls: type) -> bool:
    """By name, as DTensor is slow to import."""
    return cls is not nn.Parameter and any(base.__name__ == "DTensor" for base in cls.__mro__)


def is_dtensor(tensor: Any) -> bool:
    return is_dtensor_class(type(tensor))


def mesh_ranks(tensor: Any) -> list[int]:
    """The global ranks that a DTensor is laid out over. A plain tensor has none."""
    return tensor.device_mesh.mesh.flatten().tolist() if is_dtensor(tensor) else []


def local_tensor(dtensor: Any) -> Tensor:
    """Unlike ``to_local()``, this gives the very object."""
    local = dtensor._local_tensor
    return local.wait() if hasattr(local, "wait") else local


def dtensor_like(dtensor: Any, local: Tensor) -> Tensor:
    """Unlike ``from_local()``, this keeps the object, and leaves it on its device."""
    spec = dtensor._spec
    if local.dtype != dtensor.dtype:
        spec = spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(dtype=local.dtype))
    return type(dtensor)(local, spec, requires_grad=False)


def is_fsdp_module(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def is_sharded_by_fsdp(param: Tensor, modules: Iterable[nn.Module]) -> bool:
    """``modules`` are those of ``fully_shard``. The older FSDP marks its parameters."""
    if getattr(param, "_is_flat_param", False) or getattr(param, "_fsdp_flattened", False):
        return True
    return is_dtensor(param) and any(
        param is held for module in modules for held in module.parameters()
    )
