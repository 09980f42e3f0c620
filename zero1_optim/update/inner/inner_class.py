"""The optimizer class that the user chose: how to build one, and how it may be divided.

A layout needs a new inner optimizer, so this keeps the arguments as the user gave them. What the
class allows is known by name for torch's own, and else comes from the `probe`, whose few steps on
tiny tensors are taken once for each kind of group.
"""

import contextlib
import copy
import inspect
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ... import _torch
from ...comm import codec
from ...layout.parameters import Groups, hyperparameters, listed
from ..masters import MASTER
from . import packages
from .attributes import Attributes, own_attributes
from .construction import adding_quickly
from .probe import Needs, Probe
from .subclasses import ELEMENTWISE, TORCH_CLASSES, state_keys, torch_base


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
        # The class of torch's that steps the shard. Without one, ``cls`` itself does.
        self.base: type[Optimizer] | None = torch_base(cls)
        # Only torch's own are known to keep nothing between calls but the state that we lend them.
        self.elementwise = self.base in ELEMENTWISE
        self.from_torch = issubclass(cls, TORCH_CLASSES)
        self._keys = self.base and state_keys(self.base) | {MASTER}
        self._probes: dict[str, Probe | str] = {}  # or why that kind of group cannot be sharded
        self._given_by_param: dict[int, dict[str, Any]] = {}
        self._of_the_object: Attributes | None = None
        self.draws = False  # whether its step is known to draw random numbers
        self.device_of: Callable[[torch.device], torch.device] = torch.device  # of the state
        self.given: Groups = []  # each group's options as the user wrote them
        self.defaults: dict[str, Any] = {}  # as the class resolves them
        self.writes_idle = False  # whether its step may change a parameter that has no gradient
        self.writes_unseen = False  # whether autograd misses its updates
        self.unscales = False  # whether its step takes GradScaler's scale, as fused ones do
        self.needs_hessian = False  # whether its step must be given what it would get by autograd
        codec.allowed_packages.update(packages.packages_of(cls))
        self._signature = inspect.signature(cls.__init__).parameters
        if [*self._signature][1:2] == ["model"]:
            raise TypeError(
                f"{self.name} cannot be sharded: it takes the whole model, not its parameters. Use "
                "it as a plain optimizer under DistributedDataParallel"
            )
        if isinstance(groups := getattr(cls, "param_groups", None), property) and not groups.fset:
            raise TypeError(
                f"{self.name} cannot be sharded: it wraps another optimizer. Shard that one, as in "
                f"{self.name}(ShardedAdamW(params))"
            )

    @property
    def remakes_state(self) -> bool:
        """Whether the constructor runs on the shard too, and so makes its part of the state."""
        return self.attributes is None and self.base in (None, self.cls)

    def uses_key(self, key: Any) -> bool:
        """Whether the step on the shard may use a key of an entry. If not, it is not sharded."""
        return self._keys is None or key in self._keys

    def initialize(self, optimizer: Optimizer, groups: Groups) -> None:
        """Runs the constructor of ``cls`` on an object."""
        with adding_quickly(optimizer, self.cls):
            if self.attributes is None:
                self.cls.__init__(optimizer, groups, *self.positional, **self.arguments)
            else:
                Optimizer.__init__(optimizer, groups, dict(self.arguments))
                vars(optimizer).update({k: copy.copy(v) for k, v in self.attributes.items()})

    def construct(self, groups: Groups) -> Optimizer:
        self.initialize(optimizer := object.__new__(self.cls), groups)
        return optimizer

    def note_object(self, optimizer: Optimizer) -> None:
        """``optimizer`` is the user's, over the whole model."""
        self.defaults = optimizer.defaults
        self.unscales = vars(optimizer).pop(_torch.optim.UNSCALES_ITSELF, self.unscales)
        if self.base is None:
            self._of_the_object = Attributes(optimizer, constructed=self.attributes is None)

    def attributes_for(self, inner: Optimizer) -> contextlib.AbstractContextManager[None]:
        lender = self._of_the_object
        return contextlib.nullcontext() if lender is None else lender.lent_to(inner)

    def note_group(self, given: dict[str, Any], group: dict[str, Any]) -> None:
        self.given.append(given)
        self._given_by_param.update(dict.fromkeys(map(id, group["params"]), given))

    def regroup(self, groups: Groups) -> None:
        """The loop may have reordered, removed or made groups by hand."""
        known, old = self._given_by_param, self.given
        self.given = []
        for index, group in enumerate(groups):
            found = [known[id(p)] for p in group["params"] if id(p) in known] or old[
                index : index + 1
            ]
            self.given.append(found[0] if found else hyperparameters(group))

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
        filled = [{**options, "params": list(each)} for options, each in zip(given, tensors)]
        if self.base in (None, self.cls):
            optimizer = self.construct(filled)
        else:
            optimizer = InnerClass(self.base, self.defaults, {}).construct(filled)  # type: ignore[arg-type]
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
        if key in self._signature or (short and re.search("beta|eps|coefficient", key)):
            return short
        return key in self.defaults or key in self.arguments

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

    def miniature(
        self, groups: Groups, dtype_of: Callable[[torch.dtype], torch.dtype]
    ) -> tuple[Optimizer, dict[Tensor, Tensor]]:
        """An optimizer over tiny stand-ins for the parameters, and each parameter's stand-in.

        The class's own code then resolves options and packs or casts state, in little memory.
        """

        def like(param: Tensor) -> Tensor:
            shape = [min(n, 2) for n in param.shape]
            dtype, device = dtype_of(param.dtype), self.device_of(param.device)
            return torch.zeros(shape, dtype=dtype, device=device).requires_grad_(
                param.requires_grad
            )

        stand_ins = {param: like(param) for param in listed(groups)}
        for param, stand_in in stand_ins.items():
            vars(stand_in).update(vars(param))  # a constructor may read marks
        return self.build([[stand_ins[p] for p in g["params"]] for g in groups], groups), stand_ins

    def obstacle(self, groups: Groups) -> str | None:
        """Why it cannot be sharded at all. ``groups`` are the last that were noted."""
        if any(
            group.get("differentiable", self.arguments.get("differentiable")) for group in groups
        ):
            return "with differentiable=True autograd must follow the step, which other ranks take"
        if self.base is not None:
            return None
        closure = inspect.signature(self.cls.step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            return Needs.CLOSURE.value
        if self.sums_over_ranks(groups):  # which the probe must not start
            return None
        for given, group in zip(self.given[len(self.given) - len(groups) :], groups):
            # A class may pick its algorithm by group, but hardly by the value of a float.
            kind = repr({k: v if isinstance(v, bool | str) else None for k, v in given.items()})
            if group["params"] and kind not in self._probes:
                self._probes[kind] = self._examine(given, group)
        return next((found for found in self._probes.values() if isinstance(found, str)), None)

    def probe(self, given: dict[str, Any], group: dict[str, Any]) -> Probe:
        return Probe(self._for_probe, self._options(given, group, [0] * 3), group["params"][0])

    def _examine(self, given: dict[str, Any], group: dict[str, Any]) -> Probe | str:
        probe, like = self.probe(given, group), group["params"][0]
        needs = probe.needs()
        if needs is Needs.GRAPH and "hessian" in inspect.signature(self.cls.step).parameters:
            self.needs_hessian = True
        elif needs and not (needs is Needs.POSITION and packages.is_told_positions(self.cls)):
            options = self._options(given, group, [0] * 3)
            setting = self._setting(options, like) if needs is Needs.MODEL else None
            return f"{needs.value}; pass {setting}" if setting else needs.value
        repeats_closure, writes_idle = probe.habits()
        self.writes_idle |= writes_idle
        self.writes_unseen |= probe.writes_unseen()
        self.draws |= probe.draws
        return Needs.CLOSURE.value if repeats_closure else probe

    def sums_over_model(self, groups: Groups) -> bool:
        """Whether it needs a sum over all tensors, which the ranks make together."""
        return self.sums_over_ranks(groups) or packages.clips_whole_model(self.cls, self.defaults)

    def steps_in_chunks(self, groups: Groups) -> bool:
        """Whether several calls on a few tensors each give the result of one call on all."""
        if self.base is not None:
            return True
        probes = list(self._probes.values())
        alone = probes and not (self.draws or self.writes_idle or self.sums_over_model(groups))
        return bool(alone) and all(isinstance(p, Probe) and p.steps_in_chunks for p in probes)

    def has_argument(self, key: str) -> bool:
        return key in self._signature

    def reads_option(self, key: str) -> bool:
        """Whether the step on the shard may read a value of a group."""
        return self.base is None or key in self.defaults

    def _setting(self, options: dict[str, Any], like: Tensor) -> str | None:
        """Looks for an argument with which the class no longer depends on the whole model."""
        if packages.OWN_SUMS in self._signature:
            return f"{packages.OWN_SUMS}=True, with which it adds up its sums over the ranks"
        for key, declared in self._signature.items():
            now = {**self.arguments, **options}.get(key, declared.default)
            limit = isinstance(now, int | float) and ("clip" in key or "norm" in key)
            for value in [not now] if isinstance(now, bool) else [None, 0.0] * limit:
                other = InnerClass(
                    self.cls, self.arguments | {key: value}, self.attributes, self.positional
                )
                probe = Probe(
                    other._for_probe, {k: v for k, v in options.items() if k != key}, like
                )
                if probe.trains() and probe.needs() is None:
                    return f"{key}={value}, which switches that off"
        return None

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
    return InnerClass(type(optimizer), dict(optimizer.defaults), own_attributes(optimizer))


def check_constructor(inner_class: InnerClass, groups: Groups) -> Optimizer:
    """Tries the constructor on tiny stand-ins for the parameters, and returns that optimizer."""
    miniature, stand_ins = inner_class.miniature(groups, lambda dtype: dtype)
    if cast := {s.dtype for param, s in stand_ins.items() if s.dtype != param.dtype}:
        raise ValueError(
            f"{inner_class.name} casts its parameters to {cast.pop()}, which on a shard would "
            "reach only some of them; cast the model first"
        )
    return miniature
