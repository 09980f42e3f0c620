"""torch's private names: used in one package only, and still doing what that package expects."""

import ast
import contextlib
import copy
import functools
import importlib
import operator
import re
import sys
import types
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import zero1_optim
from tests.harness import cpu_only, ranks, run
from tests.reference import batch, clip, compare, mlp, rank, train
from zero1_optim import _torch
from zero1_optim.update.overlap import guard

SOURCE = "".join(path.read_text() for path in Path(_torch.__file__).parent.glob("*.py"))


def test_only_one_package_reaches_into_torch():
    for path in Path(zero1_optim.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if path.parent.name != "_torch" else ():
            if isinstance(node, ast.Attribute | ast.ImportFrom):
                name = ast.unparse(node) if isinstance(node, ast.Attribute) else node.module or ""
                first, *rest = name.partition("(")[0].split(".")
                private = [part for part in rest if part[:1] == "_" and not part.startswith("__")]
                assert not (first in ("torch", "dist", "nn", "Tensor") and private), (path, name)


def test_optimizers_and_tensors():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    assert not hasattr(_torch.optim.bare_step(optimizer), "hooked")
    before = sum(map(_torch.memory.version, model.parameters()))
    model[0].bias.detach().zero_()
    assert sum(map(_torch.memory.version, model.parameters())) == before + 1
    assert _torch.compiler.is_compiled(
        torch.compile(model, backend="eager")
    ) and not _torch.compiler.is_compiled(model)


@cpu_only
@ranks(1)
def test_groups_and_ddp():
    group = dist.new_group(timeout=timedelta(seconds=77))
    assert _torch.groups.group_timeout(group) == timedelta(seconds=77)
    assert _torch.groups.backend_name(group, torch.device("cpu")) == "gloo"
    started = _torch.groups.operations_started(weakref.ref(group))["gloo"]
    dist.all_reduce(torch.ones(1), group=group)
    assert _torch.groups.operations_started(weakref.ref(group)) == {"gloo": started + 1}

    model = mlp()
    model[0].requires_grad_(False)
    ddp = DistributedDataParallel(model)
    model[0].requires_grad_(True)
    assert set(_torch.ddp.parameters(ddp)) == set(model[1:].parameters())
    assert not _torch.ddp.reduces_in_its_own_way(ddp) and not _torch.join.join_config(ddp).enable
    ddp.register_comm_hook(None, allreduce_hook)
    assert _torch.ddp.reduces_in_its_own_way(ddp)


# A torch that lacks a name.


def asked_for():
    """The names that `_torch` cannot do without, relative to ``torch``."""
    calls = (n for n in ast.walk(ast.parse(SOURCE)) if isinstance(n, ast.Call))
    given = (call.args[0] for call in calls if ast.unparse(call.func) in ("private", "require"))
    return {name for each in given if isinstance(each, ast.Constant) for name in each.value.split()}


def test_this_torch_has_every_name_and_all_are_checked():
    _torch.names.check_supported()
    # These two come with the compiler, which is too slow to import for a check.
    known = asked_for() | {"_dynamo.disable", "_dynamo.callback.on_compile_start"}
    for node in ast.walk(ast.parse(SOURCE)):
        name = ast.unparse(node) if isinstance(node, ast.Attribute) else ""
        for short, full in [("torch.", ""), ("dist.", "distributed."), ("nn.", "nn.")]:
            path = full + name.removeprefix(short)
            if name.startswith(short) and re.fullmatch(r"([\w.]+\.)?_[^_][\w.]*", path):
                covered = any(
                    f"{k}.".startswith(f"{path}.") or path.startswith(f"{k}.") for k in known
                )
                assert covered, f"add {path} to its file's require()"
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch"):
            imported = [*node.module.split("."), *(alias.name for alias in node.names)]
            assert not any(part.startswith("_") for part in imported), ast.unparse(node)


def import_without(gone):
    """The package afresh, whose `_torch` finds some names missing whenever it looks for them."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "zero1_optim"]:
        del sys.modules[name]
    getter, names = operator.attrgetter, types.SimpleNamespace()
    operator.attrgetter = lambda *paths: getter(*(f"{p}_gone" if p in gone else p for p in paths))
    torch.library.Library.impl = lambda *args: None  # the first import's kernel is still there
    try:
        package = importlib.import_module("zero1_optim")
        names.attrgetter, package._torch.names.operator = operator.attrgetter, names
        return package
    finally:
        operator.attrgetter = getter


def refuses_without(gone):
    torch.__version__ = torch.torch_version.TorchVersion("9.0")
    package = import_without(gone)
    assert package.init_distributed("gloo").size == 1
    for build in (package.ShardedAdamW, lambda p: package.ShardedOptimizer(torch.optim.SGD, p)):
        with pytest.raises(RuntimeError, match="install a torch from 2.6") as caught:
            build(mlp().parameters())
        assert gone <= set(re.findall(r"torch\.([\w.]+)", str(caught.value)))


def test_without_all_of_them_the_import_works_and_an_optimizer_is_refused():
    run(1, functools.partial(refuses_without, asked_for()), backend=None)


@pytest.mark.slow
def test_and_so_without_each():
    run(1, lambda: [refuses_without({name}) for name in asked_for()], backend=None, timeout=120)


@cpu_only
@ranks(2)
def test_without_the_optional_ones_training_is_right():
    gone = {"utils._foreach_utils._foreach_supported_types", "_C._dynamo.eval_frame"}
    package = import_without(gone)
    assert not package._torch.compiler._CAN_SKIP_FRAMES
    sys.modules["tests.reference"].ShardedOptimizer = package.ShardedOptimizer
    job = compare(lambda job: train(job, between=clip))
    assert isinstance(job.opt, package.ShardedOptimizer)
    assert (
        type(job.module[0].weight.grad) not in torch.utils._foreach_utils._foreach_supported_types
    )


# Look-ups with a default, and names in strings, which would else fail silently.


def compiler_config():
    return importlib.import_module("torch._dynamo.config")  # which cannot be pickled


def test_what_is_looked_up_on_modules_and_optimizers():
    model = nn.Sequential(nn.BatchNorm1d(2))
    assert list(_torch.modules.child_modules(model)) == [model[0]]
    assert _torch.modules.module_metadata(model.state_dict())["0"]["version"] >= 2
    assert _torch.compiler.compiled_attribute(model) is None
    assert _torch.compiler.compiled_attribute(torch.compile(model, backend="eager")) == "forward"
    model[0].forward = torch.compile(model[0].forward, backend="eager")
    assert _torch.compiler.compiled_attribute(model[0]) == "forward"
    model.compile(backend="eager")
    assert _torch.compiler.compiled_attribute(model) == "_compiled_call_impl"

    optimizer, fired = torch.optim.SGD(model.parameters(), fused=True), []
    assert getattr(optimizer, _torch.optim.UNSCALES_ITSELF) is True
    optimizer.register_step_pre_hook(lambda *args: fired.append("step"))
    optimizer.register_state_dict_pre_hook(lambda *args: fired.append("state_dict"))
    _torch.optim.bare_step(optimizer)(optimizer)
    assert not fired and len(_torch.optim.optimizer_hooks(optimizer, "state_dict_pre")) == 1
    _torch.optim.clear_optimizer_hooks(optimizer)
    optimizer.step()
    optimizer.state_dict()
    assert not fired


@ranks(1, backend=None)
def test_the_scaler_asks_the_optimizer_inside_its_step():
    class Asked(torch.optim.SGD):
        def __getattr__(self, name):
            heard.append(name)
            raise AttributeError(name)

    @contextlib.contextmanager
    def inside():
        heard.append("in")
        yield
        heard.append("out")

    heard, weight, scaler = [], torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu")
    optimizer = Asked([weight])
    _torch.optim.around_scaler_step(inside)
    scaler.scale(weight.sum()).backward()
    scaler.step(optimizer)
    assert _torch.optim.UNSCALES_ITSELF in heard[heard.index("in") : heard.index("out")]


def test_the_holders_of_a_storage_are_counted():
    tensor = torch.zeros(4)
    assert _torch.memory.storage_users(tensor) == 1 and not _torch.memory.has_other_holders(tensor)
    view = tensor[1:]
    assert _torch.memory.storage_users(view) == 2 and _torch.memory.has_other_holders(tensor)


def test_what_is_looked_up_in_autograd():
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

    table, ids = nn.Embedding(3, 2), torch.tensor([1])
    node = table(ids).grad_fn
    assert _torch.autograd.is_lookup(node) and _torch.autograd.is_builtin_node(node)
    assert not _torch.autograd.is_builtin_node(Custom.apply(table.weight).grad_fn)
    assert (_torch.autograd.saved_by_lookup(node) is None) == (torch.__version__ < "2.7")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        assert _torch.autograd.saved_by_lookup(table(ids).grad_fn) is None


@ranks(1, backend=None)
def test_what_is_looked_up_in_the_compiler():
    assert _torch.compiler._CAN_SKIP_FRAMES == (torch.__version__ >= "2.7")
    assert not _torch.compiler.compiled_autograd_is_on()
    with compiler_config().patch(compiled_autograd=True):
        assert _torch.compiler.compiled_autograd_is_on()
    module = importlib.import_module("torch._dynamo.compiled_autograd")
    assert _torch.compiler.in_compiled_autograd() is False
    module.in_compiled_autograd_region = True
    assert _torch.compiler.in_compiled_autograd()

    errors, weight = [], torch.ones(1, requires_grad=True)
    _torch.autograd.on_backward_error(lambda: errors.append(_torch.autograd.running_task()))
    weight.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        weight.sum().backward()
    assert errors == [-1] and callable(_torch.names.optional("_dynamo.eval_frame.skip_code"))

    roots, loss = [], (other := torch.ones(1, requires_grad=True)).sum()
    other.register_hook(lambda grad: roots.extend(_torch.autograd.root_nodes()))
    loss.backward()
    assert roots == [loss.grad_fn] and not _torch.autograd.root_nodes()

    with pytest.raises(RuntimeError) as caught:
        guard.blank_like(weight).data_ptr()
    assert _torch.subclasses.is_about_data_pointer(caught.value)


@cpu_only
@ranks(1)
def test_what_is_looked_up_on_ddp():
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd

    def wrap(**options):
        return DistributedDataParallel(mlp(), **options)

    ddp = wrap()
    assert ddp._get_ddp_logging_data()["num_parameter_tensors"] == 6
    ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    assert _torch.ddp.reduces_in_its_own_way(ddp) and not _torch.ddp.trains_locally(ddp)
    ddp = wrap()
    state = local_sgd.PostLocalSGDState(None, dist.group.WORLD, 5)
    ddp.register_comm_hook(state, local_sgd.post_localSGD_hook)
    assert _torch.ddp.trains_locally(ddp) and not _torch.ddp.averages_in_python(ddp)
    with compiler_config().patch(optimize_ddp="python_reducer"):
        assert _torch.ddp.averages_in_python(wrap())

    model = mlp()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["0.bias"])
    ignored = _torch.ddp.ignored_parameters(DistributedDataParallel(model))
    assert list(map(id, ignored)) == [id(model[0].bias)]

    class Spy:
        def __getattr__(self, name):
            return lambda *args: asked.add(name)

    asked, ddp = set(), wrap()
    reducer = ddp.reducer
    ddp.reducer = ddp.logger = Spy()
    ddp(batch(0))
    assert asked == {*_torch.ddp.BEFORE_FORWARD, "prepare_for_backward"}
    ddp.reducer = reducer
    ddp.register_comm_hook(None, allreduce_hook)
    assert _torch.ddp.BEFORE_NEW_HOOK in asked

    ddp = copy.deepcopy(wrap())
    for _ in range(_torch.ddp.rebuilds_after(ddp)):
        ddp(batch(0)).sum().backward()
    assert _torch.ddp.rebuilds_after(ddp) is not None
    ddp(batch(0))
    assert _torch.ddp.rebuilds_after(ddp) is None


@cpu_only
@ranks(2)
def test_what_is_looked_up_on_join_and_on_a_waiting_rank():
    @contextlib.contextmanager
    def inside(join):
        heard.append([joinable for joinable, _ in _torch.join.join_members(join)])
        yield
        heard.append("left")

    heard, both = [], [DistributedDataParallel(mlp()) for _ in range(2)]
    _torch.join.around_join(inside, heard.append, lambda ddp: heard.append(both.index(ddp)))
    with Join(both):
        for ddp in both * rank():
            ddp(batch(0)).sum().backward()
    assert heard == [both, *(both if rank() else [0, 1]), 0, "left"]

    dist.all_reduce(torch.ones(1))
    if (unfinished := _torch.groups.unfinished_on_gloo()) is None:
        assert torch.__version__ < "2.9"
    else:
        store = _torch.groups.group_store(dist.group.WORLD)
        if rank():
            work = dist.barrier(async_op=True)
            unfinished = _torch.groups.unfinished_on_gloo()
            store.set("seen", unfinished[dist.group.WORLD])
            work.wait()
        else:
            assert store.get("seen") == b"barrier"
            dist.barrier()
    assert [backend.name() for backend in _torch.groups.backends_on({"cpu"})] == ["gloo"]


@cpu_only
@ranks(1)
def test_what_is_looked_up_on_dtensors_and_fsdp():
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.fsdp._flat_param import FlatParameter

    model = mlp()
    fully_shard(model[0], mesh=dist.init_device_mesh("cpu", (1,)))
    weight = model[0].weight
    assert _torch.dtensors.is_dtensor(weight) and not _torch.dtensors.is_dtensor(model[2].weight)
    assert _torch.dtensors.is_fsdp_module(model[0]) and not _torch.dtensors.is_fsdp_module(model[2])
    assert _torch.dtensors.is_sharded_by_fsdp(weight, [model[0]])
    assert _torch.dtensors.is_sharded_by_fsdp(FlatParameter(torch.zeros(1)), [])
    options = {"device_id": torch.device("cpu"), "use_orig_params": True}
    older = FullyShardedDataParallel(mlp(), **options)
    assert all(_torch.dtensors.is_sharded_by_fsdp(param, []) for param in older.parameters())


@pytest.mark.skipif(not dist.is_nccl_available(), reason="this torch was built without NCCL")
def test_what_is_looked_up_on_nccl():
    cls = dist.ProcessGroupNCCL
    assert hasattr(cls, "abort") and (hasattr(cls, "shutdown") or hasattr(cls, "_shutdown"))
    assert hasattr(cls, "_get_sequence_number_for_group") and hasattr(cls.Options(), "_timeout")
    assert "max_ctas" in _torch.backends.nccl_settings(cls.Options())
