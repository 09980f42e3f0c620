"""Each way to train the model, with its best settings."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW

import zero1_optim
from benchmarks.floor import Floor
from benchmarks.model import Transformer
from benchmarks.training import MAX_GRAD_NORM, Loop, Setup, Trainer


def _wrap(model: Transformer) -> DistributedDataParallel:
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def _plain(model: Transformer, setup: Setup) -> Trainer:
    return Loop(model, AdamW(model.parameters(), **setup.adamw_options))


def _ddp(model: Transformer, setup: Setup) -> Trainer:
    ddp = _wrap(model)
    return Loop(ddp, AdamW(ddp.parameters(), **setup.adamw_options), accumulating=ddp.no_sync)


def _torch_zero(model: Transformer, setup: Setup) -> Trainer:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    # overlap_with_ddp is left off: it updates during backward, which rules out clipping.
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), AdamW, parameters_as_bucket_view=True, **setup.adamw_options
    )
    ddp = _wrap(model)
    return Loop(ddp, optimizer, accumulating=ddp.no_sync)


def _fsdp2(model: Transformer, setup: Setup, *, reshard: bool) -> Trainer:
    mesh = init_device_mesh(setup.device.type, (setup.case.ranks,))
    for layer in model.layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=reshard)
    root = fully_shard(model, mesh=mesh, reshard_after_forward=False)

    @contextmanager
    def no_sync() -> Iterator[None]:
        root.set_requires_gradient_sync(False)
        yield
        root.set_requires_gradient_sync(True)

    optimizer = AdamW(model.parameters(), **setup.adamw_options)
    return Loop(model, optimizer, accumulating=no_sync if setup.case.no_sync else nullcontext)


def _fairscale(model: Transformer, setup: Setup) -> Trainer:
    from fairscale.nn.data_parallel import ShardedDataParallel
    from fairscale.optim import OSS

    optimizer = OSS(model.parameters(), AdamW, **setup.adamw_options)
    wrapped = ShardedDataParallel(
        model, optimizer, broadcast_buffers=False, auto_refresh_trainable=False
    )
    return Loop(
        wrapped,
        optimizer,
        accumulating=wrapped.no_sync,
        clip=optimizer.clip_grad_norm,
        # The optimizer's zero_grad would cut the gradients loose from their buckets.
        zero_grad=partial(wrapped.zero_grad, set_to_none=True),
    )


class _DeepSpeed:
    """DeepSpeed's engine owns the loop: it accumulates, clips and clears by itself."""

    def __init__(self, model: Transformer, setup: Setup) -> None:
        import deepspeed

        # Only inference uses this extension, and the first use would stop to compile it.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self._engine, *_ = deepspeed.initialize(
            model=model,
            optimizer=AdamW(model.parameters(), **setup.adamw_options),
            config={
                "train_micro_batch_size_per_gpu": 1,
                "gradient_accumulation_steps": setup.case.micro_batches,
                "gradient_clipping": MAX_GRAD_NORM,
                "zero_optimization": {
                    "stage": 1,
                    "overlap_comm": setup.device.type == "cuda",
                },
            },
        )

    def step(self, batches: Sequence[Tensor]) -> Tensor:
        for batch in batches:
            loss = self._engine(batch)
            self._engine.backward(loss)
            self._engine.step()
        return loss.detach()

    def settle(self) -> None:
        """A step leaves nothing in flight."""


def _sharded(model: Transformer, setup: Setup, **options: Any) -> Any:
    if setup.bucket_cap_mb is not None:
        options["bucket_cap_mb"] = setup.bucket_cap_mb
    return zero1_optim.ShardedOptimizer(AdamW, model.parameters(), **options, **setup.adamw_options)


def _ours(model: Transformer, setup: Setup, *, overlap: bool) -> Trainer:
    optimizer = _sharded(model, setup)
    if overlap:
        optimizer.overlap_gather(model)
    no_sync = optimizer.no_sync if setup.case.no_sync else nullcontext
    return Loop(model, optimizer, accumulating=no_sync)


def _ours_under_ddp(model: Transformer, setup: Setup, *, grad_sync: str) -> Trainer:
    ddp = _wrap(model)
    return Loop(ddp, _sharded(model, setup, grad_sync=grad_sync), accumulating=ddp.no_sync)


@dataclass(frozen=True)
class Contender:
    label: str
    kind: Literal["peer", "ours", "floor"]
    build: Callable[[Transformer, Setup], Trainer]
    package: str | None = None  # an optional dependency, from the extra "peers"


CONTENDERS = {
    "plain": Contender("plain AdamW", "peer", _plain),
    "ddp": Contender("DDP + AdamW", "peer", _ddp),
    "torch-zero": Contender("torch ZeRO", "peer", _torch_zero),
    "fairscale": Contender("fairscale OSS", "peer", _fairscale, "fairscale"),
    "deepspeed": Contender("DeepSpeed stage 1", "peer", _DeepSpeed, "deepspeed"),
    # FSDP2 is fastest when it keeps the weights for backward, and smallest when it does not.
    "fsdp2": Contender("FSDP2", "peer", partial(_fsdp2, reshard=False)),
    "fsdp2-reshard": Contender("FSDP2, resharding", "peer", partial(_fsdp2, reshard=True)),
    "ours": Contender("zero1_optim", "ours", partial(_ours, overlap=False)),
    "ours-overlap": Contender("zero1_optim, overlap", "ours", partial(_ours, overlap=True)),
    "ours-ddp": Contender(
        "zero1_optim under DDP", "ours", partial(_ours_under_ddp, grad_sync="auto")
    ),
    "ours-takeover": Contender(
        "zero1_optim, DDP taken over", "ours", partial(_ours_under_ddp, grad_sync="reduce_scatter")
    ),
    "floor": Contender("floor", "floor", Floor),
}
