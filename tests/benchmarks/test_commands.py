"""Each benchmark that has no test of its own starts, ends and prints its table."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.harness import need_simulated_device

ROWS = {
    "speed.habits": "a decay by hand",
    "speed.launches": "bf16 with masters",
    "memory.peaks": "one process, offload",
    "memory.staging": "tiny, 2",
    "traffic.groups": "shard_size, 8 ranks in groups of 4",
    "traffic.scale": "1024",
    "accuracy.precision": "bf16, fp32 masters",
    "accuracy.optimizers": "pytorch-optimizer",
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="bytes and memory are read from Linux")
@pytest.mark.parametrize("name", ROWS)
def test_a_command_runs_at_a_tiny_size(name):
    need_simulated_device()
    if name == "accuracy.optimizers" and not (find_spec("timm") and find_spec("pytorch_optimizer")):
        pytest.skip("needs timm and pytorch-optimizer")
    finished = subprocess.run(
        [sys.executable, "-m", f"benchmarks.{name}", "--tiny"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert ROWS[name] in finished.stdout
