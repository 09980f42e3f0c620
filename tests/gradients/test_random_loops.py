"""Random models and random loops against the plain optimizer.

Hypothesis runs on every rank with one seed, so all draw the same examples. It cannot shrink them,
as a failure may show on one rank only.
"""

import contextlib
import copy
import warnings

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from torch import nn

from tests.harness import ranks
from tests.reference import ADAMW, SGD, Job, assert_same, clip, compare, generator, rank, size

SHAPES = st.lists(st.lists(st.integers(0, 14), max_size=3), max_size=5).map(lambda s: [*s, [9, 8]])
OPTIONS = st.fixed_dictionaries(
    {
        "grad_sync": st.sampled_from(["auto", "auto", "all_reduce"]),
        "partition": st.sampled_from(["elements", "tensors"]),
        "bucket_cap_mb": st.sampled_from([1e-4, 1e-3, 1.0]),
    }
)


def seeded(examples, **more):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
        **more,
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


class Loop(RuleBasedStateMachine):
    @initialize(shapes=SHAPES, options=OPTIONS)
    def build(self, shapes, options):
        self.jobs = [
            Job(sharded, lambda: tensors(shapes), False, options) for sharded in (True, False)
        ]
        for job in self.jobs:
            job.opt = job.optimizer(job.module.parameters(), **SGD())
        self.local = False  # whether gradients differ between ranks

    def both(self, action):
        assert_same(*map(action, self.jobs), tol=2e-5)

    def gradients(self, job, bits):
        return [p for i, p in enumerate(job.module) if bits >> i & 1 and p.grad is not None]

    @rule(bits=st.integers(0, 2**24), sync=st.sampled_from([True, True, False]))
    def backward(self, bits, sync):
        for job in self.jobs:
            used = [p for i, p in enumerate(job.module) if bits >> (i + 6 * rank()) & 1]
            with contextlib.nullcontext() if sync else job.no_sync():
                job.backward(loss_of([*used, job.module[-1]], bits))
        self.local = not sync

    @rule()
    def step(self):
        if self.local:
            self.jobs[1].average()
        self.both(lambda job: job.opt.step())
        self.local = False

    @rule(by_model=st.booleans(), to_none=st.booleans())
    def zero(self, by_model, to_none):
        self.both(lambda job: (job.module if by_model else job.opt).zero_grad(to_none))

    @rule()
    def clip(self):
        self.both(clip)

    @rule(bits=st.integers(0, 63), who=st.integers(0, 3))
    def read(self, bits, who):
        if who in (rank(), size()):
            self.both(lambda job: [p.grad.clone() for p in self.gradients(job, bits)])

    @rule(bits=st.integers(0, 63), how=st.sampled_from(["scale", "clamp", "assign", "none"]))
    def write(self, bits, how):
        for param in (p for job in self.jobs for p in self.gradients(job, bits)):
            if how in ("assign", "none"):
                param.grad = param.grad.tanh() if how == "assign" else None
            else:
                param.grad.mul_(-0.5) if how == "scale" else param.grad.data.clamp_(-0.5, 0.5)

    @rule(index=st.integers(0, 5), frozen=st.booleans())
    def freeze(self, index, frozen):
        for job in self.jobs:
            if index < len(job.module) - 1:
                job.module[index].requires_grad_(not frozen)

    @rule(who=st.integers(0, 2))
    def save(self, who):
        if who == rank():
            self.both(lambda job: {k: v for k, v in job.opt.state_dict()["state"].items() if v})

    @rule()
    def exchange_state(self):
        saved = [copy.deepcopy(job.opt.state_dict()) for job in self.jobs]
        for job, other in zip(self.jobs, reversed(saved)):
            job.opt.load_state_dict(other)

    @rule()
    def new_group(self):
        self.both(lambda job: job.opt.add_param_group({"params": []}))

    @invariant()
    def the_jobs_agree(self):
        self.both(lambda job: [(p.detach(), p.grad is None or p.grad.norm()) for p in job.module])


@pytest.mark.parametrize("examples", [25, pytest.param(400, marks=pytest.mark.slow)])
@ranks(3, timeout=280)
def test_random_sequences_of_actions(examples):
    warnings.simplefilter("ignore")
    run_state_machine_as_test(Loop, settings=seeded(examples, stateful_step_count=30))
