"""Loops that know nothing of us, run before and after the watcher starts."""

import abc
import contextlib
import copy
import functools
import io
import re
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim import SGD, AdamW, lr_scheduler

from tests.harness import cpu_only, ranks
from tests.reference import assert_same, batch, mlp, rank
from zero1_optim import ShardedAdamW, ShardedOptimizer
from zero1_optim.run import supervisor, vote, watcher


def adamw(params, **kw):
    return AdamW(params, lr=0.05, eps=0.1, **kw)


def train(model, *optimizers, steps=range(3), scheduler=None):
    for step in steps:
        model(batch(step)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        if scheduler:
            scheduler.step()
    return outcome(model, *optimizers)


def outcome(model, *optimizers):
    values = copy.deepcopy([model.state_dict(), *(o.state_dict() for o in optimizers)])
    dist.barrier()
    return values, [isinstance(optimizer, ShardedOptimizer) for optimizer in optimizers]


def both_ways(loops, flags=None):
    """Yields each loop's name, which optimizers were sharded, and our warnings."""

    def run(loop):
        torch.manual_seed(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return *loop(), [str(warning.message) for warning in caught]

    expected = list(map(run, loops))
    watcher.start(flags or {}, None)
    for loop, (values, _, usual) in zip(loops, expected):
        print(loop.__name__, flush=True)
        actual, sharded, warned = run(loop)
        assert_same(actual, values)
        yield loop, sharded, [text for text in warned if text not in usual]


def optimizer_first():
    model = mlp()
    optimizer = adamw(model.named_parameters())
    group, defaults, optimizer.label = optimizer.param_groups[0], optimizer.defaults, "mine"
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=9)
    steps = []
    optimizer.register_step_post_hook(lambda *args: steps.append(group["lr"]))
    result = train(DDP(model), optimizer, scheduler=scheduler)
    assert len(set(steps)) == len(steps) == 3 and optimizer.label == "mine"
    assert optimizer.param_groups[0] is group and optimizer.defaults is defaults
    assert isinstance(optimizer, AdamW) and type(optimizer).__name__ == "AdamW"
    assert type(type(optimizer)([torch.ones(1)], lr=1.0)) is AdamW
    return result


def resumed():
    model = DDP(mlp())
    (_, saved), _ = train(model, adamw(model.parameters()))
    optimizer = adamw(model.parameters())
    optimizer.load_state_dict(saved)
    return train(model, optimizer, steps=range(3, 6))


def accumulating_with_a_scaler():
    """As Accelerate does it, with a ``step`` that was looked up beforehand."""
    model = DDP(mlp())
    optimizer = adamw(model.parameters(), fused=True)
    optimizer.step = functools.partial(optimizer.step)
    scaler, calls = torch.amp.GradScaler(batch(0).device.type, 1024.0), []
    optimizer.register_step_post_hook(lambda *args: calls.append(1))
    for step in range(4):
        with model.no_sync():
            scaler.scale(model(batch(step + 9)).square().mean()).backward()
        local = model.module[0].bias.grad.clone()
        overflow = torch.inf if (step, rank()) == (2, 1) else 1
        scaler.scale(model(batch(step)).square().mean() * overflow).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        first = local if step == 0 else first  # noqa: F821
    values, sharded = outcome(model, optimizer)
    return [values, first, scaler.get_scale(), calls], sharded


def reset_by_its_constructor():
    model = DDP(mlp())
    optimizer = adamw(model.parameters())
    train(model, optimizer)
    loss = model(batch(9)).mean()
    optimizer.__init__(model.parameters(), lr=0.02, eps=0.1)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.05)
    optimizer.step()
    optimizer.__init__(model.parameters(), lr=0.03, eps=0.1)
    return train(model, optimizer)


def with_a_closure():
    model = DDP(mlp())
    optimizer = adamw(model.parameters())

    def closure():
        optimizer.zero_grad()
        (loss := model(batch(len(losses))).square().mean()).backward()
        return loss.detach()

    losses = []
    for _ in range(3):
        losses.append(optimizer.step(closure))
    values, sharded = outcome(model, optimizer)
    return [values, losses], sharded


def two_optimizers_in_one_wrapper():
    model = DDP(mlp())
    first, rest = model.module[0], model.module[1:]
    return train(model, adamw(first.parameters()), SGD(rest.parameters(), 0.05, 0.9))


def one_optimizer_over_two_wrappers():
    model = mlp()
    model[0].bias.requires_grad_(False)
    model = nn.Sequential(DDP(model[:2]), DDP(model[2:]))
    return train(model, adamw(model.parameters()))


def a_group_added_later():
    model = DDP(mlp(), process_group=dist.new_group())
    optimizer = adamw(model.module[1:].parameters())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*keeps averaging")
        train(model, optimizer)
    optimizer.add_param_group({"params": model.module[0].parameters(), "lr": 0.01})
    return train(model, optimizer)


class Sharpness(torch.optim.Optimizer):
    """A wrapper that shares its groups with the optimizer inside, as SAM does."""

    def __init__(self, params):
        super().__init__(params, {})
        self.inner = adamw(self.param_groups)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.param_groups[0]["lr"] *= 0.5
        self.inner.step()


def inside_a_wrapper():
    model = DDP(mlp())
    optimizer = Sharpness(model.parameters())
    train(model, optimizer)
    return outcome(model, optimizer.inner)


class Averaging(abc.ABC, torch.optim.Optimizer):
    """Has a method that needs the state, attributes, and a ``zero_grad`` of its own."""

    KIND = "averaging"

    def __init__(self, params):
        super().__init__(params, {})
        self.steps, self.rate, self.cleared = 0, None, []

    @property
    def twice(self):
        return 2 * self.steps

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for param in self.param_groups[0]["params"]:
            param.sub_(param.grad, alpha=self.rate or 0.5)
            self.state[param].setdefault("sum", torch.zeros_like(param)).add_(param)

    @torch.no_grad()
    def eval(self):
        for param in self.param_groups[0]["params"]:
            param.copy_(self.state[param]["sum"] / self.steps)

    def zero_grad(self):
        super().zero_grad()
        self.cleared.append(True)


def a_class_of_its_own_behind_a_proxy():
    """The proxy is made as Lightning makes its own."""
    model = DDP(mlp())
    optimizer = Averaging(model.parameters())
    forwarding = {"__getattr__": lambda self, name: getattr(optimizer, name)}
    proxy = object.__new__(type("Proxy", (optimizer.__class__,), forwarding))
    train(model, optimizer)
    optimizer.rate = 2.0
    train(model, optimizer)
    proxy.eval()
    optimizer.zero_grad()
    assert (optimizer.KIND, optimizer.twice, optimizer.cleared) == ("averaging", 12, [True])
    return outcome(model, proxy)[0], outcome(model, optimizer)[1]


def uneven_inputs_later():
    model = DDP(mlp())
    train(model, optimizer := adamw(model.parameters()))
    with model.join(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*keeps averaging")
        for step in range(2 + rank()):
            optimizer.zero_grad()
            model(batch(step)).square().mean().backward()
            optimizer.step()
    return outcome(model)[0], outcome(model, optimizer)[1]


def pickled_whole():
    model = DDP(mlp())
    optimizer = adamw(model.parameters())
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    train(model, optimizer, scheduler=scheduler)
    torch.save([model, optimizer, scheduler, optimizer.state_dict()], file := io.BytesIO())
    dist.barrier()
    assert b"zero1" not in file.getvalue()
    assert type(copy.deepcopy(optimizer)) is AdamW
    dist.barrier()
    model, optimizer, scheduler, _ = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(optimizer) is AdamW and scheduler.optimizer is optimizer
    return train(DDP(model.module), optimizer, scheduler=scheduler)


def a_forward_pass_on_one_rank():
    model = DDP(mlp())
    optimizer = adamw(model.parameters())
    with briefly_waiting():
        if rank() == 0:
            with model.no_sync():
                model(batch(0))
        dist.barrier()
    return train(model, optimizer)


def a_slow_rank():
    model = DDP(mlp())
    optimizer = adamw(model.parameters())
    with briefly_waiting():
        time.sleep(0.3 * rank())
        train(model, optimizer, steps=[0])
    return train(model, optimizer)


@contextlib.contextmanager
def briefly_waiting():
    usual, vote.WAIT_SECONDS = vote.WAIT_SECONDS, 0.05
    yield
    vote.WAIT_SECONDS = usual


@ranks(2, timeout=120)
def test_loops_give_the_same_result_sharded():
    loops = [
        optimizer_first,
        resumed,
        reset_by_its_constructor,
        with_a_closure,
        two_optimizers_in_one_wrapper,
        one_optimizer_over_two_wrappers,
        a_group_added_later,
        inside_a_wrapper,
        a_class_of_its_own_behind_a_proxy,
        uneven_inputs_later,
        a_forward_pass_on_one_rank,
        a_slow_rank,
        state_that_one_rank_holds,
    ]
    if batch(0).is_cpu:
        loops += [accumulating_with_a_scaler, pickled_whole]
    for _, sharded, warned in both_ways(loops):
        assert all(sharded) and not warned


def because(reason):
    def mark(loop):
        loop.reason = reason
        return loop

    return mark


@because("LBFGS goes on as the plain optimizer")
def lbfgs_after_adamw():
    model = DDP(mlp())
    train(model, earlier := adamw(model.parameters()))
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2)

    def closure():
        earlier.zero_grad()
        model(batch(0)).square().mean().backward()
        return torch.tensor(1.0)

    for _ in range(2):
        optimizer.step(closure)
    return outcome(model)


@because("shape (3,), as no DistributedDataParallel wrapper")
def a_tensor_outside():
    model = DDP(mlp())
    return train(model, adamw([*model.parameters(), torch.zeros(3, requires_grad=True)]))


@because("shape (2,)")
def reset_with_a_tensor_outside():
    model = DDP(mlp())
    train(model, optimizer := adamw(model.parameters()))
    own = torch.full((2,), 1.0 + rank(), requires_grad=True)
    optimizer.__init__([*model.parameters(), own], lr=0.02, eps=0.1)
    values, sharded = train(model, optimizer)
    return [values, own], sharded


@because("shape (37,)")
def an_ignored_parameter():
    model = mlp()
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["0.bias"])
    model, optimizer = DDP(model), adamw(model.parameters())
    for step in range(3):  # without clipping, which would make the other weights differ too
        model(batch(step)).square().mean().backward()
        optimizer.step()
    return outcome(model, optimizer)


@because("in a different order on each rank")
def from_a_set():
    model = DDP(mlp())
    return train(model, adamw(list(model.parameters())[:: 1 - 2 * rank()]))


@because("lr of group 0 is")
def different_rates():
    model = DDP(mlp())
    return train(model, SGD(model.parameters(), 0.1 + rank()))


def state_that_one_rank_holds():
    model = DDP(mlp())
    optimizer = adamw(model.parameters())
    state = optimizer.state if rank() == 1 else None
    result = train(model, optimizer)
    assert state is None or len(state) == 6
    return result


@because("some rank has no such optimizer")
def an_optimizer_on_one_rank():
    model = DDP(mlp())
    with briefly_waiting():
        return train(model, *[SGD(model.parameters(), 0.1)][rank() :], steps=range(5))


@because("under Join")
def uneven_inputs():
    model = DDP(mlp())
    optimizer = adamw(model.parameters())
    with model.join():
        for step in range(2 + rank()):
            model(batch(step)).square().mean().backward()
            optimizer.step()
    return outcome(model, optimizer)


@because("no backward pass has averaged")
def post_local_sgd():
    model = DDP(mlp())
    state = local_sgd.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=1)
    model.register_comm_hook(state, local_sgd.post_localSGD_hook)
    return train(model, adamw(model.parameters()))


class TakingTurns(torch.optim.Optimizer):
    """Each rank updates some of the parameters, as in the distributed versions of Muon."""

    def step(self):
        for index, param in enumerate(self.param_groups[0]["params"]):
            if index % 2 == rank():
                param.data.sub_(param.grad)
            dist.broadcast(param.data, index % 2)


@because(None)
def sharded_by_others():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DDP(mlp())
    zero = ZeroRedundancyOptimizer(model.parameters(), AdamW)
    zero.state_dict = dict
    values, sharded = train(model, zero, TakingTurns(model.parameters(), {}))
    return values, [*sharded, isinstance(zero.optim, ShardedOptimizer)]


@because(None)
def no_wrapper():
    model = mlp()
    return train(model, adamw(model.parameters()))


@cpu_only
@ranks(2, timeout=120)
def test_what_cannot_be_sharded_stays_plain_with_one_warning():
    loops = [
        lbfgs_after_adamw,
        a_tensor_outside,
        reset_with_a_tensor_outside,
        an_ignored_parameter,
        different_rates,
        post_local_sgd,
        from_a_set,
        uneven_inputs,
        sharded_by_others,
        no_wrapper,
        an_optimizer_on_one_rank,
    ]
    for loop, sharded, warned in both_ways(loops):
        assert loop in loops[:6] or not any(sharded)  # the optimizer itself deals with those
        told = bool(loop.reason) and (rank() == 0 or loop is not an_optimizer_on_one_rank)
        assert len(warned) == told, warned
        assert all(loop.reason in text for text in warned), warned


def lines_of(loop):
    """What we print while it runs."""
    with contextlib.redirect_stderr(io.StringIO()) as stream, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loop()
    return stream.getvalue().splitlines()


def one_of_ours():
    model = DDP(mlp())
    train(model, ShardedAdamW(model.parameters()))


def fully_sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(mlp(), mesh=init_device_mesh("cpu", (2,)))
    optimizer = adamw(model.parameters())
    model(batch(0)).sum().backward()
    optimizer.step()
    assert type(optimizer) is AdamW


def beside_one_that_shards_itself():
    model = DDP(mlp())
    first, rest = model.module[0], model.module[1:]
    train(model, adamw(first.parameters()), TakingTurns(rest.parameters(), {}))


def parting_later():
    model = DDP(mlp())
    train(model, optimizer := adamw(model.parameters()))
    optimizer.param_groups[0]["lr"] += rank()
    train(model, optimizer)


def around_the_wrapper():
    model = DDP(mlp())
    train(model.module, adamw(model.parameters()))


def overflowing_at_first():
    model = DDP(mlp())
    optimizer, scaler = adamw(model.parameters(), fused=True), torch.amp.GradScaler("cpu")
    for factor in (torch.inf, 1, 1):
        optimizer.zero_grad()
        scaler.scale(model(batch(0)).mean() * factor).backward()
        scaler.step(optimizer)
        scaler.update()


AT = r" at test_watcher\.py:\d+"
SHARDED = rf"sharded AdamW{AT} \([\d,]+ parameters\) over 2 ranks: each keeps .* and saves"
LEFT = f"left AdamW{AT} unsharded: "
LINES = {
    two_optimizers_in_one_wrapper: [SHARDED, rf"sharded SGD{AT} \(1,192 parameters\) over 2"],
    inside_a_wrapper: [SHARDED, f"Sharpness{AT} passes its work to AdamW"],
    one_of_ours: [f"sharded AdamW{AT} .* this one keeps .* the script shards it itself"],
    overflowing_at_first: [SHARDED],
    no_wrapper: [f"{LEFT}no DistributedDataParallel wrapper covers"],
    around_the_wrapper: [f"{LEFT}the ranks have not all called"],
    beside_one_that_shards_itself: [f"left TakingTurns{AT} unsharded: its code", SHARDED],
    lbfgs_after_adamw: [SHARDED, f"left LBFGS{AT} unsharded: .*closure"],
    different_rates: [f"left SGD{AT} unsharded: lr of group 0"],
    parting_later: [SHARDED, f"{LEFT}lr of group 0"],
    a_tensor_outside: [f"{SHARDED}.*; it has 1 tensor outside DistributedDataParallel"],
}


@cpu_only
@ranks(2)
def test_each_optimizer_has_a_true_line():
    watcher.start({})
    for loop, patterns in LINES.items():
        lines = lines_of(loop)
        assert len(lines) == len(patterns) * (rank() == 0), (loop, lines)
        for line, pattern in zip(lines, patterns):
            assert re.match(f"zero1_optim: {pattern}", line), (line, pattern)


@cpu_only
@ranks(2)
def test_require_ends_the_job_at_what_is_left_unsharded():
    watcher.start({}, require=True)
    for loop in list(LINES)[:4]:
        lines_of(loop)
    for loop in list(LINES)[4:]:
        with pytest.raises(SystemExit, match=f"--require failed: .*{AT} (unsharded|has 1 tensor)"):
            lines_of(loop)
        dist.barrier()


@cpu_only
@ranks(2)
def test_a_job_that_ends_before_an_optimizer_is_decided(tmp_path):
    (notes := tmp_path / str(rank())).touch()
    watcher.start({}, str(notes), require=True)
    lines_of(a_slow_rank)  # whose first step is plain
    assert supervisor.unmet_requirement(supervisor.read_notes(notes)) is None
    model = DDP(mlp())
    train(model.module, SGD(model.parameters()), steps=[0])
    assert supervisor.unmet_requirement(supervisor.read_notes(notes)).startswith("left SGD at")


@cpu_only
@pytest.mark.slow
@ranks(2)
def test_fsdp_is_left_alone():
    watcher.start({})
    assert ["FSDP" in line for line in lines_of(fully_sharded)] == [True] * (rank() == 0)


@cpu_only
@ranks(1)
def test_one_rank_is_left_alone():
    watcher.start({})
    (line,) = lines_of(optimizer_first)
    assert re.search(f"{LEFT}there is only one rank$", line)


def by_hand(average=True):
    model = mlp()
    optimizer = adamw(model.parameters())
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
    for step in range(4):
        model(batch(step)).square().mean().backward()
        for param in model.parameters() if average else ():
            dist.all_reduce(param.grad.div_(2))
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    held = sum(e["exp_avg"].numel() for e in getattr(optimizer, "local_state", dict)().values())
    values, _ = outcome(model, optimizer)
    return values, 0 < held < sum(param.numel() for param in model.parameters())


@ranks(2)
def test_a_script_that_all_reduces_by_hand():
    def never_averaging():
        return by_hand(average=False)

    loops = both_ways([by_hand, never_averaging], {"grad_sync": "external"})
    assert [(sharded, len(warned)) for _, sharded, warned in loops] == [(True, 0), (False, 1)]


@ranks(2)
def test_flags_reach_the_optimizer():
    def loop():
        model = DDP(mlp().bfloat16())
        optimizer = adamw(model.parameters())
        model(batch(0).bfloat16()).sum().backward()
        optimizer.step()
        assert {s["exp_avg"].dtype for s in optimizer.state.values() if s} == {torch.float32}
        assert "partition: tensors" in optimizer.summary()
        dist.barrier()

    flags = {"master_dtype": "fp32", "partition": "tensors", "grad_sync": "external"}
    watcher.start(flags)
    assert all("gradients: external" in line for line in lines_of(loop))


@ranks(2)
def test_a_resume_keeps_master_weights():
    def build(wrap=DDP):
        torch.manual_seed(0)
        return (model := wrap(mlp().bfloat16())), adamw(model.parameters())

    def steps(model, optimizer):
        for step in range(3):
            optimizer.zero_grad()
            model(batch(step).bfloat16()).square().mean().backward()
            optimizer.step()
        return outcome(model, optimizer)[0]

    watcher.start({"master_dtype": "fp32"}, None)
    weights, state = steps(*(unbroken := build()))
    model, optimizer = build()
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    optimizer.load_state_dict(optimizer.state_dict())  # as Accelerate does
    assert_same(steps(model, optimizer), steps(*unbroken), 0)

    model, plain = build(wrap=lambda model: model)
    plain.load_state_dict(state)
    assert steps(model, plain)[1]["state"][0]["exp_avg"].dtype == torch.bfloat16


def compiled():
    model = torch.compile(DDP(mlp()), backend="aot_eager")
    optimizer = adamw(model.parameters())
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    return train(model, optimizer)


def compiled_inside_and_around():
    model = DDP(torch.compile(mlp(), backend="aot_eager"))
    optimizer = adamw(model.parameters())

    @torch.compile(backend="aot_eager")
    def step(inputs):
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for index in range(3):
        step(batch(index))
    return outcome(model, optimizer)


@cpu_only
@pytest.mark.slow
@ranks(2, timeout=280)
def test_compiled_loops():
    for _, sharded, warned in both_ways([compiled, compiled_inside_and_around]):
        assert all(sharded), warned


class Descent(torch.optim.Optimizer):
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.data.sub_(param.grad)


def descent(params):
    return Descent(params, {})


@cpu_only
@pytest.mark.slow
@ranks(1, timeout=280)
def test_an_optimizer_that_only_steps_compiled_has_a_line():
    def loop(make, fullgraph):
        optimizer = make((model := mlp()).parameters())
        step = torch.compile(lambda: optimizer.step(), backend="aot_eager", fullgraph=fullgraph)
        for index in range(3):
            model(batch(index)).square().mean().backward()
            step()

    watcher.start({})
    for make, fullgraph in ((adamw, False), (descent, True)):
        (line,) = lines_of(functools.partial(loop, make, fullgraph))
        assert re.search(f"{AT} unsharded: no DistributedDataParallel wrapper", line)


@cpu_only
@pytest.mark.slow
@ranks(2, timeout=280)
def test_lightnings_manual_optimization():
    from tests.lightning_jobs import assert_same_fit, fit
    from tests.test_lightning import UNUSED, Adversaries

    expected = fit(UNUSED, Adversaries)
    watcher.start({}, None)
    actual = fit(UNUSED, Adversaries)
    assert all(isinstance(optimizer, ShardedOptimizer) for optimizer in actual.optimizers)
    assert_same_fit(actual, expected, tol=1e-5)


@ranks(2)
def test_a_new_group_that_ddp_does_not_cover_stays_each_ranks_own():
    def loop():
        model, own = DDP(mlp()), nn.Parameter(torch.ones(3) * rank())
        train(model, optimizer := adamw(model.parameters()))
        optimizer.add_param_group({"params": own})
        own.square().sum().backward()
        values, sharded = train(model, optimizer)
        return [values, own], sharded

    ((_, sharded, warned),) = both_ways([loop])
    assert all(sharded) and ["leaves 1 of its tensors" in text for text in warned] == [True]
