"""torch's private names: used in one module only, and still doing what that module expects."""

import ast
import weakref
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import zero1_optim
from tests.harness import cpu_only, ranks
from tests.reference import mlp
from zero1_optim import _torch


def test_only_one_module_reaches_into_torch():
    for path in Path(zero1_optim.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if path.name != "_torch.py" else ():
            if isinstance(node, ast.Attribute | ast.ImportFrom):
                name = ast.unparse(node) if isinstance(node, ast.Attribute) else node.module or ""
                first, *rest = name.split(".")
                private = [part for part in rest if part[:1] == "_" and not part.startswith("__")]
                assert not (first in ("torch", "dist", "nn", "Tensor") and private), (path, name)


def test_optimizers_and_tensors():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    assert not hasattr(_torch.bare_step(optimizer), "hooked")
    before = sum(map(_torch.version, model.parameters()))
    model[0].bias.detach().zero_()
    assert sum(map(_torch.version, model.parameters())) == before + 1
    assert _torch.is_compiled(torch.compile(model, backend="eager")) and not _torch.is_compiled(
        model
    )


@cpu_only
@ranks(1)
def test_groups_and_ddp():
    group = dist.new_group(timeout=timedelta(seconds=77))
    assert _torch.group_timeout(group) == timedelta(seconds=77)
    assert _torch.backend_name(group, torch.device("cpu")) == "gloo"
    started = _torch.operations_started(weakref.ref(group))["gloo"]
    dist.all_reduce(torch.ones(1), group=group)
    assert _torch.operations_started(weakref.ref(group)) == {"gloo": started + 1}

    model = mlp()
    model[0].requires_grad_(False)
    ddp = DistributedDataParallel(model)
    model[0].requires_grad_(True)
    assert set(_torch.ddp_parameters(ddp)) == set(model[1:].parameters())
    assert not _torch.ddp_reduces_in_its_own_way(ddp) and not _torch.join_config(ddp).enable
    ddp.register_comm_hook(None, allreduce_hook)
    assert _torch.ddp_reduces_in_its_own_way(ddp)
