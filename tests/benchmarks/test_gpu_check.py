"""The command for GPUs, on the simulated device."""

import re
import sys

import pytest

from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check.cases import Case
from tests.harness import need_simulated_device
from tests.hazards import Scenario


def check(monkeypatch, folder, *options):
    need_simulated_device()
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--rehearse", "--out", str(folder), *options])
    return command.main(), (folder / "report.txt").read_text()


@pytest.mark.slow
def test_a_case_that_fails_or_hangs_does_not_stop_the_others(monkeypatch, tmp_path):
    cases = {
        "raises": Case(Scenario(lambda: 1 / 0)),
        "hangs": Case(Scenario(lambda: __import__("time").sleep(60)), seconds=1),
        "lacks": Case(Scenario(int), packages=("no_such_package",)),
        "works": Case(Scenario(int)),
    }
    monkeypatch.setattr(command, "all_cases", lambda rehearse: cases)
    status, report = check(monkeypatch, tmp_path)
    lines = r"raises +FAILED.*ZeroDivision.*\nhangs +FAILED.*hung\nlacks +skipped.*\nworks +ok"
    assert status == 1 and re.search(lines, report), report
    assert "Traceback" in (tmp_path / "failures.log").read_text()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_whole_rehearsal(monkeypatch, tmp_path):
    status, report = check(monkeypatch, tmp_path)
    assert status == 0, (tmp_path / "failures.log").read_text()
    assert re.search(r"\n2 +zero1_optim +- +[\d.]+ +[\d.]+ +[\d.]+\n", report), report
