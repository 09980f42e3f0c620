"""On the CPU, several buckets leave in one go."""

import dataclasses
import time
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.harness import cpu_only, ranks
from tests.reference import batch, clip, compare, rank
from zero1_optim import ShardedOptimizer
from zero1_optim.gradients.round import Round
from zero1_optim.layout import plan, traits
from zero1_optim.layout.parameters import Layout, Parameters, Partition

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


@cpu_only
@ranks(2)
def test_two_buckets_are_in_flight_at_most_and_one_for_an_owner():
    sizes = [WIDTH**2 * eighths // 8 for eighths in [8, 5, 3, 8, 3, 5] * 3]
    params = [torch.ones(size, requires_grad=True) for size in sizes]
    traits.HOST = dataclasses.replace(traits.HOST, solo_bytes=1024)  # deals these small tensors out
    optimizer = ShardedOptimizer(torch.optim.SGD, params, bucket_cap_mb=ONE_LAYER_MB)
    launch, seen = Round._launch, []

    def spy(round_, wave, again):
        launch(round_, wave, again)
        owned = [sum(b.numel for b in wave if b.owner == owner) for owner in range(2)]
        seen.append((round_.in_flight_bytes // 4, max(owned), len(wave)))

    Round._launch = spy
    for _ in range(3):
        time.sleep(0.05 * rank())
        sum(param.sum() for param in params).backward()
        optimizer.zero_grad()
    in_flight, owned, buckets = map(max, zip(*seen))
    assert WIDTH**2 < in_flight <= 2 * WIDTH**2 and owned == WIDTH**2 and buckets > 1


@cpu_only
@pytest.mark.parametrize("slices", [3, 4, 5])
@ranks(2)
def test_a_large_gradient_is_freed_without_waiting_for_the_next_wave(slices):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH, False), nn.Linear(WIDTH, slices * WIDTH, False))
    optimizer = ShardedOptimizer(torch.optim.SGD, model.parameters(), bucket_cap_mb=ONE_LAYER_MB)
    storages, freed = [], []
    model[1].weight.register_hook(lambda grad: storages.append(weakref.ref(grad.untyped_storage())))

    def wait(grad):
        deadline = time.monotonic() + 10
        while storages[0]() is not None and time.monotonic() < deadline:
            time.sleep(0.01)
        freed.append(storages[0]() is None)

    x = model[0](batch(0, WIDTH))
    x.register_hook(wait)
    model[1](x).sum().backward()
    optimizer.step()
    assert freed == [True]


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(st.integers(0, 600), min_size=1, max_size=20), st.integers(0, 3000))
def test_waves_keep_the_order_and_the_limits(numels, limit_bytes):
    params = Parameters([{"params": [torch.ones(n, requires_grad=True) for n in numels]}])
    for partition in ("elements", "tensors"):
        layout = Layout(
            params, plan.make_plan(params.specs(Partition((partition == "elements",))), 3, 800), 0
        )
        waves = list(layout.waves(layout.plan.buckets, limit_bytes, owner_bytes=800))
        assert sum(waves, []) == list(layout.plan.buckets) and all(waves)
        for wave in (wave for wave in waves if len(wave) > 1):
            assert limit_bytes and sum(map(layout.nbytes, wave)) <= limit_bytes
            for owner in range(3):
                assert sum(layout.nbytes(b) for b in wave if b.owner == owner) <= 800
