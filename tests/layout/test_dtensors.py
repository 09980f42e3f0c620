"""Tensor parallelism: DTensor parameters are sharded over the data-parallel ranks."""

import contextlib
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from tests.harness import ranks, run
from tests.reference import assert_same, count_fetches, generator, size
from zero1_optim import ShardedOptimizer, load_checkpoint, save_checkpoint

WIDTH = 16
# The simulated device has no scatter, and every rank has drawn the same weights.
UNSCATTERED = {"src_data_rank": None} if torch.__version__ >= "2.7" else {}
ADAMW = {"lr": 0.05, "eps": 0.1}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Linear(5, WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH)

    def forward(self, x):
        x = self.embed(x)
        q, k, v = (f(x).unflatten(2, (-1, 4)).transpose(1, 2) for f in (self.q, self.k, self.v))
        x = x + self.out(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.norm(x)).tanh())


class BySequence(SequenceParallel):
    """Takes the whole sequence, which the plain layers before it have."""

    @staticmethod
    def _prepare_input_fn(sharding, module, inputs, mesh):
        return DTensor.from_local(inputs[0], mesh, [Replicate()]).redistribute(mesh, sharding)


def build(mesh, sharded=True, **options):
    torch.manual_seed(0)
    plan = dict.fromkeys("qkv", ColwiseParallel()) | {
        "out": RowwiseParallel(),
        "norm": BySequence(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(),
    }
    model = parallelize_module(Block(), mesh["tp"], plan, **UNSCATTERED)
    if not sharded:
        return model, torch.optim.AdamW(model.parameters(), foreach=False, **ADAMW)
    options = {"process_group": mesh["dp"], "bucket_cap_mb": 0.001, **options}
    return model, ShardedOptimizer(torch.optim.AdamW, model.parameters(), **options, **ADAMW)


def make_mesh():
    device = torch.get_default_device().type
    return init_device_mesh(device, (size() // 2, 2), mesh_dim_names=("dp", "tp"))


def train(mesh, model, optimizer, steps, averaging=False):
    """Four micro-batches a step, however many replicas share them."""
    replicas, norms = mesh["dp"], []
    for step in steps:
        mine = range(4)[replicas.get_local_rank() :: replicas.size()]
        for micro in mine:
            quiet = step % 2 and micro != mine[-1] and hasattr(optimizer, "no_sync")
            with optimizer.no_sync() if quiet else contextlib.nullcontext():
                x = torch.randn(2, 6, 5, generator=generator(4 * step + micro))
                (model(x).square().mean() / len(mine)).backward()
        for param in model.parameters() if averaging else ():
            grad = param.grad.to_local() if isinstance(param, DTensor) else param.grad
            dist.all_reduce(grad.div_(replicas.size()), group=replicas.get_group())
        with implicit_replication():  # which torch needs for a mix of DTensors and plain tensors
            norms.append(whole(nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)))
        optimizer.step()
        optimizer.zero_grad(set_to_none=step != 1)
    return norms


def whole(value):
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    if isinstance(value, DTensor):
        local = value.to_local().to(value.device_mesh.device_type)
        value = DTensor.from_local(local, value.device_mesh, value.placements).full_tensor()
    return value.cpu().clone()


def outcome(mesh, sharded, **options):
    model, optimizer = build(mesh, sharded, **options)
    averaging = not sharded or options.get("grad_sync") == "external"
    norms = train(mesh, model, optimizer, range(3), averaging)
    state_dict = optimizer.state_dict()
    optimizer.load_state_dict(state_dict)
    kinds = [isinstance(entry["exp_avg"], DTensor) for entry in state_dict["state"].values()]
    state = whole(dict(sorted(state_dict["state"].items())))
    train(mesh, model, optimizer, [3], averaging)
    return norms, sorted(kinds), state, whole(model.state_dict())


@pytest.mark.parametrize(
    "grad_sync",
    ["auto", *(pytest.param(mode, marks=pytest.mark.slow) for mode in ("all_reduce", "external"))],
)
@ranks(4, timeout=200)
def test_a_transformer_on_two_by_two_ranks(grad_sync):
    mesh, fetched = make_mesh(), count_fetches()
    expected = outcome(mesh, False)
    warnings.simplefilter("error", UserWarning)
    assert_same(outcome(mesh, True, grad_sync=grad_sync), expected, 1e-5)
    assert not fetched


@pytest.mark.slow
def test_resuming_at_another_data_parallel_size(tmp_path):
    def first():
        model, optimizer = build(mesh := make_mesh())
        for step in range(2):
            train(mesh, model, optimizer, [step])
            save_checkpoint(tmp_path, model, optimizer, step, background=True).result()
        with optimizer.full_state(model.up.weight):
            assert optimizer.state[model.up.weight]["exp_avg"].shape == (40, WIDTH)
        train(mesh, model, optimizer, [2, 3])
        return whole(model.state_dict())

    def second():
        model, optimizer = build(mesh := make_mesh())
        assert load_checkpoint(tmp_path, model, optimizer) == 1
        train(mesh, model, optimizer, [2, 3])
        return whole(model.state_dict())

    expected = run(4, first, timeout=200)[0]
    assert len(os.listdir(tmp_path)) == 2  # the earlier save is gone
    assert_same(run(2, second, timeout=200)[0], expected, 1e-5)
    with pytest.raises(ValueError, match="saved under tensor parallelism, in 2 slices"):
        load_checkpoint(tmp_path, Block())


@ranks(2, backend="gloo", timeout=200)
def test_refusals(tmp_path):
    from torch.distributed.fsdp import fully_shard

    model, _ = build(mesh := make_mesh(), sharded=False)
    with pytest.raises(ValueError, match=r'divided among ranks 0, 1.*mesh\["dp"\]'):
        ShardedOptimizer(torch.optim.AdamW, model.parameters())
    with pytest.raises(ValueError, match="Adafactor may need whole tensors"):
        ShardedOptimizer(torch.optim.Adafactor, model.parameters(), process_group=mesh["dp"])
    with pytest.raises(ValueError, match="DeviceMesh of 2 dimensions"):
        ShardedOptimizer(torch.optim.AdamW, model.parameters(), process_group=mesh)
    with pytest.raises(RuntimeError, match="tensor-parallel ranks may be at different steps"):
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            save_checkpoint(tmp_path, *build(mesh))
    assert not os.listdir(tmp_path)
    fully_shard(model := Block(), mesh=mesh["tp"])
    with pytest.raises(TypeError, match=r"is sharded by FSDP.*plain optimizer"):
        ShardedOptimizer(torch.optim.AdamW, model.parameters())
