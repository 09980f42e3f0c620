"""The manual's code for experts and pipelines, against one plain process with the whole model."""

import functools
import os
import re
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.harness import BACKEND, SIMULATED, cpu_only, ranks, run
from tests.reference import (
    TINY_BUCKETS,
    assert_same,
    bytes_sent,
    count_fetches,
    generator,
    rank,
    size,
)
from tests.test_docs import ROOT, code_blocks
from zero1_optim import ShardedAdamW

WIDTH, EXPERTS, LAYERS, STEPS = 6, 4, 4, 3
# With so large an eps, Adam does not hide a wrongly scaled gradient.
HYPERPARAMETERS = {"lr": 0.05, "eps": 0.1}


def section(title):
    page = (ROOT / "docs/parallelism.rst").read_text()
    parts = re.split(r"^(.+)\n[-=]{4,}\n", page, flags=re.MULTILINE)
    return code_blocks(parts[parts.index(title) + 1])


class Page(dict):
    """The names of a program that is made of the page's examples."""

    def __init__(self, options=None, **names):
        super().__init__(names, device=torch.empty(0).device)
        self.run(*section("Other kinds of parallelism"))
        self.run(*section("Clipping a model that is spread over ranks"))
        self.run(*section("Saving experts and stages"))
        options = {"bucket_cap_mb": TINY_BUCKETS, **HYPERPARAMETERS, **(options or {})}
        self["ShardedAdamW"] = functools.partial(ShardedAdamW, **options)

    def run(self, *examples):
        for example in examples:
            exec(example, self)

    def train(self, loop, batches):
        """Returns each step's gradient norm."""
        norms = []

        def loader():
            for batch in batches:
                yield batch
                norms.append(self["norm"])

        self["loader"] = loader()
        self.run(loop)
        return norms

    def close(self):
        for optimizer in self["optimizers"].values():
            optimizer.close()


def rows(step, part=0, parts=1):
    """A step's batch is the same however many ranks divide it."""
    return (3 * torch.randn(16, WIDTH, generator=generator(step))).chunk(parts)[part]


def layer(seed):
    torch.manual_seed(seed)
    return nn.Linear(WIDTH, WIDTH)


def train_alone(model, loss, steps=STEPS, max_norm=1.0):
    optimizer, norms = torch.optim.AdamW(model.parameters(), **HYPERPARAMETERS), []
    for step in range(steps):
        loss(rows(step)).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), max_norm))
        optimizer.step()
        optimizer.zero_grad()
    assert min(norms) > 1, "the clipping must bite"
    return norms


def assert_part_of(part, whole):
    mine = getattr(part, "module", part).state_dict()
    assert_same(mine, {name: whole.state_dict()[name] for name in mine}, tol=1e-5)


# Experts.


class AllToAll(torch.autograd.Function):
    """Row i goes to rank i."""

    @staticmethod
    def forward(ctx, tensor, group):
        ctx.group = group
        dist.all_to_all_single(result := torch.empty_like(tensor), tensor, group=group)
        return result

    @staticmethod
    def backward(ctx, grad):
        return AllToAll.apply(grad.contiguous(), ctx.group), None


class MixtureOfExperts(nn.Module):
    """Routes each token to one expert. Without a group it holds them all."""

    def __init__(self, group=None):
        super().__init__()
        self.group, self.parts = group, group.size() if group else 1
        self.first, self.router, self.last = layer(0), layer(1), layer(2)
        mine = torch.arange(EXPERTS).chunk(self.parts)[group.rank() if group else 0].tolist()
        self.experts = nn.ModuleList(layer(10 + number) for number in mine)
        self.numbers = mine

    def exchange(self, slots):
        slots = slots.view(self.parts, -1, *slots.shape[-2:])
        return AllToAll.apply(slots, self.group) if self.group else slots

    def forward(self, inputs):
        tokens = self.first(inputs)
        weight, choice = self.router(tokens)[:, :EXPERTS].softmax(1).max(1)
        chosen = (torch.arange(EXPERTS)[:, None] == choice)[..., None]
        arrived = self.exchange(chosen * tokens)  # by sender, expert and token
        outputs = torch.stack([e(arrived[:, i]) for i, e in enumerate(self.experts)], 1)
        mixed = (self.exchange(outputs).view(EXPERTS, -1, WIDTH) * chosen).sum(0)
        return self.last(tokens + 5 * weight[:, None] * mixed)


def train_experts(page, steps, wrap=False):
    build, wrapping, loop = section("Mixture of experts")
    page["MixtureOfExperts"] = MixtureOfExperts
    page.run(build, *[wrapping] * wrap)
    return page.train(loop, (rows(step, rank(), size()) for step in steps))


def check_experts(page, norms, steps=STEPS):
    whole = MixtureOfExperts()
    expected = train_alone(whole, lambda inputs: whole(inputs).square().mean(), steps)
    assert_same(norms, expected[-len(norms) :], tol=1e-5)
    model = getattr(page["model"], "module", page["model"])
    whole.experts = nn.ModuleList(whole.experts[number] for number in model.numbers)
    assert_part_of(model, whole)


@ranks(4, simulated=True)
def test_experts():
    warnings.simplefilter("error", UserWarning)
    fetched = count_fetches()
    for wrap, grad_sync in [(False, "auto"), (True, "auto"), (True, "reduce_scatter")]:
        page = Page({"grad_sync": grad_sync})
        check_experts(page, train_experts(page, range(STEPS), wrap))
        assert not fetched
        assert "DistributedDataParallel" not in [*page["optimizers"].values()][1].summary()
        page.close()


def test_experts_resume_with_another_number_of_replicas(tmp_path):
    def job(start, stop):
        os.chdir(tmp_path)
        page = Page()

        def steps():
            if start:
                page["load"]()
            yield from range(start, stop)

        check_experts(page, train_experts(page, steps()), stop)
        page["save"](f"step-{stop}")

    for world_size, start, stop in [(4, 0, 2), (2, 2, 3), (4, 3, 4)]:
        run(world_size, functools.partial(job, start, stop))


# Pipelines.


class Layers(nn.ModuleDict):
    def __init__(self, index=0, count=1):
        numbers = torch.arange(LAYERS).chunk(count)[index].tolist()
        super().__init__({str(number): layer(number) for number in numbers})

    def forward(self, inputs):
        for linear in self.values():
            inputs = inputs + linear(inputs).tanh()
        return inputs


def build_pipeline(schedule="Schedule1F1B", wrap=False, make=Layers, **options):
    """Returns the page, and its two loops."""
    build, *loops = section("Pipelines")

    def make_stage(index, count):
        layers = make(index, count)
        return DDP(layers, process_group=page["mesh"]["dp"].get_group()) if wrap else layers

    page = Page(options, make_stage=make_stage)
    page.run(build.replace("Schedule1F1B", schedule))
    return page, loops


def build_zero_bubble(schedule, placement):
    """Such a schedule takes several stages on each rank."""
    page, loops = build_pipeline()
    page.close()
    numbers, model = placement[page["index"]], Layers()
    for number in set(range(LAYERS)) - set(numbers):
        del model[str(number)]
    stages = []
    for number in numbers:
        (part := Layers(number, LAYERS))[str(number)] = model[str(number)]
        stage = pipelining.PipelineStage(
            part, number, LAYERS, page["device"], group=page["pipeline"]
        )
        stages.append(stage)
    steps = getattr(pipelining, schedule)(stages, 4, loss_fn=nn.functional.mse_loss)

    def run_schedule(inputs, targets):
        steps.step(*[inputs] * (0 in numbers), target=targets if LAYERS - 1 in numbers else None)

    optimizer = page["ShardedAdamW"](model.parameters(), process_group=page["mesh"]["dp"])
    page.update(model=model, optimizer=optimizer, run_schedule=run_schedule)
    page["optimizers"] = {"stages": optimizer}
    return page, loops


def train_pipeline(page, loop, steps=range(STEPS)):
    replicas = page["mesh"]["dp"]
    batches = (rows(step, replicas.get_local_rank(), replicas.size()) for step in steps)
    return page.train(loop, ((inputs, -inputs) for inputs in batches))


def check_pipeline(page, norms, steps=STEPS, max_norm=1.0):
    whole = Layers()
    expected = train_alone(whole, lambda x: (whole(x) + x).square().mean(), steps, max_norm)
    if norms is not None:
        assert_same(norms, expected[-len(norms) :], tol=1e-5)
    assert_part_of(page["model"], whole)
    page.close()


@ranks(4, simulated=True)
def test_pipelines():
    warnings.simplefilter("error", UserWarning)
    for schedule in ("ScheduleGPipe", "Schedule1F1B"):
        for which in range(2):
            page, loops = build_pipeline(schedule)
            norms = train_pipeline(page, loops[which])
            check_pipeline(page, norms)


@pytest.mark.slow
@ranks(4)
def test_pipeline_stages_in_ddp():
    for grad_sync in ("external", "auto", "reduce_scatter"):
        page, loops = build_pipeline(wrap=True, grad_sync=grad_sync)
        check_pipeline(page, train_pipeline(page, loops[0]))


@pytest.mark.slow
@cpu_only
@pytest.mark.skipif(sys.platform != "linux", reason="counts bytes in /proc")
@ranks(4)
def test_what_a_pipeline_sends():
    def wide(index, count):
        return nn.Sequential(nn.Linear(WIDTH, 500), nn.Linear(500, 500), nn.Linear(500, WIDTH))

    # On two replicas, a reduce-scatter or an all-gather sends half a stage, and DDP a whole one.
    for which, options, stages in [
        (0, {}, 4 * 0.5 + 0.5),
        (1, {}, 0.5 + 0.5),
        (0, {"wrap": True, "grad_sync": "external"}, 1 + 0.5),
        (0, {"wrap": True}, 0.5 + 0.5),
    ]:
        page, loops = build_pipeline(make=wide, bucket_cap_mb=1, **options)
        train_pipeline(page, loops[which], range(1))
        dist.barrier()
        start = bytes_sent()
        train_pipeline(page, loops[which], range(1))
        dist.barrier()
        sent = (bytes_sent() - start) / sum(p.nbytes for p in page["model"].parameters())
        assert sent == pytest.approx(stages, rel=0.03), (which, options)
        page.close()


ZERO_BUBBLE = {
    "ScheduleInterleavedZeroBubble": [(0, 2), (1, 3)],
    "ScheduleZBVZeroBubble": [(0, 3), (1, 2)],
}


@ranks(4)
def test_zero_bubble_schedules():
    for schedule, placement in ZERO_BUBBLE.items():
        page, loops = build_zero_bubble(schedule, placement)
        check_pipeline(page, train_pipeline(page, loops[1]))

        page, loops = build_zero_bubble(schedule, placement)
        page["clip_over"] = lambda *args, max_norm: None
        train_pipeline(page, loops[0])
        check_pipeline(page, None, max_norm=1e9)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [BACKEND, SIMULATED])
def test_a_pipeline_resumes_with_another_number_of_replicas(tmp_path, backend):
    def job(start, stop):
        os.chdir(tmp_path)
        page, loops = build_pipeline()
        if start:
            page["load"]()
        norms = train_pipeline(page, loops[0], range(start, stop))
        page["save"](f"step-{stop}")
        check_pipeline(page, norms, stop)

    for world_size, start, stop in [(4, 0, 2), (2, 2, 3)]:
        run(world_size, functools.partial(job, start, stop), backend=backend)


@ranks(4, timeout=200)
def test_hybrid_and_tensor_parallelism(tmp_path):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    def build():
        model = nn.Sequential(layer(0), layer(1), layer(2))
        model[2].weight.data *= 5  # so that the clipping bites
        return model

    os.chdir(tmp_path)
    os.environ["GROUP_RANK"] = str(rank() // 2)
    page = Page(model=build())
    page.run(*section("Hybrid sharding"))
    assert "a copy in each of 2 groups" in page["optimizer"].summary()

    page = Page(model=build(), plan={"1": ColwiseParallel(), "2": RowwiseParallel()})
    (loop,) = section("Tensor parallelism")
    norms = page.train(loop, [rows(step, rank() // 2, 2) for step in range(STEPS)])
    model = build()
    expected = train_alone(model, lambda inputs: model(inputs).square().mean())
    assert_same([norm.full_tensor() for norm in norms], expected, 1e-5)
