"""A tied embedding's rows go straight into the output layer's gradient, and nobody can tell."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests import simdevice
from tests.harness import ranks
from tests.reference import Job, assert_same, clip, compare, generator, rank, train
from zero1_optim import ShardedAdamW
from zero1_optim.gradients import tied_embeddings as tied

WORDS, WIDTH = 64, 6

needs_saved_hooks = pytest.mark.skipif(
    not hasattr(torch._C._autograd.SavedTensor, "unpack_hook"),
    reason="this torch does not tell whether a saved tensor has hooks",
)


class Language(nn.Module):
    def __init__(self, look_up=None, head=F.linear, **options):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(WORDS, WIDTH, **options), nn.Linear(WIDTH, WIDTH)
        if look_up is adapted_lookup:
            self.embedding.delta = nn.Parameter(torch.zeros(WORDS, WIDTH))
        self.look_up, self.head = look_up or (lambda embedding, ids: embedding(ids)), head

    def forward(self, batch):
        ids = (batch[:, :3].abs() * 3).long()  # with repeats, and with zeros
        hidden = self.layer(self.look_up(self.embedding, ids)).tanh()
        return self.head(hidden, self.embedding.weight) + hidden.sum(-1, keepdim=True)


class Blocked(torch.autograd.Function):
    forward = staticmethod(lambda ctx, tensor: tensor.clone())
    backward = staticmethod(lambda ctx, grad: None)


class Kept(torch.autograd.Function):
    """Gives the same tensor as the gradient in every pass."""

    grad = None
    forward = staticmethod(lambda ctx, weight: weight.sum())

    @staticmethod
    def backward(ctx, grad):
        Kept.grad = grad.new_full((WORDS, WIDTH), 0.01) if Kept.grad is None else Kept.grad
        return Kept.grad


def autocast_head(hidden, weight):
    with torch.autocast(weight.device.type, torch.bfloat16):
        return F.linear(hidden, weight).float()


def adapted_head(hidden, weight):
    """One tensor is the gradient of both terms, and the other term's node runs after the lookup."""
    return F.linear(hidden, weight + adapted_head.early.pop())


def adapted_lookup(embedding, ids):
    adapted_head.early = [embedding.delta.sin()]
    return embedding(ids)


def checkpointed(reentrant):
    def look_up(embedding, ids):
        one = torch.ones((), requires_grad=True)
        return checkpoint(lambda x: embedding(ids) * x, one, use_reentrant=reentrant)

    return look_up


SPARED = {
    "plain": {},
    "padding": {"padding_idx": 0},
    "by frequency": {"scale_grad_by_freq": True, "padding_idx": 1},
    "int32": {"look_up": lambda embedding, ids: embedding(ids.int().t()).transpose(0, 1)},
    "twice": {"look_up": lambda embedding, ids: embedding(ids) * embedding(ids.flip(0) + 1)},
    "and nothing": {"look_up": lambda embedding, ids: embedding(ids) + embedding(ids[:0]).sum()},
    "bias": {"head": lambda hidden, weight: F.linear(hidden, weight, hidden.new_ones(WORDS))},
    "matmul": {"head": lambda hidden, weight: hidden @ weight.T},
    "two heads": {"head": lambda hidden, w: F.linear(hidden, w) * F.linear(hidden.sin(), w)},
    "autocast": {"head": autocast_head},
    "a kept gradient": {"head": lambda hidden, weight: hidden + Kept.apply(weight)},
    "an expanded gradient": {"head": lambda hidden, weight: hidden + weight.sum() / 100},
    "a shared gradient": {"head": adapted_head, "look_up": adapted_lookup},
    "no gradient from the head": {"head": lambda hidden, w: Blocked.apply(F.linear(hidden, w))},
}
LEFT_ALONE = {
    "untied": {"head": lambda hidden, weight: hidden},
    "long": {"look_up": lambda embedding, ids: embedding(ids.repeat(1, 4))},
    "sparse": {"sparse": True},
    "a sparse head": {
        "head": lambda hidden, w: hidden + F.embedding(w.new_ones(1).long(), w, sparse=True)
    },
    "checkpoint": {"look_up": checkpointed(False)},
    "reentrant checkpoint": {"look_up": checkpointed(True)},
}


def spy():
    """Makes tiny embeddings worth the search. Returns a list that grows with each lookup taken."""
    tied.BYTES_PER_NODE = 0
    taken, take = [], tied._Tie.take

    def counting(*args):
        result = take(*args)
        taken.extend(result or ())
        return result

    tied._Tie.take = counting
    return taken


def accumulate(job):
    seen = []
    for step in range(3):
        job.opt.zero_grad(set_to_none=step != 1)
        with job.no_sync():
            job.backward(job.loss(step + 10))
        job.backward(job.loss(step + 20))
        job.backward(job.loss(step))
        seen.append(clip(job))
        job.opt.step()
    return seen


@needs_saved_hooks
@ranks(2)
def test_every_form_of_graph_gives_the_plain_result():
    taken = spy()
    for name, options in {**SPARED, **LEFT_ALONE}.items():
        simulated = torch.empty(0).device.type == simdevice.DEVICE
        if simulated and ("autocast" in name or "sparse" in name):
            continue  # which it lacks
        taken.clear()
        print(name)
        compare(lambda job: train(job, between=clip), lambda o=options: Language(**o), tol=1e-5)
        assert bool(taken) == (name in SPARED), name


@needs_saved_hooks
@ranks(3)
def test_every_mode_accumulates():
    taken = spy()
    for wrap in (False, True):
        for grad_sync in ("auto", "reduce_scatter", "all_reduce"):
            taken.clear()
            compare(accumulate, Language, wrap=wrap, grad_sync=grad_sync, tol=1e-5)
            assert len(taken) == 9


@needs_saved_hooks
@ranks(2)
def test_the_sum_has_the_same_bits_and_no_second_tensor():
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            new = not (func.is_view or func._schema.is_mutable)
            if new and isinstance(result, torch.Tensor) and result.numel() == WORDS * WIDTH:
                made.append(func)
            return result

    spy()
    for dtype in (torch.float32, torch.bfloat16):
        grads, counts = [], []
        for sharded in (False, True):
            job, made = Job(sharded, lambda d=dtype: Language().to(d), False, {}), []
            job.opt = job.optimizer(job.module.parameters(), torch.optim.SGD)
            loss = job.loss(0)
            with job.no_sync(), Sizes():
                loss.backward()
            grads.append(job.module.embedding.weight.grad)
            counts.append(len(made))
        assert torch.equal(*grads)
        assert counts == [3, 1]


@ranks(2)
def test_hooks_see_the_whole_gradient():
    def on_tensor(weight, lookup, note):
        return weight.register_hook(note)

    def on_accumulator(weight, lookup, note):
        return lookup.next_functions[0][0].register_prehook(lambda grads: note(grads[0]))

    def on_lookup(weight, lookup, note):
        return lookup.register_hook(lambda sent, received: note(sent[0]))

    def after_accumulation(weight, lookup, note):
        return weight.register_post_accumulate_grad_hook(lambda weight: note(weight.grad))

    spy()
    for register in (on_tensor, on_accumulator, on_lookup, after_accumulation):

        def loop(job, register=register):
            seen, handles = [], []

            def hook(embedding, args, output):
                while handles:
                    handles.pop().remove()
                note = lambda grad: seen.append(grad.clone())  # noqa: E731
                handles.append(register(embedding.weight, output.grad_fn, note))

            job.module.embedding.register_forward_hook(hook)
            train(job)
            assert len(seen) == 4
            return seen

        compare(loop, Language, tol=1e-5)


@ranks(2)
def test_hooks_that_keep_the_heads_gradient_or_come_late():
    def loop(job):
        kept, weight = [], job.module.embedding.weight

        def head(hidden, weight):
            transposed = weight.t()
            transposed.register_hook(kept.append)
            return hidden @ transposed

        def look_up(embedding, ids):
            def register(grad):
                handles.append(weight.register_hook(lambda grad: grad * 2))

            while handles:
                handles.pop().remove()
            earlier = embedding(ids + 1)
            earlier.register_hook(register)
            return earlier * embedding(ids)

        handles, job.module.head = [], head
        train(job, 2)
        job.module.look_up = look_up
        train(job, 2)
        return kept

    spy()
    compare(loop, Language, tol=1e-5)


@ranks(2)
def test_a_hook_after_accumulation_runs_once_when_the_head_sends_nothing():
    def loop(job):
        def damp(weight):
            weight.grad.mul_(0.1)

        job.module.embedding.weight.register_post_accumulate_grad_hook(damp)
        train(job)

    spy()
    for wrap in (False, True):
        compare(loop, lambda: Language(**SPARED["no gradient from the head"]), wrap=wrap, tol=1e-5)


@ranks(2)
def test_freezing_between_forward_and_backward():
    def loop(job, earlier_steps):
        train(job, earlier_steps)
        job.opt.zero_grad()
        loss = job.loss(9)
        job.module.embedding.requires_grad_(False)
        job.backward(loss)
        job.opt.step()

    spy()
    for steps in (0, 2):
        for wrap in (False, True):
            compare(lambda job, n=steps: loop(job, n), Language, wrap=wrap, tol=1e-5)


@ranks(2)
def test_a_graph_that_is_used_again():
    def loop(job):
        weight, layer, seen = job.module.embedding.weight, job.module.layer, []
        armed = []

        def raising(grad):
            if armed:
                raise KeyError(armed.pop())

        job.module.embedding.register_forward_hook(
            lambda module, args, output: output.register_hook(raising) and None
        )
        for step in range(3):
            loss = job.loss(step)
            armed.append("once")
            with pytest.raises(KeyError):
                loss.backward(retain_graph=True)
            seen += torch.autograd.grad(loss, weight, retain_graph=True)
            job.opt.zero_grad()
            job.backward(loss, retain_graph=True, inputs=list(layer.parameters()))
            assert weight.grad is None
            job.backward(loss, retain_graph=True)
            seen += torch.autograd.grad(loss, weight, retain_graph=True)
            job.backward(loss)
            seen.append(clip(job))
            job.opt.step()
        return seen

    spy()
    compare(loop, Language, tol=1e-5)


@ranks(2)
def test_create_graph_keeps_the_lookup_differentiable():
    spy()
    results = []
    for sharded in (False, True):
        job = Job(sharded, Language, False, {})
        job.opt = job.optimizer(job.module.parameters(), torch.optim.SGD)
        with job.no_sync():
            job.loss(0).backward(create_graph=True)
        penalty = job.module.embedding.weight.grad.square().sum()
        results.append(torch.autograd.grad(penalty, job.module.layer.weight))
    assert_same(*results)


@ranks(2)
def test_the_search_keeps_nothing_alive_and_stops_when_it_finds_nothing():
    spy()
    searches, trace = [], tied._count_senders
    tied._count_senders = lambda roots: searches.append(len(roots)) or trace(roots)
    gc.disable()
    for options, expected in (({}, [1, 1, 1]), (LEFT_ALONE["untied"], [1])):
        searches.clear()
        model = Language(**options)
        optimizer = ShardedAdamW(model.parameters())
        for step in range(3):
            loss = model(torch.randn(5, 7, generator=generator(step + rank()))).sum()
            loss.backward()
            loss = weakref.ref(loss)
            assert loss() is None
            optimizer.step()
        assert searches == expected
        optimizer.close()
