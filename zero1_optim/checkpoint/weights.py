"""The values that a checkpoint keeps beside the optimizer's state, under wrapper-free names."""

from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from .. import _torch
from ..layout.dtensors import undistributed
from ..layout.parameters import Parameters
from .values import is_dense

MODULES = "<modules, version 1>"  # the key of `Weights.modules` among the first rank's weights
_OUTSIDE = "<outside the model>"


class Weights:
    """The model's state dict, and the optimizer's parameters that are not in it. Nothing is copied.

    A tensor with several names (tied weights) is stored under the first.
    """

    def __init__(self, model: nn.Module, params: Parameters | None = None) -> None:
        trained = [] if params is None else params.tensors
        self.model = model
        self._state_dict = model.state_dict(keep_vars=True)
        self._keys = {_plain_name(model, key): key for key in self._state_dict}
        self.values = {name: self._state_dict[key] for name, key in self._keys.items()}
        self._metadata = _torch.modules.module_metadata(self._state_dict)
        # Each module's version. What a wrapper holds comes after the wrapper, and takes its name.
        self.modules = {_plain_name(model, path): said for path, said in self._metadata.items()}
        inside = set(map(id, self.values.values()))
        outside = [param for param in trained if id(param) not in inside]
        self.values.update({f"{_OUTSIDE}.{i}": param for i, param in enumerate(outside)})

        first: dict[int, str] = {}
        self.stored_as: dict[str, str] = {}
        for name, value in self.values.items():
            if isinstance(value, Tensor):
                _check(name, value)
            self.stored_as[name] = (
                first.setdefault(id(value), name) if isinstance(value, Tensor) else name
            )
        self.param_names = [first[id(param)] for param in trained]
        self._trained = set(self.param_names)
        self.values = undistributed(self.values)

    def shape(self, name: str) -> list[int] | None:
        """None for what may change its form from one save to the next."""
        value = self.values[name]
        fixed = isinstance(value, Tensor) and not _torch.modules.is_extra_state(name)
        return list(value.shape) if fixed else None

    def target(self, name: str) -> Tensor | None:
        """The model's own memory for a value, if it can be read straight into it."""
        value = self.values[name]
        return value.detach() if is_dense(value) and self.shape(name) is not None else None

    def is_buffer(self, name: str) -> bool:
        """Whether it is a dense tensor that is no parameter, which a load may resize."""
        return (
            self.is_plain(name)
            and not isinstance(self.values[name], nn.Parameter)
            and self.stored_as[name] not in self._trained
        )

    def is_plain(self, name: str) -> bool:
        """Whether the model's own load takes a saved tensor for it, which a DTensor does not."""
        held = self._state_dict[self._keys[name]] if name in self._keys else None
        return is_dense(held) and self.shape(name) is not None

    def of_other_versions(self, modules: dict[str, Any]) -> list[str]:
        """The tensors of modules that were saved in another version, and may convert them."""
        paths = [
            path
            for path, said in self.modules.items()
            if _version(said) != _version(modules.get(path))
        ]
        prefixes = tuple(f"{path}." if path else "" for path in paths)
        return [name for name in self._keys if name.startswith(prefixes) and self.is_plain(name)]

    def apply(self, others: dict[str, Any], modules: dict[str, Any] | None = None) -> None:
        """Once the targets are filled, gives the model all the rest and runs its load hooks.

        ``modules`` are the saved versions. Without them, each module is told its own.
        """
        values, metadata = dict(self._state_dict), self._metadata
        for name, value in others.items():
            if name in self._keys:
                values[self._keys[name]] = value
            else:
                self.values[name].detach().copy_(value)
        if modules is not None:
            metadata = {path: modules.get(_plain_name(self.model, path), {}) for path in metadata}
        self.model.load_state_dict(_torch.modules.with_module_metadata(values, metadata))


def is_outside(name: str) -> bool:
    """Whether it names a parameter that only the optimizer holds."""
    return name.startswith(_OUTSIDE)


def _version(said: dict[str, Any] | None) -> Any:
    return (said or {}).get("version")


def _check(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(
            f"{name} has no memory yet; run a lazy module once, or move the model off the meta "
            "device with to_empty(), first"
        )


def _plain_name(model: nn.Module, key: str) -> str:
    """A state dict's key without what DDP and torch.compile add to it, at any depth."""
    kept = []
    holder: Any = model
    for word in key.split("."):
        if not (isinstance(holder, nn.Module) and word == _wrapped_name(holder)):
            kept.append(word)
        holder = getattr(holder, word, None) if isinstance(holder, nn.Module) else None
    return ".".join(kept)


def _wrapped_name(module: nn.Module) -> str | None:
    if _torch.compiler.is_compiled(module):
        return next(module.named_children())[0]
    return "module" if isinstance(module, DistributedDataParallel | DataParallel) else None
