"""WeightAverage gives what torch's AveragedModel gives."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests import simdevice
from tests.harness import SIMULATED, cpu_only, ranks, run
from tests.reference import (
    ADAMW,
    SGD,
    TINY_BUCKETS,
    Job,
    assert_same,
    bytes_sent,
    mlp,
    rank,
    size,
    train,
)
from zero1_optim import WeightAverage, load_checkpoint, save_checkpoint
from zero1_optim.__main__ import main


def warm_up(count):
    return (1 + count) / (10 + count)


def start(make_model=mlp, optimizer=None, params=None, wrap=None, **options):
    job = Job(True, make_model, size() > 1 if wrap is None else wrap, options)
    options.setdefault("bucket_cap_mb", TINY_BUCKETS)
    chosen = params(job.module) if params else job.module.parameters()
    job.opt = job.optimizer(chosen, **(optimizer or ADAMW()))
    return job


class Both:
    """Our average, and torch's in fp32."""

    def __init__(self, job, decay=0.7):
        self.module, self.ours = job.module, WeightAverage(job.opt, decay)
        how = {"multi_avg_fn": get_ema_multi_avg_fn(0 if callable(decay) else decay)}
        if callable(decay):
            how = {"avg_fn": lambda old, new, count: old.lerp(new, 1 - decay(int(count)))}
        self.theirs = AveragedModel(job.module, **how).float()
        job.opt.register_step_post_hook(lambda *_: self.update())

    def update(self):
        self.theirs.update_parameters(copy.deepcopy(self.module).float())

    def check(self):
        before = copy.deepcopy(self.module.state_dict())
        with self.ours.swapped():
            for param, expected in zip(self.module.parameters(), self.theirs.parameters()):
                assert_same(param, expected.to(param.dtype), 1e-7)
        assert_same(self.module.state_dict(), before, 0)


def averages(job):
    return job.opt.state_dict()["weight_averages"]


def held(job):
    return [e["average"] for e in job.opt._engine.local.averages.all[0].shard.parts.values()]


def strided():
    model = mlp()
    model[2].weight = nn.Parameter(model[2].weight.detach().T.contiguous().T)
    return model


@ranks(1, 3)
def test_the_values_are_torchs():
    for make_model, optimizer, options in (
        (strided, ADAMW(), {}),
        (mlp, {"cls": torch.optim.Adafactor, "lr": 0.05}, {}),
        (mlp, SGD(), {"offload_state": True, "shard_size": 1}),
        (lambda: mlp().bfloat16(), ADAMW(), {"master_dtype": torch.float32}),
    ):
        job = start(make_model, optimizer, **options)
        both = [Both(job), Both(job, warm_up)]
        for _ in range(2):
            train(job, 3)
            job.opt.state.clear()  # which is no reason to lose an average
            for each in both:
                each.check()
        assert all(part.dtype is torch.float32 for part in held(job))
        job.opt.close()


@cpu_only
@ranks(2)
def test_it_takes_a_share_and_sends_nothing():
    job = start(lambda: nn.Linear(7, 40000), bucket_cap_mb=1)

    def traffic():
        train(job, 2)
        before = bytes_sent()
        train(job, 2)
        return bytes_sent() - before

    without = traffic()
    WeightAverage(job.opt, 0.9)
    assert traffic() == pytest.approx(without, rel=0.002)
    assert sum(map(torch.numel, held(job))) == 8 * 40000 // 2


@ranks(1, 2)
def test_the_weights_come_back_after_an_exception_and_misuse_is_refused(tmp_path):
    job = start()
    average = WeightAverage(job.opt, 0.5)
    train(job)
    save_checkpoint(tmp_path, job.module, job.opt)
    before, state_dict = copy.deepcopy(job.module.state_dict()), job.opt.state_dict()
    for misuse in (
        job.opt.step,
        job.opt.close,
        lambda: job.opt.load_state_dict(state_dict),
        lambda: load_checkpoint(tmp_path, job.module, job.opt),
    ):
        with pytest.raises(RuntimeError, match="inside WeightAverage.swapped"), average.swapped():
            assert not torch.equal(job.module[0].weight, before["0.weight"])
            misuse()
        assert_same(job.module.state_dict(), before, 0)
    for decay in (1.5, -0.1, True, "0.9", float("nan")):
        with pytest.raises(ValueError, match="decay must be a number from 0 to 1"):
            WeightAverage(job.opt, decay)
    with pytest.raises(TypeError, match="use torch.optim.swa_utils.AveragedModel"):
        WeightAverage(torch.optim.SGD(mlp().parameters()), 0.5)
    with pytest.raises(TypeError, match="saved with its optimizer"):
        pickle.dumps(average)


@pytest.mark.filterwarnings("ignore::zero1_optim.NotShardedWarning")
@ranks(2)
def test_it_follows_unfreezing_new_groups_and_the_end_of_sharding(tmp_path):
    def make():
        model = mlp()
        model[0].requires_grad_(False)
        return model

    job = start(make, params=lambda module: module[:3].parameters(), wrap=False)
    job.module[4].requires_grad_(False)
    both = Both(job)
    train(job, 2)
    job.module.requires_grad_(True)
    job.opt.add_param_group({"params": job.module[4].parameters()})
    train(job, 2)
    both.check()
    job.opt.param_groups[0]["lr"] *= 1 + rank()  # so the ranks part
    train(job, 2)
    assert "nothing is sharded" in job.opt.summary()
    both.check()
    job.opt.param_groups[0]["lr"] = 0.05
    save_checkpoint(tmp_path, job.module, job.opt)
    saved = averages(job)
    train(job, 1)
    load_checkpoint(tmp_path, job.module, job.opt)
    assert_same(averages(job), saved, 0)


@ranks(1, 2)
def test_state_dicts_and_pickles_carry_it():
    job = start()
    both = Both(job)
    train(job, 3)
    kept, file = job.opt.state_dict(), io.BytesIO()
    expected = dict(enumerate(p.detach().clone() for p in both.theirs.parameters()))
    if rank() == size() - 1:
        torch.save(job.opt.state_dict(), file)
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert_same(saved["weight_averages"][0]["weights"], expected, 1e-7)
        torch.optim.AdamW(mlp().parameters()).load_state_dict(saved)
        assert_same(copy.deepcopy(job.opt).state_dict()["weight_averages"][0]["count"], 3)
    train(job, 2)
    other = start()
    other.opt.load_state_dict(kept)
    with WeightAverage(other.opt, 0.7).swapped():  # built after the load
        assert_same(list(other.module.parameters()), list(expected.values()), 1e-7)
    del kept["weight_averages"]
    job.opt.load_state_dict(kept)
    assert averages(job)[0]["count"] == 0


@cpu_only
def test_a_resume_at_another_size_and_the_export(tmp_path):
    def first():
        job = start()
        save_checkpoint(tmp_path / "none", job.module, job.opt)
        both = Both(job), Both(job, warm_up)
        train(job, 3)
        save_checkpoint(tmp_path / "run", job.module, job.opt, background=True).result()
        return [each.theirs.state_dict() for each in both]

    def second(saved):
        job = start(bucket_cap_mb=0.001)
        both = Both(job), Both(job, warm_up)
        load_checkpoint(tmp_path / "run", job.module, job.opt)
        for each, state_dict in zip(both, saved):
            each.theirs.load_state_dict(state_dict)
        train(job, 2)
        for each in both:
            each.check()
        load_checkpoint(tmp_path / "none", job.module, job.opt)
        both[0].theirs = AveragedModel(job.module, multi_avg_fn=get_ema_multi_avg_fn(0.7))
        both[0].check()
        train(job, 2)
        both[0].check()
        dist.barrier()

    saved = run(2, first)[0]
    run(3, lambda: second(saved))
    for option, theirs in zip((["--average"], ["--average-number", "1"]), saved):
        out = tmp_path / "average.safetensors"
        main(["export", *option, "--overwrite", str(tmp_path / "run"), str(out)])
        expected = {k.removeprefix("module."): v for k, v in theirs.items() if k != "n_averaged"}
        assert_same(load_file(out), expected, 1e-7)
    with pytest.raises(SystemExit):
        main(["export", "--average", str(tmp_path / "none"), str(tmp_path / "none.pt")])


@ranks(2, backend=SIMULATED)
def test_on_a_device_with_overlap_offload_and_a_scaler():
    for offload_state in (False, True):
        job = start(optimizer=ADAMW(fused=True), offload_state=offload_state)
        job.opt.overlap_gather(job.model)
        simdevice.load().delay_collectives(0.002)
        both, scaler = Both(job), torch.amp.GradScaler(simdevice.DEVICE)
        train(job, 4)
        both.check()
        assert all(part.is_cpu == offload_state for part in held(job))
        both.update = lambda: None
        scaler.scale(job.loss(0) * torch.inf).backward()
        scaler.step(job.opt)
        job.opt.zero_grad()
        both.check()
        simdevice.load().reset()
        before = simdevice.counts()["allocated"]
        with both.ours.swapped():
            assert simdevice.counts()["allocated"] == before
        job.opt.close()
