"""What other packages' classes do besides a step: marks, lists, keywords, methods, group values."""

import collections
import contextlib
import copy
import enum
import pickle
from argparse import Namespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests import simdevice
from tests.harness import SIMULATED, cpu_only, launch, ranks, report
from tests.reference import (
    Job,
    assert_replicated,
    bytes_sent,
    compare,
    mlp,
    rank,
    train,
)
from zero1_optim import ShardedAdamW, ShardedOptimizer, load_checkpoint, save_checkpoint, sharded
from zero1_optim.comm import codec


class Particular(torch.optim.Optimizer):
    """Treats each parameter in its own way, and knows it by all the means there are."""

    slow = set()

    def __init__(self, params, lr=0.05, betas=(1.0, 1.0), rates=None):
        super().__init__(params, {"lr": lr, "betas": betas, "rates": rates})

    @torch.no_grad()
    def step(self, closure=None, batch=1, pushes=None):
        pushes = iter(pushes or [])
        for group in self.param_groups:
            count = len(group["params"])
            lists = [group.get(key) or [1] * count for key in ("param_names", "rates", "scales")]
            for param, name, rate, scale in zip(group["params"], *lists, strict=True):
                rate *= 0.1 if id(param) in self.slow else getattr(param, "mark", 1)
                rate *= scale * group["betas"][1] * (3 if str(name).startswith("2.") else 1)
                param -= group["lr"] * rate * (param.grad / batch + next(pushes, 0))


class Averaging(torch.optim.Optimizer):
    """Counts steps in each group that has a gradient, and evaluates at an average."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr, "training": True})

    def _all(self):
        return [param for group in self.param_groups for param in group["params"]]

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            if stepping := [param for param in group["params"] if param.grad is not None]:
                group["count"] = group.get("count", torch.zeros((), device="cpu")) + 1
            for param in stepping:
                state = self.state[param]
                param -= group["lr"] * param.grad / (group["count"] + state.get("curvature", 0))
                state.setdefault("mean", param.clone()).lerp_(param, 0.5)

    def train(self, mode=True):
        if self.param_groups[0]["training"] != mode:
            for param in self._all():
                if "mean" in (state := self.state[param]):
                    param.data, state["mean"] = state["mean"], param.data.clone()
        for group in self.param_groups:
            group["training"] = mode

    def eval(self):
        self.train(False)

    @contextlib.contextmanager
    def averaged(self):
        self.eval()
        yield
        self.train()

    def update_hessian(self):
        for param in self._all():
            self.state[param]["curvature"] = 100 * param.grad.square()

    def size(self):
        return sum(param.numel() for param in self._all())

    def clip(self):
        for param in self._all():
            param.grad.clamp_(-0.01, 0.01)

    @staticmethod
    def version():
        return 7


def weights(job):
    return [param.detach().clone() for param in job.module.parameters()]


@ranks(3)
def test_the_class_knows_each_parameter():
    def marked(model):
        Particular.slow, model[4].weight.mark = {id(model[0].weight)}, 2
        return model.named_parameters()

    def strided():
        model = mlp()
        model[0].weight.data = model[0].weight.data.t().contiguous().t()
        return model

    def in_pairs(model):
        layers = (model[0], model[2], model[4])
        return [{"params": m.parameters(), "scales": [1, 5], "betas": [1, 2]} for m in layers]

    def with_keywords(job):
        for step in range(3):
            job.opt.zero_grad()
            job.backward(job.loss(step))
            grads = [param.grad for param in job.module.parameters()]
            job.opt.step(batch=4, pushes=[w / 10 for w in weights(job)])
            assert all(p.grad is grad for p, grad in zip(job.module.parameters(), grads))

    for wrap in (False, True):
        compare(optimizer={"cls": Particular}, groups=marked, wrap=wrap)
    job = compare(make_model=strided, optimizer={"cls": Particular}, groups=marked)
    assert not job.module[0].weight.is_contiguous()
    Particular.slow = set()
    compare(with_keywords, optimizer={"cls": Particular, "rates": [1, 2, 3, 4, 5, 6]})
    for partition in ("tensors", "elements"):
        compare(optimizer={"cls": Particular}, groups=in_pairs, partition=partition)


@ranks(3)
def test_methods_of_the_class():
    def loop(job):
        job.opt.eval()
        job.opt.train()
        train(job, between=lambda job, step: job.opt.update_hessian())
        job.opt.eval()
        seen = [weights(job), job.opt.param_groups[0]["training"]]
        job.opt.train(mode=True)
        with job.opt.averaged():
            seen.append(weights(job))
        train(job, between=lambda job, step: job.opt.clip())
        return seen, [group["count"] for group in job.opt.state_dict()["param_groups"]]

    def one_tensor_each(model):
        return [{"params": [param]} for param in model.parameters()]

    compare(loop, optimizer={"cls": Averaging}, wrap=True)
    compare(loop, optimizer={"cls": Averaging}, groups=one_tensor_each, partition="elements")
    job = compare(loop, optimizer={"cls": Averaging}, groups=one_tensor_each)
    assert job.opt.size() == sum(param.numel() for param in job.module.parameters())
    with pytest.raises(TypeError, match="unexpected keyword"):
        job.opt.eval(now=True)
    with pytest.raises(RuntimeError, match="others called another method"):
        job.opt.eval() if rank() else job.opt.train()
    train(job)
    assert_replicated(job.module)


@cpu_only
@ranks(2)
def test_methods_with_master_weights_and_their_cost():
    def wide():
        return torch.nn.Sequential(torch.nn.Linear(7, 9999), torch.nn.Linear(9999, 7)).bfloat16()

    job = Job(True, wide, False, {"master_dtype": torch.float32})
    job.opt = job.optimizer(job.module.parameters(), Averaging, lr=0.001)
    train(job)
    before, state = weights(job), copy.deepcopy(job.opt.state_dict()["state"])
    dist.barrier()
    start = bytes_sent()
    job.opt.train()
    assert bytes_sent() - start < 10_000  # nothing was touched, so no weight travels
    job.opt.eval()
    assert all(torch.equal(w, state[n]["mean"].bfloat16()) for n, w in enumerate(weights(job)))
    assert not all(map(torch.equal, weights(job), before))
    job.opt.train()
    assert all(map(torch.equal, weights(job), before))


@cpu_only
def test_one_rank_alone_calls_a_method():
    def body():
        job = Job(True, mlp, False, {})
        job.opt = job.optimizer(job.module.parameters(), Averaging)
        if rank() == 0:
            job.opt.eval()
        train(job)

    outcomes = launch(2, body, timeout=30)
    assert not any(outcome.hung for outcome in outcomes), report(outcomes)
    assert all("rank 0 in a method of the optimizer's class" in o.output for o in outcomes)


def test_only_the_methods_that_the_class_has():
    optimizer = ShardedOptimizer(Averaging, mlp().parameters())
    assert hasattr(optimizer, "eval") and optimizer.version() == 7
    assert not any(hasattr(optimizer, name) for name in ("first_step", "optimizer"))
    assert not hasattr(ShardedAdamW(mlp().parameters()), "eval")
    optimizer.eval()
    assert optimizer.param_groups[0]["training"] is False


def test_positional_arguments():
    optimizer = ShardedAdamW(mlp().parameters(), 0.3, (0.5, 0.6), eps=1, partition="tensors")
    for each in (optimizer, pickle.loads(pickle.dumps(optimizer))):
        assert [each.defaults[key] for key in ("lr", "betas", "eps")] == [0.3, (0.5, 0.6), 1]
    assert sharded(Averaging)(mlp().parameters(), 0.2).param_groups[0]["lr"] == 0.2


class Box:
    """A class of the optimizer's own package, as GaLore's projector is."""

    def __init__(self, param):
        self.recent = collections.deque([param.clone()], maxlen=2)
        self.kinds = {"mode": Mode.SLOW, "seen": {1, 2}, "rate": np.float32(0.5)}


class Mode(enum.IntEnum):
    SLOW = 3


class Halved(torch.Tensor):
    pass


class Keeping(torch.optim.Optimizer):
    def __init__(self, params, extra=None, schedule=None):
        super().__init__(params, {"schedule": schedule, "mode": Mode.SLOW})
        self.extra = extra

    @torch.no_grad()
    def step(self, closure=None):
        group = self.param_groups[0]
        for param in group["params"]:
            state = self.state[param]
            if not state:
                half = (param / 2).as_subclass(Halved)
                state.update(box=Box(param), half=half, text="text", extra=self.extra)
            recent, kinds = state["box"].recent, state["box"].kinds
            assert kinds["mode"] is group["mode"] is Mode.SLOW and kinds["seen"] == {1, 2}
            assert type(state["half"]) is Halved and state["text"] == "text"
            pull = sum(recent) * float(kinds["rate"]) + state["half"].as_subclass(torch.Tensor)
            param -= group["schedule"](0.1) * (param.grad + pull)
            recent.append(param.clone())


@pytest.mark.parametrize("offload_state", [False, True])
@ranks(2, simulated=True)
def test_objects_in_the_state(tmp_path, offload_state):
    def build():
        job = Job(True, mlp, False, {"offload_state": offload_state})
        job.opt = job.optimizer(job.module.parameters(), Keeping, schedule=lambda rate: rate / 2)
        return job

    job = build()
    train(job)
    saved = copy.deepcopy(job.module.state_dict()), job.opt.state_dict()
    save_checkpoint(tmp_path, job.module, job.opt)
    train(job)
    for from_file in (False, True):
        resumed = build()
        if from_file:
            load_checkpoint(tmp_path, resumed.module, resumed.opt)
        else:
            resumed.module.load_state_dict(saved[0])
            resumed.opt.load_state_dict(saved[1])
        train(resumed)
        assert all(map(torch.equal, weights(resumed), weights(job)))

    def other_package():
        job = Job(True, mlp, False, {})
        job.opt = job.optimizer(
            job.module.parameters(), Keeping, extra=Namespace(a=1), schedule=abs
        )
        train(job, steps=1)
        return job.opt

    with pytest.warns(UserWarning, match="saving Keeping will fail.*Namespace.*add_safe_globals"):
        other_package()
    with torch.serialization.safe_globals([Namespace]):
        optimizer = other_package()
        assert [e["extra"].a for e in optimizer.state_dict()["state"].values()] == [1] * 6
        dist.barrier()


def test_no_class_is_rebuilt_that_the_user_has_not_allowed():
    with torch.serialization.safe_globals([Namespace]):
        data = codec.encode(Namespace(a=1), [])
    with pytest.raises(TypeError, match="argparse.Namespace, which is not allowed here"):
        codec.decode(data, [])


def descend(optimizer):
    for param in optimizer.param_groups[0]["params"]:
        if param.grad is not None:
            param.data -= 0.1 * param.grad


class Clipping(torch.optim.SGD):
    def __init__(self, params, max_norm=1.0):
        super().__init__(params, lr=0.1)
        self.max_norm = max_norm

    def step(self, closure=None):
        if self.max_norm:
            torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], self.max_norm)
        descend(self)


class ClippingInOneMode(Clipping):
    def train(self):
        self.training = True

    def step(self, closure=None):
        assert self.training
        super().step()


class Communicating(torch.optim.SGD):
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            dist.all_reduce(param.grad)
        descend(self)


class Delegating(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})
        self.base = torch.optim.Adam(self.param_groups)
        self.state_dict = self.base.state_dict

    def step(self, closure=None):
        self.base.step()


class SecondOrder(torch.optim.SGD):
    def step(self, closure=None):
        params = self.param_groups[0]["params"]
        torch.autograd.grad([param.grad.sum() for param in params], params)


class Decaying(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        descend(self)
        for param in self.param_groups[0]["params"]:
            param *= 0.9


class WeaklyCoupled(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        total = sum(param.grad.norm() for param in group["params"])
        for param in group["params"]:
            param -= group["lr"] * (param.grad + 1e-6 * param / total)


class ByDepth(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        for depth, param in enumerate(self.param_groups[0]["params"]):
            if param.grad is not None:
                param -= 0.7**depth * param.grad


class ByWidth(torch.optim.Adam):
    """Its constructor derives each group's rate from shapes, and gives each two ``betas``."""

    def __init__(self, params):
        super().__init__(params, eps=0.1)
        del self.defaults["betas"]
        for group in self.param_groups:
            group["lr"] = 1 / max((len(param) for param in group["params"]), default=1)


class Swapping(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        super().step()
        for param in self.param_groups[0]["params"]:
            self.state[param].setdefault("average", param.clone()).lerp_(param, 0.1)

    def swap(self):
        for param in self.param_groups[0]["params"]:
            param.data, self.state[param]["average"] = self.state[param]["average"], param.data


@ranks(2)
def test_options_that_a_constructor_derives():
    def groups(model):
        return [{"params": list(layer.parameters())} for layer in model[::2]]

    compare(optimizer={"cls": ByWidth}, groups=groups)


@ranks(2, backend=SIMULATED)
def test_deriving_options_from_shapes_takes_no_copy_of_the_model():
    params = [nn.Parameter(torch.ones(500, 500)) for _ in range(8)]
    simdevice.load().reset()
    optimizer = ShardedOptimizer(ByWidth, params, bucket_cap_mb=0.5)
    assert optimizer.param_groups[0]["lr"] == 1 / 500
    assert simdevice.counts()["peak"] < 1.5 * sum(param.nbytes for param in params)


@ranks(2, simulated=True)
def test_weights_that_are_swapped_with_state():
    def loop(job):
        train(job)
        job.opt.swap()
        averaged = copy.deepcopy(job.module.state_dict())
        job.opt.swap()
        train(job)
        return averaged

    for offload_state in (False, True):
        compare(loop, optimizer={"cls": Swapping, "lr": 0.05}, offload_state=offload_state)


@ranks(2)
def test_what_the_probe_finds():
    for cls, reason in (
        (Clipping, "whole model.*pass max_norm=None"),
        (ClippingInOneMode, "whole model"),
        (WeaklyCoupled, "whole model"),
        (ByDepth, "position in the list"),
        (Communicating, "collectives of its own"),
        (Delegating, "state outside optimizer.state"),
        (SecondOrder, "differentiates the gradients"),
    ):
        with pytest.warns(UserWarning, match=f"{cls.__name__} goes on as the plain.*{reason}"):
            ShardedOptimizer(cls, mlp().parameters())
    compare(optimizer={"cls": Clipping, "max_norm": None})

    def without_the_first_layer(job, step):
        job.module[0].zero_grad()

    compare(lambda job: train(job, between=without_the_first_layer), optimizer={"cls": Decaying})


class Counting(torch.optim.SGD):
    """Saves a count through hooks of its own, as heavyball does."""

    def __init__(self, params):
        super().__init__(params, lr=0.1)
        self.counts = {}
        self.register_state_dict_post_hook(Counting._store)
        self.register_load_state_dict_pre_hook(Counting._restore)

    def _store(self, state_dict):
        state_dict["counts"] = dict(self.counts)

    def _restore(self, state_dict):
        self.counts = dict(state_dict["counts"])

    def step(self, closure=None):
        self.counts["steps"] = self.counts.get("steps", 0) + 1
        super().step()


@ranks(2)
def test_a_class_with_hooks_of_its_own():
    job = Job(True, mlp, False, {})
    plain = Counting(job.module.parameters())
    job.opt = ShardedOptimizer.from_optimizer(plain)
    train(job)
    assert job.opt.state_dict()["counts"] == {"steps": 4}
    job.opt.load_state_dict({**job.opt.state_dict(), "counts": {"steps": 10}})
    train(job)
    assert job.opt.state_dict()["counts"] == {"steps": 14}
    dist.barrier()


@pytest.mark.slow
@ranks(4)
def test_methods_with_copies_of_a_shard_and_with_offload():
    def loop(job):
        train(job, between=lambda job, step: job.opt.update_hessian())
        job.opt.eval()

    for options in ({"shard_size": 2}, {"offload_state": True}):
        groups = lambda model: [{"params": [param]} for param in model.parameters()]  # noqa: E731
        compare(loop, optimizer={"cls": Averaging}, groups=groups, **options)
