"""The dry run: its command line, its cache, the device's dry mode, and all of them together."""

import json
import subprocess
import sys
from importlib.util import find_spec

import psutil
import pytest
import torch

from benchmarks.common.errors import BenchmarkError
from benchmarks.dryrun import cache
from benchmarks.dryrun.cells import Case, Cell, Contender, Shape
from benchmarks.dryrun.contenders import recipe
from benchmarks.dryrun.model import build_model
from benchmarks.dryrun.simulator import Simulator
from benchmarks.dryrun.trace import Op, repeats
from tests import simdevice
from tests.harness import need_simulated_device, run
from zero1_optim import estimate_memory
from zero1_optim.flags import read_options

SMALL = "layers=2,width=512,vocabulary=4096"


def test_cases_and_contenders_as_people_type_them():
    case = Case.parse("1b:layers=3,tied=false-bf16-64-muon-accum4")
    assert case == Case(case.name, Shape(3, 2048, 8192, 128256, False), "bfloat16", 64, "muon", 4)
    assert Case.parse(f"{SMALL}-fp32-8").shape == Shape(2, 512, 2048, 4096, True)
    ours = Contender.parse("ours:bucket_cap_mb=0.5,shard_size=node,offload_state,overlap")
    assert ours.options == {"bucket_cap_mb": 0.5, "shard_size": "node", "offload_state": True}
    assert ours.overlap and not ours.always_sync


@pytest.mark.parametrize(
    "text",
    ["1b", "2b-fp32-8", "1b-int8-8", "1b-fp32-0", "1b:depth=2-fp32-8", "1b:width=x-fp32-8"]
    + ["width=8-fp32-8", "width=none-fp32-8", "1b:tied=no-fp32-8", "1b-fp32-8-adam"],
)
def test_a_wrong_case_is_refused(text):
    with pytest.raises(BenchmarkError):
        Case.parse(text)


def test_a_change_to_the_product_outdates_only_its_own_recordings(tmp_path, monkeypatch):
    (tmp_path / "tests").symlink_to(cache.ROOT / "tests")
    (product := tmp_path / "zero1_optim").mkdir()
    monkeypatch.setattr(cache, "ROOT", tmp_path)
    cells = [Cell(Case.parse("1b-fp32-8"), Contender.parse(name), 8, 4) for name in ("ddp", "ours")]
    for cell in cells:
        cache.Cache(tmp_path).save(cell, [cell.contender.name])
    assert list(map(cache.Cache(tmp_path).load, cells)) == [["ddp"], ["ours"]]
    (product / "new.py").write_text("pass")
    assert list(map(cache.Cache(tmp_path).load, cells)) == [["ddp"], None]


def test_a_step_repeats_another_unless_its_work_differs():
    def step(nbytes, key=0, name="aten::cat"):
        return [Op("kernel", name=name, nbytes=nbytes), Op("record", key=key)]

    assert repeats(step(37124), step(36868, key=5))
    assert not repeats(step(1 << 30), step((1 << 30) + (1 << 20)))
    assert not repeats(step(8), step(8, name="aten::mul"))
    assert not repeats(step(8), step(8) * 2) and not repeats([], step(8))


def test_large_tensors_are_traced_and_take_no_memory():
    def body():
        simdevice.load().start_dry_run()
        before, size = psutil.Process().memory_info().rss, 2**14
        weights = torch.empty(size, size, device=simdevice.DEVICE)
        assert (weights @ weights).abs().shape == weights.shape
        pinned = torch.zeros(size, size, pin_memory=True).copy_(weights, non_blocking=True)
        weights.copy_(pinned + pinned)
        assert weights[0, 0].item() == 0 and simdevice.counts()["peak"] == 3 * weights.nbytes
        assert psutil.Process().memory_info().rss - before < weights.nbytes / 4
        trace = map(Op._make, simdevice.take_trace())
        work = [(op.kind, op.nbytes >> 30, op.flops) for op in trace if op.kind != "record"]
        assert work == [
            *[("kernel", 3, 2 * size**3), ("kernel", 2, 0), ("host_kernel", 1, 0), ("copy", 1, 0)],
            *[("host_kernel", 3, 0), ("pageable_copy", 1, 0), ("sync", 0, 0)],
            *[("kernel", 0, 0), ("sync", 0, 0)],
        ]
        assert torch.arange(4.0, device=simdevice.DEVICE).sum().item() == 6  # small ones still run

    need_simulated_device()
    run(1, body, backend=None)


@pytest.mark.slow
def test_the_command(tmp_path):
    need_simulated_device()
    names = ["ddp", "zero", "fsdp2", "ours", "ours:grad_sync=reduce_scatter,overlap"]
    finished = subprocess.run(
        [sys.executable, "-m", "benchmarks.dryrun", "--cases", f"{SMALL}-fp32-64-accum2"]
        + ["--ranks", "2", "--fresh", "--trace", "pcie", "--output", str(tmp_path)]
        + ["--contenders", *names],
        cwd=cache.ROOT,
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    (result,) = json.loads((tmp_path / "dryrun.json").read_text())["results"]
    entries = result["entries"]
    assert list(entries) == names and all(entry["steady"] for entry in entries.values())
    model_bytes = 4 * entries["ddp"]["parameters"]
    assert entries["ddp"]["peak_bytes"] > 4 * model_bytes > entries["ours"]["peak_bytes"] * 0.8
    for name, entry in entries.items():
        assert entry["ms"]["pcie"] > 1e3 * model_bytes / 20e9  # the least that two ranks send
        assert bool(entry["handshakes"]) == name.startswith("ours")
    assert "simulated" in (tmp_path / "dryrun.md").read_text()
    assert len(list(tmp_path.glob("*_pcie.trace.json"))) == len(names)
    assert (tmp_path / "dryrun.png").exists() == bool(find_spec("matplotlib"))


@pytest.mark.slow
def test_from_python(tmp_path):
    need_simulated_device()
    case = f"{SMALL}-bf16-64"
    with Simulator(tmp_path, fresh=True) as simulator:
        with pytest.raises(BenchmarkError, match="grad_sync must be one of"):
            simulator.measure(case, "ours:grad_sync=never", ranks=2)
        exact = simulator.measure(case, "ours:shard_size=2", ranks=4)
        assert exact.steady and simulator.measure(case, "ours:shard_size=2", ranks=4) == exact
        quick = simulator.measure(case, "ours:shard_size=2", ranks=4, quick=True)
        assert quick.ms == pytest.approx(exact.ms, rel=0.05)
        assert simulator.measure(case, "ours:offload_state,master_dtype=fp32", ranks=1).copied_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "contender", "ranks"),
    [
        ("1b-fp32-8", "ours", 8),
        ("1b-fp32-8", "ours:offload_state", 8),
        ("1b-fp32-8", "ours:offload_state", 1),
        ("1b-bf16-8", "ours:average,master_dtype=fp32", 8),
        ("1b-fp32-8-muonadam", "ours", 8),
        ("8b-bf16-8", "ours:offload_state", 8),
    ],
)
def test_the_estimate_agrees_with_the_peak(case, contender, ranks, tmp_path):
    """So few tokens leave out the activations, as the estimate does."""
    need_simulated_device()
    with Simulator(tmp_path, fresh=True) as simulator:
        peak = simulator.measure(case, contender, ranks, quick="muon" not in case).peak_bytes
    parsed, ours = Case.parse(case), Contender.parse(contender)
    model = build_model(parsed.shape, getattr(torch, parsed.dtype), "meta")
    ((cls, params, keywords),) = recipe(model, parsed.muon)
    keywords |= read_options(ours.options) | {"weight_averages": int(ours.average)}
    estimate = estimate_memory(params, base_cls=cls, world_size=ranks, **keywords)
    # Whole tensors leave in another order than the estimate guesses.
    most = 1.06 if parsed.muon else 1.02
    assert 0.999 < (estimate.total_bytes - estimate.communicator_bytes) / peak < most
