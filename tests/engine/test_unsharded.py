"""What cannot be sharded stays plain, with DDP's result and one notice."""

import contextlib
import copy
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.harness import SIMULATED, cpu_only, ranks
from tests.reference import ADAMW, SGD, Job, assert_same, clip, generator, mlp, rank, train
from zero1_optim import NotShardedWarning, load_checkpoint, save_checkpoint


def compare_ranks(
    loop, notice, wrap=True, optimizer=None, params=None, count=1, model=mlp, **options
):
    """Each rank against the same rank with the plain optimizer. ``params`` may make the wrapper."""
    results = []
    for sharded in (False, True):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            job = Job(sharded, model, wrap, {"bucket_cap_mb": 0.002, **options})
            tensors = params(job) if params else list(job.module.parameters())
            job.opt = job.optimizer(tensors, **(optimizer or ADAMW()))
            returned = loop(job)
        state = job.opt.state_dict()["state"]
        state = {n: {k: v for k, v in e.items() if k != "master_param"} for n, e in state.items()}
        results.append(copy.deepcopy([returned, job.norms, tensors, state]))
        dist.barrier()
    if "master_dtype" in options:
        results = [result[:3] for result in results]
    assert_same(*results, tol=5e-6)
    told = [w for w in caught if w.category is NotShardedWarning]
    assert len(told) == count and all(notice in str(w.message) for w in told), caught
    # A device's backward pass runs on a thread that has no frame of the user's.
    assert not (tensors[0].is_cpu and any("zero1_optim/" in warning.filename for warning in told))
    return job


# Loops that make the replicas differ. Each begins and ends with ordinary steps.


def local_steps(job):
    with job.no_sync():
        train(job, 2)
    for param in job.module.parameters():
        dist.all_reduce(param.data.div_(2))


def through_the_module(job):
    job.opt.zero_grad()
    job.module(torch.full((7,), 1.0 + rank())).sum().backward()
    job.opt.step()


def other_rate(job):
    job.opt.param_groups[0]["lr"] *= 1 + rank()


def loaded_on_one_rank(job):
    if rank() == 1:
        job.module.load_state_dict({k: v / 2 for k, v in job.module.state_dict().items()})


def state_edited_on_one_rank(job):
    if rank() == 1:
        job.opt.state[job.module[2].weight]["exp_avg"].zero_()


def other_states_loaded(job):
    saved = copy.deepcopy(job.opt.state_dict())
    saved["state"][0]["exp_avg"] *= 1 + rank()
    job.opt.load_state_dict(saved)


def no_gradient_on_one_rank(job):
    train(job, 1, lambda job, step: job.module[0].zero_grad() if rank() else None)


def written_through_data(job):
    job.module[2].weight.data[10:20] *= 1 + rank()


def gradient_scaled_on_one_rank(job):
    train(job, 1, lambda job, step: job.module[2].weight.grad.mul_(torch.tensor(1.0 + rank())))


def gradients_clamped_differently(job):
    def between(job, step):
        nn.utils.clip_grad_value_(job.module.parameters(), 0.001 * (1 + rank()))

    train(job, 1, between)


IN_TIME = {
    local_steps: "no backward pass has averaged",
    other_rate: "lr of group 0 is 0.1 on rank 1 but 0.05 on rank 0",
    loaded_on_one_rank: "0.weight) holds other values on rank 1",
    state_edited_on_one_rank: "the state of parameter 2",
    other_states_loaded: "load different states",
    no_gradient_on_one_rank: "has a gradient on rank 0 but none on rank 1",
}
BY_SAMPLES = {
    written_through_data: "2.weight)",
    gradient_scaled_on_one_rank: "differs between the ranks at step()",
    gradients_clamped_differently: "differs between the ranks at step()",
}


def around(habit):
    def loop(job):
        train(job, 2, clip)
        habit(job)
        train(job, 2, clip)

    return loop


@pytest.mark.parametrize("wrap", [False, True], ids=["bare", "ddp"])
@ranks(2, simulated=True)
def test_replicas_that_differ_go_on_as_plain_optimizers(wrap):
    habits = IN_TIME | (BY_SAMPLES if torch.empty(0).is_cpu else {})
    for habit, notice in (habits | ({through_the_module: "model.module"} if wrap else {})).items():
        print(habit.__name__, flush=True)
        job = compare_ranks(around(habit), notice, wrap)
        assert "nothing is sharded" in job.opt.summary()
        assert not wrap or type(job.model.reducer) is dist.Reducer


@ranks(2, backend=SIMULATED)
def test_what_a_device_finds_too_late_is_an_error():
    for habit, notice in BY_SAMPLES.items():
        job = Job(True, mlp, True, {})
        job.opt = job.optimizer(job.module.parameters(), **ADAMW())
        train(job, 2)
        with pytest.raises(RuntimeError, match="found only after the step") as caught:
            habit(job)
            train(job, 2)
        assert notice in str(caught.value)
        job.opt.close()
        dist.barrier()


@ranks(2, simulated=True)
def test_masters_and_offload_stay_in_force():
    job = compare_ranks(around(local_steps), "no_sync", master_dtype=torch.float64)
    assert job.opt.state[job.module[0].weight]["master_param"].dtype is torch.float64
    job = compare_ranks(around(local_steps), "no_sync", offload_state=True)
    assert all(v.is_cpu for entry in job.opt.local_state().values() for v in entry.values())


@ranks(2)
def test_after_leaving_each_rank_steps_as_often_as_it_likes():
    def loop(job):
        with job.no_sync():
            train(job, 1 + rank())
        train(job, 1)

    compare_ranks(loop, "no_sync")


@cpu_only
@ranks(2)
def test_post_local_sgd():
    def loop(job):
        state = local_sgd.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=2)
        job.model.register_comm_hook(state, local_sgd.post_localSGD_hook)
        train(job, 4)

    compare_ranks(loop, "no backward pass has averaged")


@ranks(2, simulated=True)
def test_gradients_that_the_loop_has_averaged_itself_stay_sharded():
    def between(job, step):
        for param in job.module.parameters():
            dist.all_reduce(param.grad)

    def loop(job):
        with job.no_sync():
            train(job, between=between)

    compare_ranks(loop, "", count=0)


@pytest.mark.parametrize("where", [0, -1], ids=["last gradient", "first gradient"])
@ranks(2, simulated=True)
def test_steps_inside_backward(where):
    def loop(job):
        param = list(job.module.parameters())[where]
        param.register_post_accumulate_grad_hook(lambda param: job.opt.step())
        for step in range(3):
            job.opt.zero_grad()
            job.loss(step).backward()
            clip(job)

    compare_ranks(loop, "during backward")


@ranks(2)
def test_the_notice_as_an_error_stops_the_job_before_anything_changes():
    job = Job(True, mlp, True, {})
    job.opt = job.optimizer(job.module.parameters(), **ADAMW())
    other_rate(job)
    before = copy.deepcopy(job.module.state_dict())
    warnings.simplefilter("error", NotShardedWarning)
    with pytest.raises(NotShardedWarning, match="use the same value on every rank"):
        train(job, 1)
    assert_same(job.module.state_dict(), before, 0)


@pytest.mark.parametrize("wrap", [False, True], ids=["bare", "ddp"])
@ranks(2)
def test_a_class_that_cannot_be_sharded(wrap, tmp_path):
    def loop(job):
        calls = itertools.count(1)

        def closure():
            job.opt.zero_grad()
            job.backward(job.loss(0))
            return torch.tensor(1 / next(calls))

        job.opt.step(closure)
        if job.sharded:
            save_checkpoint(tmp_path, job.module, job.opt)
            job.opt.state.clear()
            load_checkpoint(tmp_path, job.module, job.opt)
        job.opt.step(closure)

    lbfgs = {"cls": torch.optim.LBFGS, "lr": 0.1, "max_iter": 2}
    compare_ranks(loop, "evaluates the closure itself", wrap, lbfgs)


# Tensors that are each rank's own.


def with_a_head(job):
    """Of another shape on each rank, as class centres may be."""
    job.head = nn.Parameter(torch.randn(3, 4 + rank() * job.wrapped, generator=generator(rank())))
    job.loss = lambda step: (
        (job.model(torch.full((7,), step + 1.0 + rank())) @ job.head).sin().sum()
    )
    return [*job.module[0].parameters(), job.head, *job.module[1:].parameters()]


def wrap_now(job):
    job.model, job.wrapped = DDP(job.module), True


def assert_the_rest_is_sharded(job):
    held = sum(v.numel() for e in job.opt.local_state().values() for v in e.values())
    whole = sum(v.numel() for e in job.opt.state.values() for v in e.values())
    assert held < 0.8 * whole and "reduce_scatter, in place" in job.opt.summary()


@ranks(2, simulated=True)
def test_tensors_outside_the_wrapper():
    def loop(job):
        if not job.wrapped:
            wrap_now(job)
        start = job.head.detach().clone()
        train(job, 2, clip)
        job.opt.load_state_dict(copy.deepcopy(job.opt.state_dict()))
        train(job, 2, clip)
        return start

    classes = ADAMW(), ADAMW(cls=torch.optim.Adagrad), {"cls": torch.optim.Adafactor}
    for wrap in (True, False):
        for optimizer in classes:
            job = compare_ranks(loop, "leaves 1 of its tensors", wrap, optimizer, with_a_head)
            assert_the_rest_is_sharded(job)
    compare_ranks(
        loop, "leaves 1", params=with_a_head, master_dtype=torch.float64, offload_state=True
    )


@ranks(2)
def test_a_head_that_is_added_later_and_swapped_at_every_step():
    def loop(job):
        with_a_head(job)
        job.opt.add_param_group({"params": [job.head], "lr": 0.01 * (1 + rank())})
        layouts = set()
        for _ in range(3):
            train(job, 1)
            layouts.add(job.opt._engine.layout if job.sharded else None)
            old, job.head = job.head, nn.Parameter(job.head.detach().flip(0))
            job.opt.param_groups[-1]["params"][0] = job.head
            job.opt.state[job.head] = job.opt.state.pop(old)
        return job.head.detach(), len(layouts)

    assert_the_rest_is_sharded(compare_ranks(loop, "leaves 1 of its tensors", optimizer=SGD()))


@pytest.mark.parametrize("first", ["wrapper", "optimizer"])
@ranks(2)
def test_parameters_that_ddp_ignores(first):
    def params(job):
        DDP._set_params_and_buffers_to_ignore_for_model(job.module, ["0.bias", "2.bias"])
        job.module[0].bias.data += rank()
        job.module[2].bias.requires_grad_(False).copy_(torch.arange(29).roll(rank()) / 29)
        if first == "wrapper":
            wrap_now(job)
        return list(job.module.parameters())

    def loop(job):
        if not job.wrapped:
            wrap_now(job)
        train(job)

    assert_the_rest_is_sharded(compare_ranks(loop, "leaves 1 of its", False, params=params))


@pytest.mark.parametrize("habit", [None, local_steps])
@ranks(2)
def test_a_checkpoint_keeps_what_is_each_ranks_own(habit, tmp_path):
    def start():
        job = Job(True, mlp, False, {})
        params = with_a_head(job)
        wrap_now(job)
        job.opt = job.optimizer(params, **ADAMW())
        return job

    def result(job):
        train(job, 2)
        return copy.deepcopy([job.module.state_dict(), job.head, job.opt.state_dict()])

    warnings.simplefilter("ignore", NotShardedWarning)
    train(job := start(), 2)
    with job.no_sync() if habit else contextlib.nullcontext():
        train(job, 1)
    save_checkpoint(tmp_path, job.module, job.opt)
    load_checkpoint(tmp_path, (resumed := start()).module, resumed.opt)
    assert_same(result(resumed), result(job), 0)
    assert ("nothing is sharded" in resumed.opt.summary()) == bool(habit)
    dist.barrier()
