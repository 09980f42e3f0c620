"""Loops in which the ranks look alike and are not, or the other way round."""

import functools

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.engine.test_unsharded import compare_ranks
from tests.harness import SIMULATED, cpu_only, ranks, run
from tests.reference import ADAMW, SGD, Job, batch, compare, generator, mlp, rank, train
from zero1_optim import save_checkpoint

pytestmark = pytest.mark.filterwarnings("error::zero1_optim.NotShardedWarning")

SWAPS = [12, 16], [16, 12]


def log(job):
    if rank() == 0:
        grads = [param.grad for param in job.module.parameters()]
        return [(g.abs().max().item(), g[0].sum().item(), g[:2].tolist(), str(g)) for g in grads]


@ranks(2)
def test_a_read_on_one_rank_changes_no_arithmetic():
    def sharpness_aware(job):
        params = list(job.module.parameters())
        for step in range(6):
            job.opt.zero_grad()
            job.backward(job.loss(step))
            log(job)
            with torch.no_grad():
                norm = torch.stack([param.grad.norm() for param in params]).norm()
                job.opt.param_groups[0]["lr"] = 0.01 / norm.item()
                for param in params:
                    param.add_(param.grad * (0.05 / norm))
            job.opt.step()

    def vanishing(job):
        def between(job, step):
            for param in job.module.parameters():
                param.grad.mul_(1e-10**step)
                if rank() == 0:
                    param.grad.unsqueeze(0)  # such a view makes it a plain tensor

        train(job, 6, between)

    for loop in (sharpness_aware, vanishing):
        assert "nothing is sharded" not in compare(loop, wrap=True).opt.summary()


@ranks(2)
def test_equal_values_in_other_forms_stay_sharded():
    def loop(job):
        train(job, 2)
        box = [job.opt.state_dict() if rank() == 0 else None]
        dist.broadcast_object_list(box, device=torch.device("cpu"))
        job.opt.load_state_dict(box[0])
        job.opt.param_groups[0]["lr"] = np.float64(0.03) if rank() else 0.03
        train(job, 2)

    assert "nothing is sharded" not in compare(loop, optimizer=ADAMW(), wrap=True).opt.summary()


@cpu_only
@ranks(2)
def test_small_differences_end_the_sharding():
    def numpy_rate(job):
        job.opt.param_groups[0]["lr"] = np.float32(0.01 + 0.01 * rank())

    def one_element(job):
        job.module[2].weight.data[11, 12] += rank()

    def one_sign(job):
        job.module[2].weight.data[11, 12] *= 1 - 2 * rank()

    def one_bit(job):
        job.module[2].weight.data.view(torch.int32)[11, 12] ^= rank()

    def two_swapped(job):
        job.module[2].weight.data[11, [12, 16]] = job.module[2].weight.data[11, SWAPS[rank()]]

    weights = [(edit, "other values") for edit in (one_element, one_sign, one_bit, two_swapped)]
    for edit, notice in [(numpy_rate, "lr of group 0"), *weights]:
        compare_ranks(lambda job: (train(job, 2), edit(job), train(job, 2)), notice)  # noqa: B023


def wide():
    return nn.Sequential(*(nn.Linear(*sizes) for sizes in [(7, 300)] + [(300, 300)] * 5))


def flip_a_sign(weight):
    weight[11, 12] *= 1 - 2 * rank()


def swap_two_rows(weight):
    weight[[12, 16]] = weight[SWAPS[rank()]]


@pytest.mark.parametrize("edit", [flip_a_sign, swap_two_rows])
def test_on_a_device_a_small_edit_is_an_error_within_two_steps(edit):
    def loop():
        job = Job(True, wide, True, {"bucket_cap_mb": 0.2})
        job.opt = job.optimizer(job.module.parameters(), **SGD())
        train(job, 3)
        edit(job.module[2].weight.data)
        with pytest.raises(RuntimeError, match=r"2\.weight\) was written differently"):
            train(job, 2)

    run(2, loop, backend=SIMULATED)


@ranks(2, simulated=True)
def test_sums_that_cancel_and_other_strides_are_no_difference():
    def model():
        return nn.Sequential(nn.Conv2d(3, 31, 2), nn.Flatten(), nn.Linear(124, 10))

    job = Job(True, model, True, {})
    job.opt = job.optimizer(job.module.parameters(), **SGD())
    for step in range(12):
        job.opt.zero_grad()
        labels = torch.arange(4) + rank()
        nn.functional.cross_entropy(job.model(torch.randn(4, 3, 3, 3)), labels).backward()
        if rank() == 0 and step % 2:  # each column of this gradient sums to zero
            job.module[2].weight.grad.unsqueeze(0)
        nn.utils.clip_grad_norm_(job.module.parameters(), 0.1)
        job.opt.step()
        if rank() == 0 and step == 8:
            job.opt.zero_grad()
            job.module.to(memory_format=torch.channels_last)
    assert "nothing is sharded" not in job.opt.summary()


def edit_one_element_of_a_gradient(plain, when, job, step):
    grad = job.module[1].weight.grad
    if plain == "all" or (plain == "all on one rank" and rank()):
        nn.utils.clip_grad_value_(job.module.parameters(), 100)
    if step == when and (rank() or plain == "it"):
        grad[11, 12] += 0.1 * grad.abs().max() * rank()


@pytest.mark.parametrize(
    ("plain", "when"),
    [("it", 2), ("it on one rank", 2), ("all", 2), ("all", 3), ("all on one rank", 3)],
)
def test_the_edit_of_one_element_of_a_gradient(plain, when):
    def loop(job):
        train(job, 6, functools.partial(edit_one_element_of_a_gradient, plain, when))

    def on_a_device():
        job = Job(True, wide, True, {})
        job.opt = job.optimizer(job.module.parameters(), **SGD())
        with pytest.raises(RuntimeError, match=r"1\.weight\) differs between the ranks"):
            loop(job)

    run(2, lambda: bool(compare_ranks(loop, "differs between", model=wide)), backend="gloo")
    run(2, on_a_device, backend=SIMULATED)


def negate(grad):
    if rank():
        grad.mul_(-1)


def negate_by_a_tensor(grad):
    if rank():
        grad.mul_(torch.tensor(-1.0))


def heal_on_one_rank(grad):
    grad[3, 4] = torch.nan
    if rank():
        grad.nan_to_num_()


def scale_when_plain(grad):
    grad.clamp_(-100, 100).mul_(1 + 0.003 * rank())


@pytest.mark.parametrize("edit", [negate, negate_by_a_tensor, heal_on_one_rank, scale_when_plain])
def test_edits_that_a_norm_would_miss(edit):
    def loop(job):
        train(job, 5, lambda job, step: edit(job.module[2].weight.grad) if step == 2 else None)

    def on_a_device():
        job = Job(True, mlp, True, {})
        job.opt = job.optimizer(job.module.parameters(), **SGD())
        with pytest.raises(RuntimeError, match=r"2\.weight\) differs between the ranks"):
            loop(job)

    run(2, lambda: bool(compare_ranks(loop, "differs between")), backend="gloo")
    run(2, on_a_device, backend=SIMULATED)


@cpu_only
@ranks(2)
def test_a_weight_that_is_transposed_where_it_lies():
    def loop(job):
        train(job, 2)
        if rank():
            job.module[1].weight.data = job.module[1].weight.data.t()
        train(job, 1)

    compare_ranks(loop, "other values", wrap=False, model=wide)


@pytest.mark.parametrize("ending", ["save", "close"])
def test_on_a_device_an_edit_before_the_last_step_is_found_at_the_end(ending, tmp_path):
    def loop():
        job = Job(True, wide, True, {})
        job.opt = job.optimizer(job.module.parameters(), **SGD())
        train(job, 2)
        flip_a_sign(job.module[2].weight.data)
        train(job, 1)
        with pytest.raises(RuntimeError, match=r"2\.weight\) was written differently"):
            save_checkpoint(tmp_path, job.model, job.opt) if ending == "save" else job.opt.close()
        assert not list(tmp_path.iterdir())

    run(2, loop, backend=SIMULATED)


@cpu_only
@ranks(2)
def test_sparse_gradients_that_differ_only_in_their_rows_or_in_size():
    def loop(job, rows):
        job.loss = lambda step: job.model(torch.tensor(rows)).sum()
        with job.no_sync():
            train(job, 3)

    table = functools.partial(nn.Embedding, 3000, 4, sparse=True)
    for rows in ([rank()], list(range(1 + 400 * rank()))):
        plain = SGD(momentum=0, weight_decay=0)
        compare_ranks(functools.partial(loop, rows=rows), "no_sync", model=table, optimizer=plain)


@ranks(2)
def test_an_embedding_with_max_norm_stays_plain():
    weights = []
    for sharded in (False, True):
        job = Job(sharded, lambda: nn.Embedding(3000, 4, max_norm=1.0), True, {})
        with pytest.warns(match="max_norm") if sharded else torch.enable_grad():
            job.opt = job.optimizer(job.module.parameters(), **SGD())
        job.loss = lambda step, job=job: -job.model(torch.tensor([rank(), 9 + step])).sum()
        train(job, 5)
        weights.append(job.module.weight)
    torch.testing.assert_close(*weights)


@ranks(2)
def test_a_rank_may_miss_all_sharded_parameters_while_ddp_averages():
    class Branch(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk, self.head = nn.Linear(7, 7), mlp()

        def forward(self, x, with_head):
            return self.head(self.trunk(x)) if with_head else self.trunk(x)

    def loop(job):
        model = nn.parallel.DistributedDataParallel(job.module, find_unused_parameters=True)
        plain = torch.optim.SGD(job.module.trunk.parameters(), lr=0.1)
        for step in range(5):
            model.zero_grad()
            model(batch(step), (step + rank()) % 3).square().mean().backward()
            plain.step()
            job.opt.step()

    compare(loop, Branch, groups=lambda module: module.head.parameters())


@ranks(2)
def test_state_may_become_weights():
    def loop(job):
        train(job, 2)
        params, seen = list(job.module.parameters()), []
        for clone in (True, False):
            kept = [param.data for param in params]
            for param in params:
                average = job.opt.state[param]["ax"]
                param.data = average.clone() if clone else average
            with torch.no_grad():
                seen.append(job.module(batch(9)))
            for param, data in zip(params, kept):
                param.data = data
        average = job.opt.state[params[0]]["ax"]
        made = [nn.Parameter(average.clone()), average.clone().requires_grad_(), average.clone()]
        made[2].requires_grad = True
        train(job, 2)
        return seen, made, [tensor.requires_grad for tensor in made], type(made[0]).__name__

    compare(loop, optimizer={"cls": torch.optim.ASGD, "lr": 0.05, "t0": 0}, wrap=True)


@cpu_only
@ranks(2)
def test_overlap_leaves_an_encoders_fast_path_alone():
    def loop(job):
        if job.sharded:
            job.opt.overlap_gather(job.module)
        inputs = torch.randn(2, 4, 8, generator=generator(rank()))
        padding = torch.tensor([[0, 0, 0, 1], [0, 0, 1, 1]]).bool()
        job.loss = lambda step: job.model(inputs, src_key_padding_mask=padding)[..., 0].mean()
        train(job, 4)
        with torch.no_grad():
            return job.module.eval()(inputs, src_key_padding_mask=padding)

    def encoder():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), 2)

    compare(loop, encoder, wrap=True, tol=1e-5)
