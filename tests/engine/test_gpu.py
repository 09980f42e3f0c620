"""NCCL on every GPU present, and two gloo ranks that share one. These skip without a GPU."""

import copy
import gc
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests import hazards
from tests.gradients.test_tied_embeddings import Language, spy
from tests.harness import ranks, run
from tests.reference import ADAMW, Job, assert_same, clip, compare, mlp, rank, train
from zero1_optim import ShardedAdamW
from zero1_optim.comm.transport.native import Native

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def on_gpu():
    return mlp().cuda()


def scaled(job):
    scaler = torch.amp.GradScaler("cuda")
    if job.sharded:
        job.opt.overlap_gather(job.model)
    seen = []
    for step in range(4):
        job.opt.zero_grad()
        job.backward(scaler.scale(job.loss(step) * (torch.inf if (step, rank()) == (1, 0) else 1)))
        scaler.unscale_(job.opt)
        seen.append(clip(job).nan_to_num(0, 0))
        if step == 2 and rank() == 0:
            seen += [
                job.module[2].weight.grad.clone(),
                job.opt.state_dict()["state"][2]["exp_avg"].clone(),
            ]
        scaler.step(job.opt)
        scaler.update()
    return seen


def every_mode():
    for partition in ("elements", "tensors"):
        for wrap, grad_sync in [
            (False, "auto"),
            (False, "all_reduce"),
            (True, "auto"),
            (True, "reduce_scatter"),
        ]:
            options = {"wrap": wrap, "grad_sync": grad_sync, "partition": partition, "tol": 1e-5}
            compare(lambda job: train(job, between=clip), on_gpu, **options)
            compare(scaled, on_gpu, ADAMW(), **options)
    compare(lambda job: (job.module.cuda(), train(job))[1], optimizer=ADAMW(fused=True), tol=1e-5)


def on_two_streams():
    """The lookup and one layer run on a stream of their own, which lags far behind."""
    side = torch.cuda.Stream()

    def look_up(embedding, ids):
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            hidden = embedding(ids).sin()
            hidden.register_hook(lambda grad: torch.cuda._sleep(50_000_000))
            hidden = hidden.clone()
        main.wait_stream(side)
        return hidden

    taken = spy()
    compare(lambda job: train(job, between=clip), lambda: Language(look_up).cuda(), tol=1e-5)
    assert taken


def without_waiting_for_the_device():
    model = on_gpu()
    optimizer = ShardedAdamW(model.parameters())
    inputs = torch.randn(5, 7, device="cuda")
    for step in range(5):
        torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")
        optimizer.zero_grad()
        model(inputs).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
    with pytest.raises(RuntimeError, match="synchronizing"):
        inputs.sum().item()
    torch.cuda.set_sync_debug_mode("default")


def one_optimizer_after_another():
    for _ in range(3):
        compare(make_model=on_gpu, tol=1e-5)
        gc.collect()
        dist.barrier()
    compare(make_model=on_gpu, tol=1e-5).opt.close()
    compare(make_model=on_gpu, tol=1e-5)


@pytest.mark.parametrize("wrap", [False, True])
@ranks(2, backend="nccl")
def test_saving_while_the_peer_runs_ahead(wrap):
    """More tensors are copied than torch has streams, while the peer's collective waits."""

    def deep():
        return nn.Sequential(*(nn.Linear(7, 7) for _ in range(40))).cuda()

    def save(job, step):
        if rank() == 0:
            time.sleep(0.2)
            saved = copy.deepcopy(job.opt.state_dict()["state"])
        dist.barrier() if step % 2 else None
        return saved if rank() == 0 else None

    def loop(job):
        return [(train(job, 1), save(job, step)) for step in range(4)]

    compare(loop, deep, ADAMW(), wrap=wrap, tol=1e-5, timeout=timedelta(seconds=20))


def overlapping_with_a_first_read_on_another_stream():
    side, all_gather = torch.cuda.Stream(), Native.all_gather

    def late(*args):
        time.sleep(0.05 * rank())
        return all_gather(*args)

    def loop(job):
        if job.sharded:
            job.opt.overlap_gather(job.model)
        seen = []
        for _ in range(3):
            train(job, 1)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                seen.append(job.module[0].bias.clone())
            seen.append([p.detach().clone() for p in job.module.parameters()])
            torch.cuda.synchronize()
        return seen

    Native.all_gather = late
    compare(loop, on_gpu, bucket_cap_mb=1, tol=1e-5)


@pytest.mark.parametrize(
    "job",
    [
        overlapping_with_a_first_read_on_another_stream,
        on_two_streams,
        without_waiting_for_the_device,
        one_optimizer_after_another,
    ],
)
def test_nccl(job):
    run(2, job, backend="nccl")


@pytest.mark.parametrize("name", hazards.SCENARIOS)
def test_what_could_hang(name):
    hazards.SCENARIOS[name].run("nccl", timeout=120)


@pytest.mark.skipif(torch.cuda.device_count() < 4, reason="needs four GPUs")
@ranks(2, backend="nccl")
def test_each_process_drives_two_gpus():
    def spread():
        model = mlp().to(rank())
        model[2:].to(2 + rank())
        model[2].register_forward_pre_hook(lambda layer, inputs: inputs[0].to(2 + rank()))
        return model

    def loop(job):
        train(job)
        return job.module.cpu().state_dict()

    ours = Job(True, spread, False, {})
    ours.opt = ours.optimizer(ours.module.parameters(), **ADAMW())
    plain = Job(False, lambda: mlp().to(rank()), False, {})
    plain.opt = plain.optimizer(plain.module.parameters(), **ADAMW())
    assert_same(loop(ours), loop(plain), 1e-5)


def test_nccl_on_every_gpu():
    run(max(torch.cuda.device_count(), 2), every_mode, backend="nccl", timeout=240)


def test_two_gloo_ranks_on_one_gpu():
    run(2, every_mode, backend="gloo", timeout=240)
