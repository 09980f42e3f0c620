"""``optimizer.state`` is the plain optimizer's on every rank, though each holds 1/N of it."""

import copy
import io
import pickle
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests import simdevice
from tests.harness import SIMULATED, cpu_only, ranks
from tests.reference import ADAMW, Job, bytes_sent, compare, generator, mlp, rank, size, train

LAYOUTS = ({}, {"partition": "tensors"}, {"bucket_cap_mb": 1})


def entries(job):
    return [job.opt.state[param] for param in job.module.parameters()]


def values(job):
    return copy.deepcopy(entries(job))


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


READS = [
    torch.Tensor.norm,
    lambda t: t.tolist(),
    lambda t: t.cpu().numpy().sum(),
    lambda t: t[3].clone(),
    lambda t: t.flip(0) * 2,
    lambda t: (t * 2 + 1).sqrt().mean(),
    lambda t: list(t.shape),
    lambda t: torch.cat([t, t]),
    lambda t: pickle.loads(pickle.dumps(t)),
    copy.deepcopy,
    through_a_file,
]


def mask_like(tensor):
    return torch.rand(tensor.shape, generator=generator(tensor.numel())) > 0.5


def assign_data(entry):
    entry["exp_avg"].data = entry["exp_avg"].data.flip(0)


def broadcast(entry):
    entry["exp_avg"].add_(rank())
    dist.broadcast(entry["exp_avg"], 0)


def average(entry):
    dist.all_reduce(entry["exp_avg_sq"].mul_(1 + rank()))


# These send no state.
FREE_EDITS = {
    "zero": lambda e: e["exp_avg"].zero_(),
    "scale": lambda e: torch._foreach_mul_([e["exp_avg"], e["exp_avg_sq"]], 0.5),
    "mask": lambda e: e["exp_avg"].mul_(mask_like(e["exp_avg"])),
    "masked fill": lambda e: e["exp_avg"].masked_fill_(mask_like(e["exp_avg"]), 0),
    "rows": lambda e: e["exp_avg"].__setitem__(torch.tensor([0, 2]), 0),
    "slice": lambda e: e["exp_avg"][1:].zero_(),
    "zeros_like": lambda e: e.update(exp_avg=torch.zeros_like(e["exp_avg"])),
    "product": lambda e: e.update(exp_avg_sq=e["exp_avg_sq"] * 2 + e["exp_avg"].square()),
    "to the host and back": lambda e: e.update({k: v.cpu().to(v.device) for k, v in e.items()}),
    "step": lambda e: e["step"].add_(float(e["step"])),
    "clear": lambda e: e.clear(),
}
EDITS = FREE_EDITS | {
    "flip": lambda e: e.update(exp_avg=e["exp_avg"].flip(0)),
    "centre": lambda e: e["exp_avg"].sub_(e["exp_avg"].mean()),
    "data": assign_data,
    "own key": lambda e: e.update(seen=e.get("seen", 0) + e["exp_avg"][:2].clone()),
    "broadcast": broadcast,
    "average": average,
}


@ranks(3, simulated=True)
def test_every_read_on_any_rank_alone():
    warnings.simplefilter("error", UserWarning)

    def between(job, step):
        if step and rank() == step % size():
            assert [list(e) for e in entries(job)] == [["step", "exp_avg", "exp_avg_sq"]] * 6
            return [read(e["exp_avg_sq"]) for e in entries(job)[:3] for read in READS], values(job)

    for options in LAYOUTS:
        compare(lambda job: train(job, between=between), optimizer=ADAMW(), **options)


@ranks(2, slow=[3])
def test_every_edit():
    warnings.simplefilter("error", UserWarning)

    def loop(job):
        seen = train(job, 1)
        for number, edit in enumerate(EDITS.values()):
            for entry in list(job.opt.state.values()):
                edit(entry)
            seen.append(values(job) if number % size() == rank() else None)
            train(job, 1)
        return seen

    for options in LAYOUTS:
        compare(loop, optimizer=ADAMW(), wrap=True, **options)


@ranks(2)
def test_a_read_does_not_depend_on_how_far_the_others_have_got():
    def loop(job):
        seen = []
        for late in (0, 1):
            train(job, 1)
            time.sleep(0.1 * (rank() == late))
            seen.append(copy.deepcopy(job.opt.state_dict()["state"]) if rank() == 0 else None)
            for entry in entries(job):
                entry["exp_avg"].mul_(3)
            seen.append(values(job) if rank() == 0 else None)
        return seen

    compare(loop, optimizer=ADAMW())


def wide():
    return nn.Sequential(nn.Linear(7, 600), nn.Linear(600, 600))


@cpu_only
@ranks(2)
def test_elementwise_edits_send_no_state_and_leave_a_share():
    job = Job(True, wide, False, {})
    job.opt = job.optimizer(job.module.parameters(), **ADAMW())
    model = sum(p.nbytes for p in job.module.parameters())

    def sent(edit):
        dist.barrier()
        start = bytes_sent()
        for entry in list(job.opt.state.values()):
            edit(entry)
        train(job, 1)
        dist.barrier()
        return bytes_sent() - start

    train(job, 2)
    usual = sent(len)
    for name, edit in EDITS.items():
        if name not in ("broadcast", "average", "own key"):
            assert (sent(edit) - usual < 0.02 * model) == (name in FREE_EDITS), name
            held = [v.nbytes for entry in job.opt.local_state().values() for v in entry.values()]
            assert 0.99 * model < sum(held) < 1.01 * model, name


@ranks(2, backend=SIMULATED)
def test_moving_the_state_to_the_host_frees_the_device_and_never_holds_all():
    job = Job(True, wide, False, {})
    job.opt = job.optimizer(job.module.parameters(), **ADAMW())
    model = sum(p.nbytes for p in job.module.parameters())
    train(job, 2)
    device, before = simdevice.load(), simdevice.counts()["allocated"]
    device.reset()
    for place, freed in (("cpu", model), (simdevice.DEVICE, model)):
        for entry in job.opt.state.values():
            entry.update({key: value.to(place) for key, value in entry.items() if value.dim()})
        assert before - simdevice.counts()["allocated"] > 0.99 * freed
    assert simdevice.counts()["peak"] < before + 0.01 * model
    train(job, 1)
    assert simdevice.counts()["allocated"] < before + 0.01 * model


@ranks(2)
def test_what_the_loop_holds_follows_the_steps():
    def loop(job):
        train(job, 1)
        state, entry = job.opt.state, entries(job)[0]
        moment, row, step = entry["exp_avg"], entry["exp_avg"][2], entry["step"]
        copied = moment.clone()
        train(job, 2)
        assert job.opt.state is state and entries(job)[0] is entry and entry["exp_avg"] is moment
        row.fill_(1)
        train(job, 1)
        return copy.deepcopy([moment, row.clone(), step, copied])

    compare(loop, optimizer=ADAMW())


@ranks(2)
def test_a_state_dict_is_an_alias_until_the_next_step_and_then_keeps_its_values():
    warnings.simplefilter("error", UserWarning)

    def loop(job):
        train(job, 2)
        saved = job.opt.state_dict()["state"]
        saved[0]["exp_avg"].zero_()
        saved[1]["exp_avg"] = saved[1]["exp_avg"] + 1
        assert saved[2]["exp_avg"].cpu().numpy().any()
        saved = saved if job.sharded else copy.deepcopy(saved)
        train(job, 2)
        return saved

    compare(loop, optimizer=ADAMW())


@ranks(2)
def test_state_outlives_its_place_in_the_groups_and_a_cast():
    def loop(job):
        train(job, 2)
        groups = job.opt.param_groups
        job.opt.param_groups = fewer = groups[:1]
        assert job.opt.param_groups is fewer
        for step in range(2):
            job.module.zero_grad()
            job.backward(job.loss(step))
            job.opt.step()
        job.opt.param_groups = groups
        job.module.zero_grad()
        job.module.half().float()
        torch.manual_seed(1)
        job.module.load_state_dict(mlp().state_dict())  # as the two sides may round apart
        train(job, 2)

    def groups(model):
        return [{"params": list(layer.parameters())} for layer in model[::2]]

    compare(loop, optimizer=ADAMW(), groups=groups)


@pytest.mark.parametrize("shared", [False, True])
@ranks(2)
def test_two_optimizers_hand_over_or_share_state(shared):
    def loop(job):
        train(job, 2)
        first, second = job.opt, job.optimizer(job.module.parameters(), **ADAMW(lr=0.02))
        second.state = state = first.state
        assert second.state is state
        for job.opt in [second, first, second] if shared else [second]:
            train(job, 2)

    compare(loop, optimizer=ADAMW(), wrap=True)


@ranks(2)
def test_local_state_is_the_ranks_share():
    job = compare(make_model=mlp, optimizer=ADAMW())
    held = job.opt.local_state()
    assert {type(v) for entry in held.values() for v in entry.values()} == {torch.Tensor}
    mine = torch.tensor([sum(entry["exp_avg"].numel() for entry in held.values())])
    dist.all_reduce(total := mine.clone())
    assert total == sum(p.numel() for p in job.module.parameters()) and mine < 0.6 * total
