"""The benchmark command, end to end on a tiny model. Nothing here depends on speed."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from benchmarks.memory import PeakMeter, can_measure
from benchmarks.speed.race.cases import CASES
from benchmarks.speed.race.results import Entry, Result
from tests.harness import cpu_only, ranks


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="bytes and memory are read from Linux")
def test_race_measures_every_contender(tmp_path):
    # DeepSpeed is left out for the time that it takes to import.
    names = [name for name in CASES["tiny"].contenders if name != "deepspeed"]
    if not hasattr(torch.cpu.Stream, "record_event"):  # without which FSDP2 fails on the CPU
        names.remove("fsdp2")
    finished = subprocess.run(
        [sys.executable, "-m", "benchmarks.speed.race", "--cases", "tiny", "--device", "cpu"]
        + ["--output", str(tmp_path), "--contenders", *names],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr

    if not find_spec("fairscale"):
        assert "skipped fairscale" in finished.stdout
        names.remove("fairscale")
    result = json.loads((tmp_path / "race.json").read_text())["results"]["tiny"]
    entries = result["entries"]
    assert sorted(entries) == sorted(names)
    for name, entry in entries.items():
        assert len(entry["step_ms"]) == CASES["tiny"].rounds * CASES["tiny"].steps
        assert (entry["peak_model_sizes"] is None) == (name == "floor")

    # On two ranks an all-reduce sends one model size, and sharing the updated half adds a half.
    for name, model_sizes in {"floor": 1, "ddp": 1, "torch-zero": 1.5}.items():
        sent = entries[name]["bytes_per_step"] / result["model_bytes"]
        assert sent == pytest.approx(model_sizes, rel=0.03), name

    assert "| DDP + AdamW" in finished.stdout
    assert (tmp_path / "race.png").exists() == bool(find_spec("matplotlib"))


@pytest.mark.skipif(not can_measure("cpu"), reason="memory is read from Linux with glibc")
@cpu_only
@ranks(1)
def test_peak_meter_sees_a_spike_once():
    meter = PeakMeter(torch.device("cpu"))
    spike_bytes = torch.ones(25_000_000).nbytes
    assert meter.take() == pytest.approx(spike_bytes, rel=0.1)
    assert meter.take() < 0.1 * spike_bytes


@pytest.mark.parametrize(
    ("loss", "agrees"), [(5.000001, True), (5.01, False), (float("nan"), False)]
)
def test_one_stray_loss_on_one_rank_is_a_disagreement(loss, agrees):
    entries = {
        "ddp": Entry(losses={"timing": [[6.0, 6.1], [5.1, 5.0], [4.0, 4.1]]}),
        "ours": Entry(losses={"timing": [[6.0, 6.1], [5.1, loss], [4.0, 4.1]]}),
    }
    disagreements = Result(CASES["tiny"], "cpu", 1, entries).disagreements()
    assert ["loss of ours" in line for line in disagreements] == ([] if agrees else [True])
