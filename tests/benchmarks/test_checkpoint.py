"""Memory per rank during a save and a load, through the benchmark that reports it."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.memory import can_measure


@pytest.mark.slow
@pytest.mark.skipif(not can_measure("cpu"), reason="peak memory is read from Linux")
def test_memory_follows_the_shard():
    finished = subprocess.run(
        [sys.executable, "-m", "benchmarks.checkpoint", "--model", "27m", "--ranks", "4"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    rows = [line.strip("|").split("|") for line in finished.stdout.splitlines() if "|" in line]
    scaling = {key.strip(): float(cell) for key, cell in zip(rows[0], rows[2])}
    whole_state_mb = 4 * scaling["state MB"]
    assert scaling["save MB"] < whole_state_mb / 8
    assert scaling["state MB"] <= scaling["load MB"] < whole_state_mb / 2
    assert rows[3][2].strip() == "load"
    assert [max(map(float, row[1:4])) < 2.9 for row in rows[5:]] == [True] * 3
    assert rows[3][4].strip() == "load again" and float(rows[5][4]) < 2.9
