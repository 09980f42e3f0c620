"""Other packages' optimizers, each trained, saved and resumed beside DDP with the plain class."""

import contextlib
import copy
import dataclasses
import importlib
import importlib.util
import inspect
import os
import random
import re
import sys
import tempfile
import types
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.harness import run
from tests.reference import assert_replicated, assert_same, batch, rank, size
from zero1_optim import NotShardedWarning, ShardedOptimizer, load_checkpoint, save_checkpoint

STEPS = 7  # before the save, and again after it
# In alphabetical order, which is also from best to worst.
EQUAL, RANDOM, UNSHARDED, WRONG = "equal", "random draws", "unsharded", "wrong"


def installed(package):
    return importlib.util.find_spec(package) is not None


def load(package):
    """Imports a package, with compiling switched off: that would take minutes on a CPU."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    if package == "timm.optim" and "timm" not in sys.modules:
        # timm's models import torchvision, of which its optimizers need nothing.
        sys.modules["timm"] = types.ModuleType("timm")
        spec = importlib.machinery.PathFinder.find_spec("timm")
        vars(sys.modules["timm"]).update(__path__=spec.submodule_search_locations, __spec__=spec)
        sys.modules["timm.models"] = types.ModuleType("timm.models")
        sys.modules["timm.models"].group_parameters = None
    module = importlib.import_module(package)
    if package == "heavyball":
        module.utils.compile_mode = None
    return module


def timm_trials():
    """Every name in timm's registry that needs no GPU, with its class and its arguments."""
    optim = load("timm.optim")
    for name in optim.list_optimizers():
        info = optim.get_optimizer_info(name)
        if not str(info.opt_class).startswith(("apex.", "bitsandbytes.")):
            momentum = {"momentum": 0.9} if info.has_momentum else {}
            cls = optim.get_optimizer_class(name, bind_defaults=False)
            kw = {"lr": 0.01, "weight_decay": 0.01, **momentum, **(info.defaults or {})}
            yield Trial(name, cls, kw)


def pytorch_optimizer_trials():
    package = load("pytorch_optimizer")
    for name, cls in sorted(package.optimizer.OPTIMIZERS.items()):
        needs = inspect.signature(cls.__init__).parameters
        counts = needs.keys() & {"num_iterations", "num_data"}
        delays = dict.fromkeys(needs.keys() & {"keep_num"}, 2)  # AdaShift waits for so many steps
        yield Trial(name, cls, dict.fromkeys(counts, 100) | delays, _GROUPS.get(name, usual_groups))


def model(width):
    torch.manual_seed(0)
    layers = [nn.Linear(7, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(width, 3))


def usual_groups(module):
    """Matrices and vectors, and a group of one tensor, of which some rank owns nothing."""
    first, *rest = module.parameters()
    return [
        {"params": [p for p in rest if p.dim() == 2], "use_muon": True},
        {"params": [p for p in rest if p.dim() == 1], "use_muon": False},
        {"params": [first], "use_muon": True},
    ]


_GROUPS = {
    "lbfgs": lambda module: module.parameters(),
    "spectralsphere": lambda module: [p for p in module.parameters() if p.dim() == 2],
}


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


@dataclasses.dataclass
class Trial:
    """One class on one model. `first_job` leaves files from which `second_job` resumes."""

    name: str
    cls: type
    kw: dict
    groups: object = usual_groups
    width: int = 12
    tol: float = 2e-6
    sharded_kw: dict = dataclasses.field(default_factory=dict)
    partition: str = ""  # as the summary must show it
    check: object = None  # is given the state dict of each side

    def build(self, sharded):
        module = model(self.width)
        net, groups = DistributedDataParallel(module), self.groups(module)
        seed(1)
        if sharded:
            return net, ShardedOptimizer(self.cls, groups, **self.kw, **self.sharded_kw)
        return net, self.cls(groups, **self.kw)

    def train(self, net, optimizer, start):
        """Returns the weights for evaluation."""
        if hasattr(optimizer, "train"):
            optimizer.train()
        for step in range(start, start + STEPS):
            optimizer.zero_grad()
            net(batch(step)).square().mean().backward()
            weights = [param for group in optimizer.param_groups for param in group["params"]]
            given = "hessian" in inspect.signature(self.cls.step).parameters
            optimizer.step(
                **{"hessian": [w.detach().square() + 1 for w in weights]} if given else {}
            )
        if hasattr(optimizer, "eval"):
            optimizer.eval()
        return copy.deepcopy(net.module.state_dict())

    def first_job(self, folder):
        """Trains both, and saves the sharded one on the last rank alone and as a checkpoint."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", NotShardedWarning)
                net, optimizer = self.build(True)
        except (TypeError, NotShardedWarning) as error:
            return UNSHARDED, re.split("be sharded: |every rank: ", str(error))[1]
        with contextlib.closing(optimizer), warnings.catch_warnings():
            warnings.filterwarnings("error", module="zero1_optim")
            warnings.simplefilter("error", NotShardedWarning)
            weights = self.train(net, optimizer, 0)
            assert f"partition: {self.partition}" in optimizer.summary()
            assert_replicated(net)
            save_checkpoint(folder / "checkpoint", net, optimizer)
            ours = optimizer.state_dict() if rank() == size() - 1 else None
            dist.barrier()
        net, plain = self.build(False)
        expected = self.train(net, plain, 0)
        assert not all(map(torch.equal, expected.values(), model(self.width).parameters()))
        if ours is not None:
            saved = {"ours": (weights, ours), "plain": (expected, plain.state_dict())}
            torch.save(saved, folder / "whole.pt")
            for _, state_dict in saved.values() if self.check else ():
                self.check(state_dict)
        return self.judge(weights, expected)

    def second_job(self, folder):
        """Resumes the plain class from its own state, and the sharded one in both ways."""
        results = []
        for source in ("plain", "ours", "checkpoint"):
            net, optimizer = self.build(source != "plain")
            if source == "checkpoint":
                load_checkpoint(folder / "checkpoint", net, optimizer)
            else:
                weights, state_dict = torch.load(folder / "whole.pt", weights_only=False)[source]
                net.module.load_state_dict(weights)
                optimizer.load_state_dict(state_dict)
            results.append(self.train(net, optimizer, STEPS))
            if source != "plain":
                assert_replicated(net)
                optimizer.close()
        return max(self.judge(result, results[0]) for result in results[1:])

    def judge(self, weights, expected):
        try:
            assert_same(weights, expected, self.tol)
        except AssertionError as error:
            return (RANDOM, "") if self.draws() else (WRONG, str(error))
        return EQUAL, ""

    def draws(self):
        """Whether the plain class uses random numbers."""

        def generators():
            held = [g.getstate() for g in vars(plain).values() if isinstance(g, random.Random)]
            numpy = np.random.get_state()
            return torch.get_rng_state().tolist(), list(numpy[1]), numpy[2], random.getstate(), held

        net, plain = self.build(False)
        before = generators()
        self.train(net, plain, 0)
        return generators() != before


def outcomes(make_trials, timeout=120):
    """Trains on 2 ranks and resumes on 3. Returns each trial's outcome and its explanation."""

    def job(stage, earlier):
        warnings.simplefilter("ignore")
        found = dict(earlier)
        for trial in make_trials():
            before = found.get(trial.name, (EQUAL, ""))
            if before[0] != UNSHARDED:
                print(trial.name, flush=True)  # for the report, if it fails
                found[trial.name] = max(before, stage(trial, Path(folder, trial.name)))
        return found

    with tempfile.TemporaryDirectory() as folder:
        first = run(2, partial(job, Trial.first_job, {}), backend="gloo", timeout=timeout)[0]
        return run(3, partial(job, Trial.second_job, first), backend="gloo", timeout=timeout)[0]
