"""The optimizer class that the user chose: how to build one, and how it may be divided."""

import copy
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ..layout.parameters import Groups, hyperparameters
from . import packages
from .probe import Coupling, probe, writes_idle


def _torch_classes(*names: str) -> tuple[type, ...]:
    return tuple(getattr(torch.optim, name) for name in names if hasattr(torch.optim, name))


# Matched by exact class: a subclass may add a norm.
_ELEMENTWISE = _torch_classes(
    *"Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD".split()
)
_WHOLE_TENSORS = _torch_classes("Adafactor", "Muon", "SparseAdam")


class InnerClass:
    """Builds optimizers of the user's class, with the user's arguments, over any tensors.

    For an optimizer that exists, the constructor's arguments are not known. ``arguments`` are then
    its defaults, and ``attributes`` whatever else it holds.
    """

    def __init__(
        self,
        cls: type[Optimizer],
        arguments: dict[str, Any],
        attributes: dict[str, Any] | None = None,
        positional: tuple[Any, ...] = (),
    ) -> None:
        if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
            raise TypeError(
                f"base_cls must be a subclass of torch.optim.Optimizer, such as torch.optim.AdamW, "
                f"not {cls!r}; for an optimizer that exists, use ShardedOptimizer.from_optimizer"
            )
        self.cls, self.arguments, self.attributes = cls, arguments, attributes
        self.positional, self.name = positional, cls.__name__
        # Only torch's own are known to keep nothing between calls but the state that we lend them.
        self.elementwise = cls in _ELEMENTWISE
        self.from_torch = issubclass(cls, _ELEMENTWISE + _WHOLE_TENSORS)
        self.given: Groups = []  # each group's options as the user wrote them
        self.defaults: dict[str, Any] = {}  # as the class resolves them
        self.writes_idle = False  # whether its step may change a parameter that has no gradient
        self._signature = inspect.signature(cls.__init__).parameters

    def construct(self, groups: Groups) -> Optimizer:
        if self.attributes is None:
            return self.cls(groups, *self.positional, **self.arguments)
        optimizer = object.__new__(self.cls)
        Optimizer.__init__(optimizer, groups, dict(self.arguments))
        vars(optimizer).update({key: copy.copy(value) for key, value in self.attributes.items()})
        return optimizer

    def build(
        self,
        tensors: Sequence[Sequence[Tensor]],
        groups: Groups | None = None,
        positions: packages.Positions | None = None,
    ) -> Optimizer:
        """An optimizer with one group for each list of tensors.

        They stand for the parameters of ``groups``: for all, or for those at ``positions``.
        """
        given = self.given + [{}] * (len(tensors) - len(self.given))
        for index, group in enumerate(groups or ()):
            given[index] = self._options(
                given[index], group, positions[index] if positions else None
            )
        optimizer = self.construct([{**o, "params": list(ts)} for o, ts in zip(given, tensors)])
        if [len(g["params"]) for g in optimizer.param_groups] != list(map(len, tensors)):
            raise ValueError(
                f"{self.name} regroups the parameters that it is given, so its groups cannot stand "
                "for yours; pass it the groups that it would make"
            )
        return optimizer

    def _options(
        self, given: dict[str, Any], group: dict[str, Any], positions: list[int] | None
    ) -> dict[str, Any]:
        """What the constructor is told about some of a group's parameters, or about all."""
        options = given | {key: group[key] for key in ("param_names",) if key in group}
        if positions is not None:
            options |= self.cut_lists(
                {**self.arguments, **options, "params": group["params"]}, positions
            )
        return options

    def cut_lists(self, group: dict[str, Any], positions: list[int]) -> dict[str, Any]:
        """The lists that run beside a group's ``params``, with only the items at ``positions``."""
        return {
            key: type(value)([value[at] for at in positions])
            for key, value in group.items()
            if type(value) in (list, tuple)
            and len(value) == len(group["params"])
            and key != "params"
            and not self._is_one_value(key, value)
        }

    def _is_one_value(self, key: str, items: Sequence[Any]) -> bool:
        """A group of two parameters has two ``betas`` by chance."""
        if key in self._signature and isinstance(self._signature[key].default, list | tuple | str):
            return True
        short = len(items) <= 3 and all(isinstance(i, numbers.Real | Tensor | None) for i in items)
        return key in self.defaults and (short or key not in self._signature)

    def sums_over_ranks(self, groups: Groups) -> bool:
        return any(group.get(packages.OWN_SUMS) for group in groups)

    def check_sums(self, groups: Groups, sharing: Sequence[int]) -> None:
        """``sharing`` has the global ranks that hold the state once."""
        if self.sums_over_ranks(groups) and len(sharing) != dist.get_world_size():
            raise ValueError(
                f"{self.name} with {packages.OWN_SUMS}=True adds up its sums over all "
                f"{dist.get_world_size()} ranks of the job, but its state is divided among "
                f"{len(sharing)} of them; leave out process_group and shard_size, or use it as a "
                "plain optimizer"
            )

    def sketch(
        self, groups: Groups, dtype_of: Callable[[torch.dtype], torch.dtype]
    ) -> tuple[Optimizer, dict[Tensor, Tensor]]:
        """An optimizer over tiny stand-ins for the parameters, and each parameter's stand-in.

        The class's own code then resolves options and packs or casts state, at no cost in memory.
        """
        stand_ins = {
            p: torch.zeros(
                [min(n, 2) for n in p.shape],
                dtype=dtype_of(p.dtype),
                device=p.device,
                requires_grad=p.requires_grad,
            )
            for group in groups
            for p in group["params"]
        }
        for param, stand_in in stand_ins.items():
            vars(stand_in).update(vars(param))  # a constructor may read marks
        return self.build([[stand_ins[p] for p in g["params"]] for g in groups], groups), stand_ins

    def choose_partition(self, wanted: str, groups: Groups) -> str:
        """Returns "elements" or "tensors", or refuses a class that cannot be divided so."""
        coupling = self._coupling(groups)
        if coupling is Coupling.MODEL:
            raise ValueError(
                f"{self.name} cannot be sharded: its step depends on the whole model, through sums "
                "over all parameters or by evaluating the closure. Use it as a plain optimizer "
                "under DistributedDataParallel, or switch off the option that couples parameters, "
                "such as built-in gradient clipping"
            )
        if wanted == "elements" and coupling is Coupling.TENSOR:
            raise ValueError(
                f'{self.name} needs whole tensors, so partition="elements" would change its '
                'result; use partition="tensors" or "auto"'
            )
        if wanted == "auto":
            return "elements" if self.elementwise else "tensors"
        return wanted

    def _coupling(self, groups: Groups) -> Coupling:
        if self.elementwise:
            return Coupling.NONE
        if self.cls in _WHOLE_TENSORS:
            return Coupling.TENSOR
        closure = inspect.signature(self.cls.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            return Coupling.MODEL
        if self.sums_over_ranks(groups):  # which the probe must not start
            return Coupling.TENSOR
        blockwise = packages.is_blockwise(self.cls)
        found: dict[str, Coupling] = {}
        for options, group in zip(self.given, groups):
            # A class may pick its algorithm by group, but hardly by the value of a float.
            kind = repr({k: v for k, v in options.items() if isinstance(v, bool | str)})
            if group["params"] and kind not in found:
                options, like = self._options(options, group, [0] * 3), group["params"][0]
                found[kind] = probe(self._for_probe, options, like)
                self.writes_idle |= writes_idle(self._for_probe, options, like)
        return max([Coupling.TENSOR if blockwise else Coupling.NONE, *found.values()])

    def _for_probe(self, groups: Groups) -> Optimizer:
        return packages.for_probe(self.construct(groups))


def cloned_class(optimizer: Optimizer) -> InnerClass:
    for wrapped in vars(optimizer).values():
        if isinstance(wrapped, Optimizer):
            outer, inner = type(optimizer).__name__, type(wrapped).__name__
            raise TypeError(
                f"{outer} is a wrapper around {inner}. Shard the optimizer inside and wrap that: "
                f"give {outer} a ShardedOptimizer({inner}, ...), or sharded({inner}) where it "
                "takes a class"
            )
    return InnerClass(type(optimizer), dict(optimizer.defaults), _own_attributes(optimizer))


def copy_scalar_attributes(source: Optimizer, target: Optimizer) -> None:
    """Some classes count steps in an attribute."""
    attributes = _own_attributes(source).items()
    vars(target).update({k: v for k, v in attributes if isinstance(v, int | float | str)})


def _own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    standard = {*vars(Optimizer([{"params": []}], {})), "step"}  # a scheduler patches step
    return {key: value for key, value in vars(optimizer).items() if key not in standard}


def resolve_options(inner_class: InnerClass, groups: Groups, first: int) -> dict[str, Any]:
    """Fills in the class's defaults in the groups from ``first`` on, and returns the defaults."""
    inner_class.given[first:] = map(hyperparameters, groups[first:])
    sketch, _ = inner_class.sketch(groups, lambda dtype: dtype)
    if any(group.get("differentiable") for group in sketch.param_groups):
        raise ValueError(
            f"{inner_class.name} with differentiable=True cannot be sharded, as autograd cannot "
            "follow a step that other ranks take; use the plain optimizer"
        )
    for group, resolved in zip(groups[first:], sketch.param_groups[first:]):
        group.update(hyperparameters(resolved))
    inner_class.defaults = dict(sketch.defaults)
    return sketch.defaults
