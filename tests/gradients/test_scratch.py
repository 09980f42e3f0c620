"""After a step, ``p.grad`` holds what the optimizer's class has left there."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join

from tests import simdevice
from tests.engine.test_unsharded import compare_ranks
from tests.harness import SIMULATED, cpu_only, ranks
from tests.reference import (
    SGD,
    TINY_BUCKETS,
    Job,
    assert_same,
    bytes_sent,
    clip,
    compare,
    count_fetches,
    mlp,
    rank,
    train,
)
from zero1_optim import ShardedOptimizer
from zero1_optim.gradients.stand_in import unfetched

pytestmark = pytest.mark.filterwarnings("error::zero1_optim.NotShardedWarning")


class Scribbler(torch.optim.Optimizer):
    def __init__(self, params, how, lr=0.05):
        super().__init__(params, {"lr": lr, "how": how})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None and group["how"] == "makes":
                    param.grad = torch.zeros_like(param)
                if param.grad is not None:
                    self._update(param, group["how"], group["lr"])

    def _update(self, param, how, lr):
        self.state[param]["step"] = step = self.state[param].get("step", 0) + 1
        if how in ("in place", "makes") or (how == "once, unseen" and step == 3):
            (param.grad if how == "in place" else param.grad.data).add_(param, alpha=0.1)
        elif how == "assigns":
            param.grad = param.grad + 0.1 * param
        elif how == "assigns data":
            param.grad.data = param.grad + 0.1 * param
        param.add_(param.grad, alpha=-lr)
        if how == "frees":
            param.grad.untyped_storage().resize_(0)
        if how in ("drops", "frees"):
            param.grad = None


class Keeper(Scribbler):
    """Its state and the gradient share their memory."""

    def _update(self, param, how, lr):
        state = self.state[param]
        param.add_(param.grad + 0.5 * state.get("last", param.grad).view_as(param), alpha=-lr)
        if how == "assigns":
            param.grad = state["last"] = param.grad * 0.5
        else:
            state["last"] = param.grad if how == "keeps" else param.grad.view(-1)


def scribbler(how):
    return {"cls": Scribbler, "how": how}


NESTEROV = SGD(nesterov=True, foreach=True, weight_decay=0)
HOWS = ["in place", "once, unseen", "assigns", "assigns data", "drops", "leaves them"]
OPTIMIZERS = [NESTEROV, *map(scribbler, HOWS)]


def awkward():
    model = mlp()
    model[0].weight.data = model[0].weight.data.t().contiguous().t()
    return model


def clip_by_value(job):
    nn.utils.clip_grad_value_(job.module.parameters(), 0.05)


def plain_on_one_rank(job):
    if rank() == 1:
        job.module[2].weight.grad.unsqueeze(0)
        job.module[4].bias.grad.unsqueeze(0)


def zero_one(job):
    job.module[2].weight.grad.zero_()


def never_zeroing(job, habit=None):
    params, seen = list(job.module.parameters()), []
    for step in range(5):
        job.backward(job.loss(step))
        if habit:
            habit(job)
        half, held = job.module[2].weight.grad / 2, job.module[0].weight.grad
        job.opt.step()
        seen += [half.clone(), [None if p.grad is None else p.grad.norm() for p in params]]
        if step != 1:
            seen.append([None if p.grad is None else p.grad.clone() for p in params])
        seen.append(held.clone())
    return seen


@pytest.mark.parametrize("habit", [None, clip, clip_by_value, plain_on_one_rank, zero_one])
@ranks(2, slow=[3])
def test_the_loop_reads_it_and_adds_to_it(habit):
    for optimizer in OPTIMIZERS:
        compare(functools.partial(never_zeroing, habit=habit), awkward, optimizer, wrap=True)


@pytest.mark.parametrize(
    "options",
    [
        {"grad_sync": "external"},
        {"grad_sync": "all_reduce"},
        {"partition": "tensors"},
        {"offload_state": True},
    ],
    ids=str,
)
@ranks(2, slow=[1])
def test_under_options(options):
    for optimizer in OPTIMIZERS:
        compare(never_zeroing, awkward, optimizer, wrap=True, **options)


@ranks(4)
def test_with_copies_of_each_shard():
    for optimizer, habit in itertools.product(OPTIMIZERS[:2], [clip, plain_on_one_rank]):
        loop = functools.partial(never_zeroing, habit=habit)
        compare(loop, optimizer=optimizer, wrap=True, shard_size=2)


@ranks(1, backend=SIMULATED)
def test_a_lone_rank_that_offloads():
    for optimizer in OPTIMIZERS:
        compare(never_zeroing, awkward, optimizer, offload_state=True)


@ranks(2, simulated=True)
def test_while_the_weights_are_still_arriving():
    def loop(job):
        if job.sharded:
            job.opt.overlap_gather(job.module)
        return never_zeroing(job, clip_by_value)

    for optimizer in OPTIMIZERS[:2]:
        compare(loop, optimizer=optimizer, wrap=True)


@ranks(2, simulated=True)
def test_a_class_that_makes_gradients():
    def model():
        found = mlp()
        found.unused, found.empty = nn.Parameter(torch.ones(40, 9)), nn.Parameter(torch.ones(0))
        return found

    def loop(job):
        job.model = nn.parallel.DistributedDataParallel(job.module, find_unused_parameters=True)
        job.wrapped = True
        return never_zeroing(job)

    compare(loop, model, scribbler("makes"))


@pytest.mark.parametrize("how", ["keeps", "keeps a view", "assigns"])
@ranks(2)
def test_a_gradient_in_the_state_follows_p_grad_until_that_is_replaced(how):
    def loop(job, habit):
        for step, to_none in enumerate([True, None, False, True, True, None, None, False, True]):
            if to_none is not None:
                job.opt.zero_grad(set_to_none=to_none)
            if step in (4, 6):
                with job.no_sync():
                    job.backward(job.loss(step + 20))
            job.backward(job.loss(step))
            habit(job)
            job.opt.step()

    for habit, mode in itertools.product([clip, clip_by_value], ["reduce_scatter", "external"]):
        looping, optimizer = functools.partial(loop, habit=habit), {"cls": Keeper, "how": how}
        compare(looping, optimizer=optimizer, wrap=True, grad_sync=mode)


@cpu_only
@ranks(2)
def test_a_class_that_frees_a_gradients_memory():
    def loop(job):
        for step in range(3):
            job.backward(job.loss(step))
            job.opt.step()

    compare(loop, optimizer=scribbler("frees"), wrap=True)


@cpu_only
@ranks(2)
def test_one_gradient_for_two_parameters_ends_the_sharding():
    def model():
        return nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7))

    def share(job, step):
        job.module[1].weight.grad = job.module[0].weight.grad

    for optimizer in OPTIMIZERS[:2]:
        loop = functools.partial(train, between=share)
        compare_ranks(loop, "two parameters share", optimizer=optimizer, model=model)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this torch has no grad_dtype")
@cpu_only
@ranks(2)
def test_a_gradient_that_is_wider_than_its_parameter_is_not_rounded():
    for how in ("leaves them", "assigns"):
        param = nn.Parameter(torch.ones(9, 9, dtype=torch.bfloat16))
        param.grad_dtype = torch.float32
        optimizer = ShardedOptimizer(Scribbler, [param], how=how, grad_sync="external")
        for _ in range(2):
            param.grad = (given := torch.linspace(0, 1, 81).view(9, 9)).clone()
            expected = given + 0.1 * param.detach() * (how == "assigns")
            optimizer.step()
            assert_same(param.grad, expected, tol=0.002 * (how == "assigns"))


@cpu_only
@ranks(2)
def test_sparse_gradients():
    def loop(job):
        seen = []
        for step in range(4):
            job.model(torch.tensor([rank(), step, 5])).square().sum().backward()
            job.opt.step()
            seen.append(job.module.weight.grad.clone())
        return seen

    for partition in ("elements", "tensors"):
        table = functools.partial(nn.Embedding, 300, 4, sparse=True)
        compare(loop, table, NESTEROV, wrap=True, partition=partition)


@pytest.mark.parametrize("habit", [clip, clip_by_value])
@ranks(2)
def test_under_join(habit):
    def loop(job):
        with Join([job.model, job.opt] if job.sharded else [job.model]):
            for step in range(2 + 3 * (1 - rank())):
                job.backward(job.loss(step))
                habit(job)
                job.opt.step()
        return job.module.state_dict()

    for optimizer in (NESTEROV, scribbler("in place"), scribbler("drops")):
        results = []
        for sharded in (False, True):
            job = Job(sharded, mlp, True, {"bucket_cap_mb": TINY_BUCKETS})
            job.opt = job.optimizer(job.module.parameters(), **optimizer)
            results.append(loop(job))
        assert_same(*results)


@cpu_only
@pytest.mark.parametrize("foreach", [False, True])
@ranks(2)
def test_torchs_other_classes_leave_gradients_alone(foreach):
    names = "Adadelta Adafactor Adagrad Adam AdamW Adamax ASGD NAdam RAdam RMSprop SGD".split()
    for name, decay, maximize in itertools.product(names, [0, 0.1], [False, True]):
        param = nn.Parameter(torch.randn(3, 4))
        options = {"foreach": foreach, "weight_decay": decay, "maximize": maximize}
        if name == "SGD":
            options |= {"momentum": 0.9, "nesterov": bool(decay or maximize or not foreach)}
        optimizer = getattr(torch.optim, name)([param], lr=0.1, **options)
        for _ in range(7):
            param.grad = (given := torch.randn(3, 4)).clone()
            optimizer.step()
            assert torch.equal(param.grad, given), (name, options)


@ranks(2, simulated=True)
def test_norms_after_the_step_fetch_nothing_and_a_habit_of_reading_soon_does_not():
    fetched = count_fetches()

    def loop(job, read):
        seen = []
        for step in range(6):
            fetched.clear()
            train(job, 1, clip)
            seen.append([read(param.grad) for param in job.module.parameters()])
            assert not fetched or (step < 2 and read is not torch.norm)
            assert not job.sharded or all(unfetched(p.grad) for p in job.module.parameters())
        return seen

    for read in (torch.norm, torch.max):
        compare(functools.partial(loop, read=read), optimizer=scribbler("in place"), wrap=True)


@cpu_only
@ranks(2)
def test_plain_gradients_travel_again_only_if_they_have_changed():
    def sent(how):
        job = Job(True, lambda: nn.Linear(7, 30_000), True, {"grad_sync": "external"})
        job.opt = job.optimizer(job.module.parameters(), **scribbler(how))
        train(job, 2)
        before = bytes_sent()
        job.opt.step()
        dist.all_reduce(total := torch.tensor(bytes_sent() - before))
        return total.item() / sum(p.nbytes for p in job.module.parameters())

    assert sent("leaves them") == pytest.approx(1, abs=0.1)
    assert sent("in place") == pytest.approx(2, abs=0.1)


@ranks(2, backend=SIMULATED)
def test_the_host_does_not_wait_for_sharded_gradients():
    for optimizer in OPTIMIZERS[:2]:
        job = Job(True, mlp, True, {"bucket_cap_mb": TINY_BUCKETS})
        job.opt = job.optimizer(job.module.parameters(), **optimizer)
        train(job, 3, clip)
        job.opt.zero_grad()
        job.backward(job.loss(0))
        simdevice.load().reset()
        job.opt.step()
        assert simdevice.counts()["syncs"] == 0
