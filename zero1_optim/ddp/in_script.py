"""The wrappers of a script under ``zero1-optim run``, whose optimizers may all be plain still.

Nothing else in this package listens until an optimizer is sharded. Here a wrapper is noticed when
it registers its module, and gets a forward hook, so that ``run`` can shard before its first pass.
A script that stays unsharded pays for that hook alone.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from .. import _torch


class ScriptWrappers:
    def __init__(self, before_forward: Callable[[nn.Module, Any], None]) -> None:
        self._before_forward = before_forward
        # In the order of building, which is the same on every rank.
        self._names = weakref.WeakKeyDictionary[nn.Module, dict[int, str]]()
        self._joiners = weakref.WeakKeyDictionary[Any, list[weakref.ref[nn.Module]]]()
        nn.modules.module.register_module_module_registration_hook(self._notice)
        _torch.ddp.pickle_without_hooks_of("zero1_optim.")
        self._add_to_joins()

    @_torch.compiler.only_inline  # a forward pass may make modules
    def _notice(self, module: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(module, DistributedDataParallel) and module not in self._names:
            self._names[module] = {}
            module.register_forward_pre_hook(self._before_forward)

    def covering(self, params: Iterable[Tensor]) -> list[nn.Module]:
        ids = list(map(id, params)) if self._names else []
        return [w for w in list(self._names) if not self.names(w).keys().isdisjoint(ids)]

    def names(self, wrapper: nn.Module) -> dict[int, str]:
        """Of the parameters that it keeps equal on all ranks, by id()."""
        names = self._names[wrapper]
        if not names and hasattr(wrapper, "reducer"):
            ignored = set(map(id, _torch.ddp.ignored_parameters(wrapper)))
            named = wrapper.get_submodule("module").named_parameters()
            names.update({id(p): name for name, p in named if id(p) not in ignored})
        return names

    @staticmethod
    def group(wrapper: Any) -> dist.ProcessGroup:
        return wrapper.process_group

    def obstacle(self, wrappers: list[nn.Module]) -> str | None:
        """Why an optimizer that they cover must stay plain."""
        for wrapper in wrappers:
            if self.group(wrapper) is not self.group(wrappers[0]):
                return (
                    "its parameters are in DistributedDataParallel wrappers of two process groups"
                )
            if _torch.join.join_config(wrapper).enable:
                return "under Join the ranks take different numbers of steps"
        return None

    def join_with(self, optimizer: object, wrappers: list[nn.Module]) -> None:
        """A rank that has run out of inputs must go on updating its shard for the others."""
        self._joiners[optimizer] = list(map(weakref.ref, wrappers))

    def _add_to_joins(self) -> None:
        """``DistributedDataParallel.join``, in torch/nn/parallel/distributed.py, lists only it."""
        plain_init = Join.__init__

        @functools.wraps(plain_init)
        def init(join: Join, joinables: list[Any], *args: Any, **kw: Any) -> None:
            pairs = self._joiners.items()
            ours = [o for o, wrappers in pairs if any(w() in joinables for w in wrappers)]
            plain_init(join, [*joinables, *ours], *args, **kw)

        Join.__init__ = init  # type: ignore[assignment,method-assign]
