"""What a module keeps of its children, its buffers and its state dict."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from .names import require

require("""
nn.modules.module._EXTRA_STATE_KEY_SUFFIX nn.parallel.distributed._find_tensors
""")


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def module_metadata(state_dict: Any) -> dict[str, Any]:
    """What a model's state dict says of each module, such as its version, by the module's path."""
    return getattr(state_dict, "_metadata", None) or {}


def with_module_metadata(values: dict[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
    state_dict: Any = OrderedDict(values)
    state_dict._metadata = OrderedDict(metadata)
    return state_dict


def child_modules(module: nn.Module) -> Iterable[nn.Module | None]:
    return vars(module).get("_modules", {}).values()  # the module may be half built


def is_extra_state(key: str) -> bool:
    """Whether a state dict's key is for what a module's ``get_extra_state`` returned."""
    return key.rpartition(".")[2] == nn.modules.module._EXTRA_STATE_KEY_SUFFIX


def tensors_in(output: Any) -> list[Tensor]:
    return list(nn.parallel.distributed._find_tensors(output))
