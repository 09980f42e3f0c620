"""The manual's recipes carry a running job here and back, against the real tools."""

import importlib.util
import os
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.harness import cpu_only, run
from tests.reference import assert_same, batch, mlp, rank
from tests.test_docs import examples
from zero1_optim import ShardedAdamW

PAGE = Path(__file__).parents[2] / "docs/migration.rst"
BEFORE, AFTER = range(3), range(3, 6)


def recipe(name, **variables):
    names = ["line", "load", "torch zero", "fsdp2", "deepspeed", "leave", "plain"]
    variables["torch"] = torch
    exec(dict(zip(names, examples(PAGE), strict=True))[name], variables)
    return variables


def build(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    model = mlp().to(dtype)
    model[2].bias.requires_grad_(False)
    return model


def loss(model, step, dtype=torch.float32):
    """The same on every rank, so that the world size does not matter."""
    return model(batch(step, of_rank=0).to(dtype)).square().mean()


def train(model, optimizer, steps, dtype=torch.float32):
    for step in steps:
        optimizer.zero_grad()
        loss(model, step, dtype).backward()
        optimizer.step()


def resume(folder, dtype):
    """The new job. Returns the weights that the optimizer updates, after some steps."""
    os.chdir(folder)
    model = build(1, dtype)
    if dtype is torch.float32:
        optimizer = recipe("line", model=model)["optimizer"]
    else:
        optimizer = ShardedAdamW(model.parameters(), master_dtype=torch.float32)
    recipe("load", model=model, optimizer=optimizer)
    train(model, optimizer, AFTER, dtype)
    state = optimizer.state_dict()["state"]
    params = enumerate(model.parameters())
    return [state.get(n, {}).get("master_param", p.detach()) for n, p in params if p.requires_grad]


def torch_zero(dtype):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(build(0))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.02)
    train(model, optimizer, BEFORE)
    recipe("torch zero", model=model, optimizer=optimizer)
    train(model, optimizer, AFTER)
    return [param.detach() for param in model.parameters() if param.requires_grad]


def fsdp2(dtype):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, mesh = build(0), init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    train(model, optimizer, BEFORE, dtype)
    recipe("fsdp2", model=model, optimizer=optimizer)
    train(model, optimizer, AFTER, dtype)
    return [param.detach().full_tensor() for param in model.parameters() if param.requires_grad]


def deepspeed_job(stage, dtype):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(rank()))
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would be compiled
    model = build(0, dtype)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": stage},
        "bf16": {"enabled": dtype is torch.bfloat16},
        "gradient_clipping": 0.0,
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for step in (*BEFORE, *AFTER):
        if step == AFTER[0]:
            recipe("deepspeed", engine=engine)
        engine.backward(loss(engine, step, dtype))
        engine.step()
    trained = [param for param in model.parameters() if param.requires_grad]
    return list(map(deepspeed.utils.safe_get_full_fp32_param, trained))


SLOW = [pytest.mark.slow]
OPTIONAL = SLOW + [
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
]


@cpu_only
@pytest.mark.parametrize(
    "old_job, dtype",
    [
        pytest.param(torch_zero, torch.float32, id="torch zero"),
        pytest.param(fsdp2, torch.float32, id="fsdp2", marks=SLOW),
        pytest.param(fsdp2, torch.bfloat16, id="fsdp2 bf16"),
        pytest.param(partial(deepspeed_job, 1), torch.float32, id="deepspeed 1", marks=OPTIONAL),
        pytest.param(
            partial(deepspeed_job, 2), torch.bfloat16, id="deepspeed 2 bf16", marks=OPTIONAL
        ),
    ],
)
def test_training_goes_on_as_it_would_have(tmp_path, old_job, dtype):
    def old():
        os.chdir(tmp_path)
        return old_job(dtype)

    expected = run(2, old, timeout=240)[0]
    for found in run(3 if old_job is torch_zero else 2, lambda: resume(tmp_path, dtype)):
        assert_same(found, expected, 1e-6)


@cpu_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "masters"])
def test_back_to_the_plain_optimizer(tmp_path, monkeypatch, dtype):
    def step(model, optimizer, number):
        """With gradients that are the same in either dtype."""
        optimizer.zero_grad()
        sum((p * (number - 2.5)).sum() for p in model.parameters()).backward()
        optimizer.step()

    def sharded():
        os.chdir(tmp_path)
        model = build(0, dtype)
        optimizer = ShardedAdamW(model.parameters(), lr=0.02, master_dtype=torch.float32)
        for number in BEFORE:
            step(model, optimizer, number)
        recipe("leave", model=model, optimizer=optimizer)

    run(2, sharded)
    monkeypatch.chdir(tmp_path)
    model, unbroken = build(1), build(0, dtype).float()
    optimizer = recipe("plain", model=model)["optimizer"]
    reference = torch.optim.AdamW(unbroken.parameters(), lr=0.02)
    for number in AFTER:
        step(model, optimizer, number)
    for number in (*BEFORE, *AFTER):
        step(unbroken, reference, number)
    assert_same(list(model.parameters()), list(unbroken.parameters()), 1e-7)
    assert_same(optimizer.state_dict()["state"], reference.state_dict()["state"], 1e-7)
