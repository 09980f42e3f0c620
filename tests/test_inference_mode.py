"""A tensor made in inference mode cannot be written outside it, and the mode is per thread."""

import pytest
import torch

from tests.harness import ranks
from tests.reference import ADAMW, SGD, clip, compare, mlp, rank, train, use_native_transport
from zero1_optim import load_checkpoint, save_checkpoint


def after_backward(job, step):
    job.backward(job.loss(step))
    with torch.inference_mode():
        clip(job)
        job.opt.step()


def with_backward(job, step):
    loss = job.loss(step)
    with torch.inference_mode():
        job.backward(loss)
        clip(job)
        job.opt.step()


def assigned(job, step):
    with torch.inference_mode():
        for param in list(job.module.parameters())[rank() :]:
            param.grad = torch.full_like(param, (1 + rank() + step) / 50)
    average_and_step(job)


@torch.inference_mode()
def average_and_step(job):
    if not job.sharded:
        job.average()
    job.opt.step()


@pytest.mark.parametrize("native", [False, True], ids=["pairwise", "native"])
@pytest.mark.parametrize("one_step", [after_backward, with_backward, assigned])
@ranks(2)
def test_steps_in_inference_mode(one_step, native):
    def loop(job):
        if job.sharded and overlap:
            job.opt.overlap_gather(job.module)
        for step in range(4):
            job.opt.zero_grad()
            if step % 2 and not overlap:  # AdamW's state has to stay in the mode
                job.backward(job.loss(step))
                clip(job)
                job.opt.step()
            else:
                one_step(job, step)

    if native:
        use_native_transport()
    for overlap in (False, True):
        for options in ({}, {"partition": "tensors"}, {"grad_sync": "all_reduce"}):
            compare(loop, optimizer=ADAMW() if overlap else SGD(momentum=0), **options)


@ranks(2)
def test_an_optimizer_built_in_inference_mode_trains_outside_it():
    def loop(job):
        with torch.inference_mode():
            job.opt = job.optimizer(job.module.parameters(), **SGD())
        train(job, between=clip)

    compare(loop)


@pytest.mark.parametrize("sharded_file", [False, True], ids=["state_dict", "checkpoint"])
@ranks(1, 2)
def test_state_loaded_in_inference_mode_trains_outside_it(sharded_file, tmp_path):
    def strided():
        model = mlp()
        model[2].weight.data = model[2].weight.data.t().contiguous().t()
        return model

    def loop(job):
        train(job, 2)
        if job.sharded and sharded_file:
            with torch.inference_mode():
                save_checkpoint(tmp_path / "last", job.module, job.opt)
                load_checkpoint(tmp_path / "last", job.module, job.opt)
        elif job.sharded:
            with torch.inference_mode():
                job.opt.load_state_dict(job.opt.state_dict())
        train(job, 2)

    compare(loop, strided, ADAMW())
