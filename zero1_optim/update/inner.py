"""The optimizer class that the user chose: how to build one, and how it may be divided."""

import copy
import functools
import inspect
import itertools
import numbers
import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .. import _torch
from .._registry import registry
from ..layout.parameters import Groups, hyperparameters, listed
from . import packages
from .probe import Needs, Probe


def _torch_classes(*names: str) -> tuple[type, ...]:
    return tuple(getattr(torch.optim, name) for name in names if hasattr(torch.optim, name))


# Matched by exact class: a subclass may add a norm.
_ELEMENTWISE = _torch_classes(
    *"Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD".split()
)
_WHOLE_TENSORS = _torch_classes("Adafactor", "Muon", "SparseAdam")
_SCALAR = int | float | str
# What every optimizer has. A scheduler patches step.
STANDARD_ATTRIBUTES = {*vars(Optimizer([{"params": []}], {})), "step"}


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
        self.device_of: Callable[[torch.device], torch.device] = torch.device  # of the state
        self.given: Groups = []  # each group's options as the user wrote them
        self.defaults: dict[str, Any] = {}  # as the class resolves them
        self.writes_idle = False  # whether its step may change a parameter that has no gradient
        self.writes_unseen = False  # whether autograd misses its updates
        self.unscales = False  # whether its step takes GradScaler's scale, as fused ones do
        self.needs_hessian = False  # whether its step must be given what it would get by autograd
        registry.optimizer_packages |= packages.packages_of(cls)
        self._signature = inspect.signature(cls.__init__).parameters
        if [*self._signature][1:2] == ["model"]:
            raise TypeError(
                f"{self.name} cannot be sharded: it takes the whole model, not its parameters. Use "
                "it as a plain optimizer under DistributedDataParallel"
            )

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

    def sketch(
        self, groups: Groups, dtype_of: Callable[[torch.dtype], torch.dtype], side: int | None = 2
    ) -> tuple[Optimizer, dict[Tensor, Tensor]]:
        """An optimizer over tiny stand-ins for the parameters, and each parameter's stand-in.

        The class's own code then resolves options and packs or casts state, in little memory.
        Without a ``side``, each stand-in has its parameter's shape, over a single element.
        """

        def like(param: Tensor) -> Tensor:
            shape = [min(n, side) for n in param.shape] if side else []
            dtype, device = dtype_of(param.dtype), self.device_of(param.device)
            zeros = torch.zeros(shape, dtype=dtype, device=device)
            return (zeros if side else zeros.expand(param.shape)).requires_grad_(
                param.requires_grad
            )

        stand_ins = {param: like(param) for param in listed(groups)}
        for param, stand_in in stand_ins.items():
            vars(stand_in).update(vars(param))  # a constructor may read marks
        return self.build([[stand_ins[p] for p in g["params"]] for g in groups], groups), stand_ins

    def choose_partition(self, wanted: str, groups: Groups) -> str:
        """Returns "elements" or "tensors", or refuses a class that cannot be divided so."""
        probes = self._check(groups)
        if wanted == "auto":
            return "elements" if self.elementwise else "tensors"
        if wanted == "elements" and not self.elementwise:
            whole = packages.is_blockwise(self.cls) or packages.clips_whole_model(
                self.cls, self.defaults
            )
            if whole or not probes or not all(probe.is_elementwise() for probe in probes):
                raise ValueError(
                    f'{self.name} needs whole tensors, so partition="elements" would change its '
                    'result; use partition="tensors" or "auto"'
                )
        return wanted

    def _check(self, groups: Groups) -> list[Probe]:
        """Refuses a class that cannot be sharded at all. Returns a probe for each kind of group."""
        if self.elementwise or self.cls in _WHOLE_TENSORS:
            return []
        keywords = inspect.signature(self.cls.step).parameters
        if "closure" in keywords and keywords["closure"].default is inspect.Parameter.empty:
            raise self._refusal(Needs.CLOSURE)
        if self.sums_over_ranks(groups):  # which the probe must not start
            return []
        probes: dict[str, Probe] = {}
        for given, group in zip(self.given, groups):
            # A class may pick its algorithm by group, but hardly by the value of a float.
            kind = repr({k: v if isinstance(v, bool | str) else None for k, v in given.items()})
            if group["params"] and kind not in probes:
                options, like = self._options(given, group, [0] * 3), group["params"][0]
                probe = probes[kind] = Probe(self._for_probe, options, like)
                needs = probe.needs()
                if needs is Needs.POSITION and packages.is_told_positions(self.cls):
                    needs = None
                if needs is Needs.GRAPH and "hessian" in keywords:
                    self.needs_hessian = True
                elif needs is not None:
                    setting = self._setting(options, like) if needs is Needs.MODEL else None
                    raise self._refusal(needs, setting)
                repeats_closure, writes_idle = probe.habits()
                if repeats_closure:
                    raise self._refusal(Needs.CLOSURE)
                self.writes_idle |= writes_idle
                self.writes_unseen |= probe.writes_unseen()
        return list(probes.values())

    def _refusal(self, needs: Needs, setting: str | None = None) -> ValueError:
        remedy = f"Pass {setting}, or use" if setting else "Use"
        return ValueError(
            f"{self.name} cannot be sharded: {needs.value}. {remedy} it as a plain optimizer under "
            "DistributedDataParallel"
        )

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

    def failure_on_host(self, groups: Groups) -> str | None:
        """What goes wrong in a step on CPU tensors, if anything does."""
        for options, group in zip(self.given, groups):
            if group["params"] and self.cls not in _ELEMENTWISE + _WHOLE_TENSORS:
                param = torch.ones(8, 8, device="cpu", requires_grad=True)
                param.grad = torch.ones_like(param)
                try:
                    with torch.random.fork_rng([]):
                        trial = self._for_probe(
                            [{**self._options(options, group, [0]), "params": [param]}]
                        )
                        _torch.bare_step(trial)(trial)
                except Exception as error:
                    return f"a trial step there raised {type(error).__name__}: {error}"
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
    attributes = _own_attributes(optimizer) | _own_hooks(optimizer)
    return InnerClass(type(optimizer), dict(optimizer.defaults), attributes)


def _own_hooks(optimizer: Optimizer) -> dict[str, Any]:
    """Hooks that the class registered on itself are for its instances, not for the sharded one."""
    members = (vars(base).values() for base in type(optimizer).__mro__)
    functions = {id(getattr(member, "__func__", member)) for member in itertools.chain(*members)}
    tables: dict[str, Any] = {}
    for name, table in _torch.state_dict_hook_tables(optimizer).items():
        for key, hook in table.items():
            if isinstance(hook, functools.partial) and hook.func is _unless_sharded:
                hook = hook.args[0]
            if id(hook) in functions:
                tables.setdefault(name, OrderedDict())[key] = hook
                table[key] = functools.partial(_unless_sharded, hook)
    return tables


def _unless_sharded(hook: Callable[..., Any], optimizer: Optimizer, *args: Any) -> Any:
    return None if hasattr(optimizer, "_engine") else hook(optimizer, *args)


def copy_scalar_attributes(source: Optimizer, target: Optimizer) -> None:
    """Some classes count steps in an attribute, or in a dict of such."""
    for key, value in _own_attributes(source).items():
        if isinstance(value, _SCALAR) or (
            _names_scalars(value) and _names_scalars(vars(target).get(key))
        ):
            vars(target)[key] = copy.copy(value)


def _names_scalars(value: Any) -> bool:
    return type(value) is dict and all(
        type(k) is str and isinstance(v, _SCALAR) for k, v in value.items()
    )


def _own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    return {key: value for key, value in vars(optimizer).items() if key not in STANDARD_ATTRIBUTES}


def resolve_options(inner_class: InnerClass, groups: Groups, first: int) -> dict[str, Any]:
    """Fills in the class's defaults in the groups from ``first`` on, and returns the defaults."""
    inner_class.given[first:] = map(hyperparameters, groups[first:])
    sketch, stand_ins = inner_class.sketch(groups, lambda dtype: dtype)
    if not inner_class.elementwise:
        larger, _ = inner_class.sketch(groups, lambda dtype: dtype, side=3)
        if _numbers(larger) != _numbers(sketch):  # they follow from shapes, as muP's rates do
            sketch, stand_ins = inner_class.sketch(groups, lambda dtype: dtype, side=None)
    if cast := {s.dtype for param, s in stand_ins.items() if s.dtype != param.dtype}:
        raise ValueError(
            f"{inner_class.name} casts its parameters to {cast.pop()}, which on a shard would "
            "reach only some of them; cast the model first"
        )
    if any(group.get("differentiable") for group in sketch.param_groups):
        raise ValueError(
            f"{inner_class.name} with differentiable=True cannot be sharded, as autograd cannot "
            "follow a step that other ranks take; use the plain optimizer"
        )
    for group, resolved in zip(groups[first:], sketch.param_groups[first:]):
        group.update(hyperparameters(resolved))
    inner_class.defaults = dict(sketch.defaults)
    inner_class.unscales = getattr(sketch, _torch.UNSCALES_ITSELF, False)
    return sketch.defaults


def _numbers(optimizer: Optimizer) -> list[Any]:
    values = (value for group in optimizer.param_groups for value in group.values())
    return [repr(value) for value in values if isinstance(value, numbers.Real)]
