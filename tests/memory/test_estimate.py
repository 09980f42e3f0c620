import gc
import pickle
import platform
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import SGD, Adafactor, Adam, AdamW

from benchmarks.memory import PeakMeter
from tests.harness import SIMULATED, ranks, run
from zero1_optim import ShardedOptimizer, estimate_memory
from zero1_optim.__main__ import main
from zero1_optim.memory import MemoryEstimate
from zero1_optim.memory.count import parse_count

MIXED = {"dtype": torch.bfloat16, "master_dtype": torch.float32}


def resting_bytes(estimate):
    return estimate.total_bytes - estimate.staging_bytes - estimate.communicator_bytes


@pytest.mark.parametrize(
    "world_size, gigabytes", [(1, 120), (4, 41.3), (16, 21.6), (64, 16.6), (1024, 15.1)]
)
def test_the_table_of_the_zero_paper(world_size, gigabytes):
    estimate = estimate_memory("7.5B", world_size=world_size, bucket_cap_mb=25, **MIXED)
    assert resting_bytes(estimate) / 1e9 == pytest.approx(gigabytes, abs=0.0501)
    # On few ranks, a wave's gradients in fp32 outweigh the buckets in flight.
    assert estimate.staging_bytes < {1: 0.42e9, 4: 0.19e9}.get(world_size, 0.15e9)
    larger = estimate_memory("75B", world_size=world_size, bucket_cap_mb=25, **MIXED)
    assert estimate.staging_bytes == larger.staging_bytes < 0.01 * estimate.total_bytes
    assert estimate.unsharded.total_bytes / 1e9 == pytest.approx(120)


@pytest.mark.parametrize(
    "count, world_size, mib", [("125M", 16, 25), ("125M", 64, 64), ("1B", 8, 79), ("7.5B", 8, 256)]
)
def test_the_default_bucket_grows_with_the_ranks_and_the_model(count, world_size, mib):
    default, given = (
        estimate_memory(count, world_size=world_size, bucket_cap_mb=cap, **MIXED)
        for cap in (None, mib)
    )
    assert default == given


def storage_bytes():
    """Of every tensor that Python can see in this process, whoever holds it."""
    gc.collect()
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, nn.Parameter)]
    tensors += [t.grad for t in tensors if t.is_leaf and type(t.grad) is torch.Tensor]
    storages = (tensor.untyped_storage() for tensor in tensors if not tensor.is_meta)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def uneven_model(dtype):
    model = nn.Sequential(nn.Linear(64, 700), nn.Linear(700, 300), nn.Linear(300, 300))
    model.extend([nn.LayerNorm(300), nn.Linear(300, 90), nn.Linear(90, 1000)])
    model[0].requires_grad_(False)
    return model.to(dtype)


def two_groups(model):
    matrices = [p for p in model.parameters() if p.dim() > 1]
    vectors = [p for p in model.parameters() if p.dim() == 1]
    return [{"params": matrices}, {"params": vectors, "lr": 1e-4}]


@pytest.mark.parametrize(
    "world_size, base_cls, options",
    [
        (1, AdamW, MIXED),
        (3, AdamW, {}),
        (2, AdamW, MIXED | {"reduce_dtype": torch.float32}),
        (2, Adam, {"amsgrad": True, "fused": True, "grad_sync": "all_reduce"}),
        (2, SGD, {"momentum": 0.9, "grad_sync": "external"}),
        (3, AdamW, {"partition": "tensors"}),
        (2, Adafactor, {}),
    ],
    ids=str,
)
def test_a_run_holds_what_was_estimated(world_size, base_cls, options):
    options = options | {"bucket_cap_mb": 0.25}
    dtype = options.pop("dtype", torch.float32)

    def train():
        gc.collect()
        gc.freeze()  # hides what was there before, which also makes the count quick
        model = uneven_model(dtype)
        optimizer = ShardedOptimizer(base_cls, two_groups(model), **options)
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.ones(2, 64, dtype=dtype)).mean().backward()
            optimizer.step()
        return storage_bytes()

    groups = two_groups(uneven_model(dtype))
    estimate = estimate_memory(groups, world_size=world_size, base_cls=base_cls, **options)
    assert max(run(world_size, train)) == pytest.approx(resting_bytes(estimate), rel=0.005)


needs_malloc = pytest.mark.skipif(
    (platform.libc_ver()[0], platform.machine()) != ("glibc", "x86_64"),
    reason="needs tensors that come from glibc's malloc",
)


@needs_malloc
@pytest.mark.parametrize(
    "options", [{}, {"grad_sync": "all_reduce"}, {"partition": "tensors"}], ids=str
)
def test_staging_covers_the_peak_of_a_run(options):
    options = options | {"bucket_cap_mb": 2, "fused": True}

    def build(width):
        return nn.Sequential(*(nn.Linear(width, width) for _ in range(12)))

    def train(width):
        model = build(width)
        optimizer = ShardedOptimizer(AdamW, model.parameters(), **options)
        for _ in range(3):
            model(torch.ones(1, width)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        dist.barrier()

    def peak():
        PeakMeter(torch.device("cpu"))  # from here on, freed tensors leave the process
        train(128)  # loads the code
        meter = PeakMeter(torch.device("cpu"))
        train(1024)
        return meter.take()

    estimate = estimate_memory(build(1024).parameters(), world_size=3, **options)
    measured_staging = max(run(3, peak)) - resting_bytes(estimate)
    assert 0.25 < measured_staging / estimate.staging_bytes < 1.25


@needs_malloc
@pytest.mark.parametrize(
    "world_size, count, numel",
    [(2, 200, 1 << 17), pytest.param(4, 16, 1 << 21, marks=pytest.mark.slow)],
)
def test_staging_covers_widened_gradients(world_size, count, numel):
    options = {"master_dtype": torch.float32, "fused": True}

    def build():
        return [torch.ones(numel, dtype=torch.bfloat16, requires_grad=True) for _ in range(count)]

    def peak():
        PeakMeter(torch.device("cpu"))  # from here on, freed tensors leave the process
        optimizer = ShardedOptimizer(AdamW, params := build(), **options)
        for _ in range(2):
            meter = PeakMeter(torch.device("cpu"))
            sum(param[0] for param in params).backward()
            nn.utils.clip_grad_norm_(params, 0.1)
            optimizer.step()
            optimizer.zero_grad()
        return meter.take()

    estimate = estimate_memory(build(), world_size=world_size, **options)
    assert 0.5 < max(run(world_size, peak)) / estimate.staging_bytes < 1.1


def test_the_fullest_rank_need_not_be_the_first():
    def groups():
        params = [torch.ones(1 << 20, requires_grad=True) for _ in range(4)]
        return [{"params": [p], "momentum": 0.9 * (i % 2 == 0)} for i, p in enumerate(params)]

    def state_bytes():
        optimizer = ShardedOptimizer(SGD, groups())
        sum(group["params"][0].sum() for group in optimizer.param_groups).backward()
        optimizer.step()
        return sum(
            value.nbytes for part in optimizer.local_state().values() for value in part.values()
        )

    first, second = run(2, state_bytes)
    assert first < second == estimate_memory(groups(), world_size=2, base_cls=SGD).state_bytes


class Factored(torch.optim.Optimizer):
    """Keeps nested state that depends on the shape, and reads values as it steps."""

    def __init__(self, params, read=float):
        super().__init__(params, {})
        self.read = read

    def step(self, closure=None):
        for p in (p for group in self.param_groups for p in group["params"]):
            self.read(p.grad.sum())
            self.state[p]["factors"] = [p.new_zeros(n, n) for n in p.shape]


def test_state_is_measured_on_real_shapes_without_memory():
    huge = torch.empty(10**6, 3 * 10**6, device="meta", requires_grad=True)
    estimate = estimate_memory([huge], world_size=8, base_cls=Factored, bucket_cap_mb=1e6)
    assert estimate.state_bytes == 4 * 10**13


def test_a_class_that_cannot_step_on_meta_is_measured_too():
    small = torch.empty(3, 5, device="meta", requires_grad=True)
    estimate = estimate_memory([small], world_size=2, base_cls=Factored, read=torch.Tensor.numpy)
    assert estimate.state_bytes == 4 * (9 + 25)


def test_a_cast_model_on_meta_agrees_with_its_count_and_is_left_alone():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(400)))
    groups = [{"params": list(model.named_parameters())}]
    count = sum(p.numel() for p in model.parameters())
    real, counted = (estimate_memory(x, world_size=1024, **MIXED) for x in (groups, count))
    assert resting_bytes(real) == pytest.approx(resting_bytes(counted), rel=1e-4)
    assert real.staging_bytes == counted.staging_bytes  # the step's, and not the gradients'
    assert list(groups[0]) == ["params"] and groups[0]["params"][0][1].dtype == torch.float32


@pytest.mark.parametrize(
    "devices, world_size, gigabytes",
    [("meta", 2, 1), ("cpu meta", 2, 1), ("meta", 1, 0), ("cpu", 2, 0), ("", 2, 1), ("", 1, 0)],
)
@pytest.mark.parametrize("trainable", [True, False])
def test_the_allowance_for_the_communicator(devices, world_size, gigabytes, trainable):
    params = [torch.ones(8, device=device, requires_grad=trainable) for device in devices.split()]
    estimate = estimate_memory(params or 8, world_size=world_size, dtype=torch.bfloat16)
    assert estimate.communicator_bytes == gigabytes * 10**9
    assert estimate.total_bytes // 10**9 == gigabytes
    assert estimate.unsharded.communicator_bytes == 0
    assert ("allowance" in str(estimate)) == bool(gigabytes)


@ranks(1, backend=SIMULATED)
def test_parameters_on_an_accelerator_get_the_allowance():
    assert estimate_memory(nn.Linear(2, 2).parameters(), world_size=2).communicator_bytes == 10**9


def test_an_estimate_that_was_made_without_the_communicator():
    estimate = MemoryEstimate(1, 2, 3, 4, MemoryEstimate(5, 6, 7, 0))
    del vars(estimate)["communicator_bytes"]
    loaded = pickle.loads(pickle.dumps(estimate))
    assert (loaded.total_bytes, loaded.unsharded.total_bytes) == (10, 18)


@pytest.mark.parametrize(
    "count, spellings",
    [
        (7_500_000_000, ["7.5B", "7.5e9", "7.5E+09", " 7.5 b ", "7.5 billion", "7500M", 7.5e9]),
        (125_000_000, ["125m", "0.125B", ".125b", "125_000_000", 125_000_000]),
        (1_300_000, ["1,300,000", "1300k", "1.3M", "1300000"]),
        (8_030_000_000, ["8.03B", 8.03 * 1e9]),
    ],
)
def test_counts_as_people_type_them(count, spellings):
    assert [parse_count(spelling) for spelling in spellings] == [count] * len(spellings)


@pytest.mark.parametrize(
    "count",
    ["", "B", "7,5B", "1,300B", "125.000", "1.300.000", "7.5", "7GB", "8x7B", "1e99", -1, 0, True]
    + [float("nan"), float("inf")],
)
def test_unclear_counts_are_refused(count):
    with pytest.raises(ValueError, match="write it like 7.5B"):
        estimate_memory(count, world_size=2)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"world_size": 0}, "world_size must be"),
        ({"dtype": "bf16"}, "dtype must be"),
        ({"base_cls": Adafactor}, "Adafactor depends on their shapes"),
        ({"partition": "tensors"}, "pass the parameters"),
        ({"lr": -1}, "learning rate"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        estimate_memory("1B", **{"world_size": 2} | options)


def test_command_line(capsys):
    arguments = "estimate --params 7.5B --world-size 64 --dtype BF16 --master-dtype fp32"
    assert main(arguments.split()) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "7,500,000,000 bf16 parameters" in output and "Activations are not included" in output
    assert "gradients 234.38 MB 15.00 GB optimizer state 1.41 GB 90.00 GB" in output
    assert re.search(r"communicator 1\.00 GB 0 B total 18\.51 GB 120\.00 GB", output)
    assert "communicator is an allowance" in output

    with pytest.raises(SystemExit, match="2"):
        main("estimate --params 7,5B --world-size 64".split())
    assert "'7,5B' is not a clear number" in capsys.readouterr().err
