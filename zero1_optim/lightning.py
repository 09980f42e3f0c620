"""Importing this module lets Lightning take ``strategy="zero1"``, in Trainer and in Fabric.

Lightning builds the optimizers itself, and the module, the schedulers and its own wrappers all hold
them. So these strategies are ``DDPStrategy`` with one more step: once an optimizer's model is in
its DDP wrapper, they shard the optimizer object in place. That changes the object's class.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import WeakIdKeyDictionary

from . import resume
from .layout.options import Options
from .layout.parameters import listed
from .optimizer import ShardedOptimizer, shard_in_place

try:
    from lightning.fabric import strategies as fabric
    from lightning.pytorch import Trainer
    from lightning.pytorch.core.optimizer import LightningOptimizer
    from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "lightning":
        raise  # Lightning is there, and lacks something of its own
    raise ModuleNotFoundError(
        "zero1_optim.lightning needs the lightning package, which is not installed; run "
        '`pip install "zero1_optim[lightning]"`',
        name="lightning",
    ) from error

__all__ = ["Zero1FabricStrategy", "Zero1Strategy"]


class Zero1Strategy(DDPStrategy):
    """DDPStrategy that shards the optimizers which ``configure_optimizers`` returns.

    It takes the options of ShardedOptimizer. Other keywords go to DDPStrategy, whose ``timeout``
    holds for the optimizers too. An optimizer that is sharded already keeps its own options.
    """

    strategy_name = "zero1"

    def __init__(self, **kw: Any) -> None:
        if kw.get("model_averaging_period") is not None:
            raise ValueError(
                "model_averaging_period lets each rank train weights of its own, which a sharded "
                "optimizer cannot; leave it out, or use DDPStrategy"
            )
        self._options = _take_options(kw)
        super().__init__(**kw)

    def setup_environment(self) -> None:
        resume.install()
        super().setup_environment()

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        assert self.lightning_module is not None
        optimizers = [
            o.optimizer if isinstance(o, LightningOptimizer) else o for o in self.optimizers
        ]
        for optimizer in optimizers:
            if _should_shard(optimizer, self.lightning_module.parameters()):
                _shard_in_place(optimizer, self._options)
        # LightningOptimizer, in pytorch/core/optimizer.py, has copied the old class. Wrap anew.
        self.optimizers = optimizers


class Zero1FabricStrategy(fabric.DDPStrategy):
    """The same for Fabric: shards the optimizers given to ``setup`` or ``setup_optimizers``."""

    def __init__(self, **kw: Any) -> None:
        self._options = _take_options(kw)
        # Models and optimizers are set up in any order, and one optimizer may serve two models.
        self._wrapped = WeakIdKeyDictionary()  # the parameters that have been put in DDP
        self._waiting: list[Optimizer] = []  # held strongly, so that all ranks have the same
        super().__init__(**kw)

    def setup_environment(self) -> None:
        resume.install()
        super().setup_environment()

    def setup_module(self, module: nn.Module) -> DistributedDataParallel:
        wrapper = super().setup_module(module)
        self._wrapped.update((param, None) for param in wrapper.parameters())
        self._shard_what_is_covered()
        return wrapper

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._waiting.append(optimizer)
        self._shard_what_is_covered()
        return optimizer

    def _shard_what_is_covered(self) -> None:
        for optimizer in list(self._waiting):
            if _should_shard(optimizer, self._wrapped):
                _shard_in_place(optimizer, self._options)
            if isinstance(optimizer, ShardedOptimizer):
                self._waiting.remove(optimizer)


def _take_options(kw: dict[str, Any]) -> Options:
    """Takes ours out of a strategy's keywords, and checks them before any process is launched."""
    names = {field.name for field in dataclasses.fields(Options)} - {"process_group", "timeout"}
    given = {name: kw.pop(name) for name in names & kw.keys()}
    return Options(kw.get("process_group"), **given)


def _should_shard(optimizer: Optimizer, wrapped: Iterable[nn.Parameter]) -> bool:
    """DDP keeps only the wrapped parameters equal on all ranks, so only they can be sharded."""
    keys = set(map(id, listed(optimizer.param_groups)))
    sharded = isinstance(optimizer, ShardedOptimizer)
    return not (sharded or keys.isdisjoint(map(id, wrapped)))


def _shard_in_place(optimizer: Optimizer, options: Options) -> None:
    """Schedulers, nested ones too, and the module may all hold the object, so it must stay."""
    patched_step = vars(optimizer).get("step")
    by_scheduler = getattr(patched_step, "__wrapped__", None) is type(optimizer).step
    shard_in_place(optimizer, options)
    if by_scheduler:  # which would go on calling the plain class's step
        del optimizer.step
        _IdleScheduler(optimizer)


class _IdleScheduler(LRScheduler):
    """Building one wraps ``step`` as every scheduler does, and schedulers warn if that is missing.

    See ``patch_track_step_called`` in torch/optim/lr_scheduler.py.
    """

    def step(self, epoch: int | None = None) -> None:
        pass


_DESCRIPTION = "DDP with sharded optimizer state and gradients"
StrategyRegistry.register("zero1", Zero1Strategy, _DESCRIPTION, override=True)
fabric.STRATEGY_REGISTRY.register("zero1", Zero1FabricStrategy, _DESCRIPTION, override=True)
