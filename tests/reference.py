"""The law, as a test: a loop must give what the plain optimizer gives on averaged gradients."""

import contextlib
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from zero1_optim import ShardedOptimizer
from zero1_optim.comm import peer_channel
from zero1_optim.gradients.store import GradientStore

TINY_BUCKETS = 0.002  # MiB: the small model then has packed buckets and sliced ones

# Adam would hide a wrongly scaled gradient.
SGD = functools.partial(dict, cls=torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01)
ADAMW = functools.partial(dict, cls=torch.optim.AdamW, lr=0.05, eps=0.1)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def size():
    return dist.get_world_size() if dist.is_initialized() else 1


def use_native_transport():
    peer_channel.PAIRWISE_DEVICES = ()


def mlp(bias=True):
    return nn.Sequential(
        nn.Linear(7, 37, bias),
        nn.Tanh(),
        nn.Linear(37, 29, bias),
        nn.Tanh(),
        nn.Linear(29, 3, bias),
    )


def generator(seed):
    device = torch.get_default_device()  # the simulated one draws on the CPU
    return torch.Generator(device if device.type == "cuda" else "cpu").manual_seed(seed)


def batch(step, width=7, of_rank=None):
    seed = 1000 * step + (rank() if of_rank is None else of_rank)
    return torch.randn(5, width, generator=generator(seed))


def average_by_hand(params, group=None):
    """What DDP with find_unused_parameters leaves in ``p.grad``."""
    if size() == 1:
        return
    params = list(params)
    grads = [torch.zeros_like(p) if p.grad is None else p.grad.detach() for p in params]
    used = torch.tensor([p.grad is not None for p in params], device=params[0].device)
    wide = torch.complex128 if any(p.is_complex() for p in params) else torch.float64
    flat = torch.cat([t.reshape(-1).to(wide) for t in [used, *grads]])
    dist.all_reduce(flat, group=group)
    used, *means = (flat / dist.get_world_size(group)).split(
        [len(params), *(p.numel() for p in params)]
    )
    for param, grad, mean, anywhere in zip(params, grads, means, used.tolist()):
        if anywhere:
            grad.copy_((mean if param.is_complex() else mean.real).view(param.shape))
            param.grad = grad if param.grad is None else param.grad


def bytes_sent():
    """Counts what this process writes to its sockets. Nothing else in a test writes much."""
    with open("/proc/self/io") as file:
        return next(int(line.split()[1]) for line in file if line.startswith("wchar"))


def count_fetches():
    """Returns a list that grows by a parameter's number whenever its gradient is fetched."""
    fetched, assemble = [], GradientStore._assemble

    def counting(store, gradients):
        fetched.extend(gradient.param for gradient in gradients)
        assemble(store, gradients)

    GradientStore._assemble = counting
    return fetched


class Job:
    """One side of a comparison. A loop uses it for the few things in which the sides differ."""

    def __init__(self, sharded, make_model, wrap, options):
        torch.manual_seed(0)
        self.sharded, self.options = sharded, options
        self.module = make_model()
        self.model = DistributedDataParallel(self.module) if wrap else self.module
        self.wrapped = wrap
        self.opt = None
        self.norms = []
        self._averaged = []
        self._syncing = True

    def optimizer(self, params, cls, **kw):
        if self.sharded:
            return ShardedOptimizer(cls, params, **self.options, **kw)
        optimizer = cls(params, **kw)
        self._averaged.append(optimizer)
        return optimizer

    def loss(self, step):
        like = next(self.module.parameters())
        return self.model(batch(step).to(like)).square().mean()

    def backward(self, loss, **kw):
        loss.backward(**kw)
        if not self.sharded and self._syncing and not self.wrapped:
            self.average()
        elif self.options.get("grad_sync") == "external" and self._syncing and not self.wrapped:
            average_by_hand(self.module.parameters())

    def average(self):
        groups = [group for optimizer in self._averaged for group in optimizer.param_groups]
        params = dict.fromkeys(param for group in groups for param in group["params"])
        average_by_hand(params, self.options.get("process_group"))

    @contextlib.contextmanager
    def no_sync(self):
        owner = self.model if self.wrapped else self.opt if self.sharded else None
        self._syncing = False
        with owner.no_sync() if owner else contextlib.nullcontext():
            yield
        self._syncing = True


def train(job, steps=4, between=None):
    """The usual loop. Returns what ``between`` returned at each step."""
    seen = []
    for step in range(steps):
        job.opt.zero_grad()
        job.backward(job.loss(step))
        seen.append(between(job, step) if between else None)
        job.opt.step()
    return seen


def whole(job, params=None):
    """A context in which either side's state is the plain optimizer's."""
    return job.opt.full_state(params) if job.sharded else contextlib.nullcontext()


def clip(job, step=None):
    """Clipping hides a wrongly scaled gradient from the weights, so `compare` checks the norms."""
    job.norms.append(nn.utils.clip_grad_norm_(job.module.parameters(), 0.05))
    return job.norms[-1]


def compare(
    loop=train, make_model=mlp, optimizer=None, groups=None, wrap=False, tol=2e-6, **options
):
    """Runs ``loop`` with each optimizer, and compares weights, state and what the loop returns."""
    options.setdefault("bucket_cap_mb", TINY_BUCKETS)
    results = []
    for sharded in (False, True):
        job = Job(sharded, make_model, wrap, options)
        before = [p.detach().clone() for p in job.module.parameters()]
        params = groups(job.module) if groups else job.module.parameters()
        job.opt = job.optimizer(params, **(optimizer or SGD()))
        returned = loop(job)
        state = {k: v for k, v in job.opt.state_dict()["state"].items() if v}
        results.append((returned, job.norms, job.module.state_dict(), state))
    assert any(not torch.equal(a.to(b), b) for a, b in zip(before, job.module.parameters()))
    assert_same(results[1], results[0], tol)
    assert_replicated(job.module, options.get("process_group"))
    return job


def assert_same(actual, expected, tol=2e-6, path="value"):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), (path, actual.keys(), expected.keys())
        for key in expected:
            assert_same(actual[key], expected[key], tol, f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), (path, actual, expected)
        for index, pair in enumerate(zip(actual, expected)):
            assert_same(*pair, tol, f"{path}[{index}]")
    elif expected is None or isinstance(expected, str | bool):
        assert actual == expected, (path, actual, expected)
    else:
        if isinstance(expected, torch.Tensor) and expected.is_sparse:
            actual, expected = actual.to_dense(), expected.to_dense()
        torch.testing.assert_close(
            actual,
            expected,
            atol=tol,
            rtol=10 * tol,
            equal_nan=True,
            check_device=False,
            msg=lambda text: f"{path}: {text}",
        )


def assert_replicated(module, group=None):
    for name, param in module.named_parameters() if dist.is_initialized() else ():
        mine = param.detach().contiguous().view(-1).view(torch.uint8)
        first = mine.clone()
        dist.broadcast(first, group_src=0, group=group)
        assert torch.equal(mine, first), f"{name} differs from the first rank's"


def obstacle(cls, **kw):
    """Why an optimizer of that class is not sharded, or None."""
    summary = ShardedOptimizer(cls, mlp().parameters(), **kw).summary()
    return summary.partition("\nnothing is sharded: ")[2].partition("\n")[0] or None
