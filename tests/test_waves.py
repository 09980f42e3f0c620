"""On the CPU, several buckets leave in one go."""

import gc
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.harness import cpu_only, ranks
from tests.reference import batch, clip, compare, rank, train
from zero1_optim import ShardedOptimizer
from zero1_optim.parameters import Layout, Parameters
from zero1_optim.plan import make_plan

WIDTH = 32
ONE_LAYER_MB = 4 * WIDTH**2 / 2**20


def chain():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(8)))


@cpu_only
@ranks(2)
def test_gradients_leave_during_backward_two_buckets_at_a_time():
    model = chain()
    optimizer = ShardedOptimizer(torch.optim.SGD, model.parameters(), bucket_cap_mb=ONE_LAYER_MB)
    waiting = []

    def count(grad):
        waiting.append(sum(type(p.grad) is torch.Tensor for p in model.parameters()))

    for _ in range(2):
        x = batch(0, WIDTH)
        for layer in model:
            x = layer(x)
            x.register_hook(count)
        x.sum().backward()
        optimizer.zero_grad()
    assert waiting == [0, 1] * 8


@ranks(3)
def test_ranks_that_stop_at_different_places_within_a_wave():
    def loop(job):
        for step in range(6):
            job.opt.zero_grad(set_to_none=step != 3)
            used = job.module[(step + rank()) % 4 :]
            job.backward(used(batch(step, WIDTH)).square().mean())
            clip(job)
            job.opt.step()

    compare(loop, chain, bucket_cap_mb=ONE_LAYER_MB)


@pytest.mark.parametrize("ending", ["close", "del"])
@ranks(2)
def test_a_wave_that_nobody_awaited_does_not_harm_the_other_optimizers(ending):
    def fail(grad):
        raise torch.OutOfMemoryError("out of memory")

    def loop(job):
        model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(3)))
        doomed = ShardedOptimizer(torch.optim.SGD, model.parameters())
        x = model[0](torch.ones(1024))
        x.register_hook(fail)
        time.sleep(0.2 * rank())
        with pytest.raises(torch.OutOfMemoryError):
            model[1:](x).sum().backward()
        if ending == "close":
            doomed.close()
        del doomed, model, x
        gc.collect()
        train(job, between=clip)

    compare(loop)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(st.integers(0, 600), min_size=1, max_size=20), st.integers(0, 3000))
def test_waves_keep_the_order_and_the_limits(numels, limit_bytes):
    params = Parameters([{"params": [torch.ones(n, requires_grad=True) for n in numels]}])
    for partition in ("elements", "tensors"):
        layout = Layout(params, make_plan(params.specs(), 3, partition, 800), 0)
        waves = list(layout.waves(layout.plan.buckets, limit_bytes, owner_bytes=800))
        assert sum(waves, []) == list(layout.plan.buckets) and all(waves)
        for wave in (wave for wave in waves if len(wave) > 1):
            assert limit_bytes and sum(map(layout.nbytes, wave)) <= limit_bytes
            for owner in range(3):
                assert sum(layout.nbytes(b) for b in wave if b.owner == owner) <= 800
