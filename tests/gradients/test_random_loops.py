"""Random models and random loops against DDP with the plain optimizer.

Every rank draws from one seed, so all run the same examples.
"""

import re
import warnings

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from tests.gradients.loops import Loop, draw
from tests.harness import ranks
from tests.reference import ADAMW, SGD, assert_same, clip, compare, generator, rank, size
from zero1_optim import NotShardedWarning

SHAPES = st.lists(st.lists(st.integers(0, 14), max_size=3), max_size=5).map(lambda s: [*s, [9, 8]])
OPTIONS = st.fixed_dictionaries(
    {
        "grad_sync": st.sampled_from(["auto", "auto", "all_reduce"]),
        "partition": st.sampled_from(["elements", "tensors"]),
        "bucket_cap_mb": st.sampled_from([1e-4, 1e-3, 1.0]),
    }
)


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )


def tensors(shapes):
    return nn.ParameterList(torch.randn(shape) for shape in shapes)


def loss_of(params, seed):
    source = generator(seed * 10 + rank())
    return sum((p * torch.randn(p.shape, generator=source)).sin().sum() for p in params)


@ranks(3)
def test_random_shapes_groups_and_buckets():
    @seeded(25)
    @given(SHAPES, OPTIONS, st.integers(1, 4), st.booleans())
    def check(shapes, options, group_count, adam):
        def loop(job):
            for step in range(2):
                job.opt.zero_grad()
                job.backward(loss_of(job.module, step))
                clip(job)
                job.opt.step()

        def groups(module):
            return [
                {"params": list(module)[i::group_count], "lr": 0.1 * (i + 1)}
                for i in range(group_count)
            ]

        compare(loop, lambda: tensors(shapes), ADAMW() if adam else SGD(), groups, **options)

    check()


TOLERANCE = 2e-5
EXPECTED_WARNINGS = re.compile(r"keeps averaging|leaves 1 of its tensors|stays whole")


def from_all(value):
    dist.all_gather_object(values := [None] * size(), value)
    return values


def close(ours, theirs):
    """A quick `assert_same`, which would itself take a quarter of the time."""
    if isinstance(theirs, torch.Tensor) and isinstance(ours, torch.Tensor):
        alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        return alike and torch.allclose(ours.cpu(), theirs.cpu(), 10 * TOLERANCE, TOLERANCE)
    if isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(close(ours[k], theirs[k]) for k in theirs)
    if isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(close, ours, theirs))
    return type(ours) is type(theirs) and ours == theirs


def check_bytes(loop, plain):
    """Each action's bytes over all ranks, as a share of what DDP sends in a backward pass."""
    shards = loop.setup.options.get("shard_size") or size()
    gather = (1 - 1 / shards) / (2 - 2 / size())
    shares = {"gather": gather, "fetch": gather, "reduce_scatter": 1 - gather, "external": 0}
    headers = 0.1  # of the messages, as these tensors are small. A stray exchange is 1/3 or more.
    if not loop.params[0].is_cpu:  # the simulated device's is gloo's, which sends an all-reduce
        shares["reduce_scatter"], headers = 1, 0.2
    ours, theirs = (torch.tensor([n for *_, n in side.sent]) for side in (loop, plain))
    dist.all_reduce(ours)
    dist.all_reduce(theirs)
    unit = 2 * (size() - 1) * loop.params[0].nbytes
    for (position, kinds, _), sent, by_ddp in zip(loop.sent, ours.tolist(), theirs.tolist()):
        allowed = max(by_ddp, unit) * (sum(shares.get(kind, 1) for kind in kinds) + headers)
        assert sent <= allowed, f"action {position} sent {sent / unit:.2f} of a DDP pass, {kinds}"


def difference(setup, actions, folder):
    """What differs on the first rank where anything does."""
    plain = Loop(setup, False).run(actions)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loop = Loop(setup, True, folder).run(actions)
    problem = None
    try:
        if setup.metered:
            check_bytes(loop, plain)
        for (position, ours), (_, theirs) in zip(loop.seen, plain.seen):
            if not close(ours, theirs):
                assert_same(ours, theirs, TOLERANCE, f"on rank {rank()}, action {position} read")
        assert len(loop.seen) == len(plain.seen), "a hook ran more or less often"
        for warning in caught:
            left = loop.diverged and warning.category is NotShardedWarning
            assert left or EXPECTED_WARNINGS.search(str(warning.message)), warning.message
    except AssertionError as error:
        problem = str(error)
    return next(filter(None, from_all(problem)), None)


def shrink(setup, actions, folder):
    for length in (16, 8, 4, 2, 1):
        for start in reversed(range(0, len(actions), length)):
            fewer = actions[:start] + actions[start + length :]
            actions = fewer if difference(setup, fewer, folder) else actions
    return actions


def listing(setup, actions):
    return "\n".join([str(setup), *(f"{a},  # {i}" for i, a in enumerate(actions))])


def check_loop(setup, actions, folder=None):
    try:
        problem = difference(setup, actions, folder)
    except Exception as error:
        raise AssertionError(f"this loop raised:\n{listing(setup, actions)}") from error
    if problem:
        actions = shrink(setup, actions, folder)
        pytest.fail(f"{difference(setup, actions, folder) or problem}\n{listing(setup, actions)}")


def check_seeds(seeds, folder):
    warnings.simplefilter("ignore")
    for seed in seeds:
        print("seed", seed, flush=True)  # for a loop that hangs
        check_loop(*draw(seed), folder)


def some_seeds(start, stop):
    """Each kind of job has its own."""
    first = 10_000 * size() + 5_000 * (not torch.empty(0).is_cpu)
    return range(first + start, first + stop)


@ranks(2, simulated=True, timeout=120)
def test_random_loops(tmp_path):
    check_seeds(some_seeds(0, 10), tmp_path)


@ranks(4, timeout=120)
def test_random_loops_with_hybrid_sharding(tmp_path):
    check_seeds(some_seeds(0, 5), tmp_path)


@pytest.mark.slow
@ranks(2, 3, 4, timeout=280)
def test_many_random_loops(tmp_path):
    count = 240 if torch.empty(0).is_cpu else 100
    check_seeds(some_seeds(10, 10 + count // size()), tmp_path)
