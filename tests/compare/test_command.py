"""``zero1-optim compare``, as a user types it."""

import json
import re
import signal
import sys
import time

import psutil
import pytest

from tests.programs import Program
from tests.run.test_command import SCRIPTS, TORCHRUN, execute
from zero1_optim.__main__ import main

COMPARE = [sys.executable, "-m", "zero1_optim", "compare"]
ENDLESS = str(SCRIPTS / "endless.py")


def compare(folder, *words, **variables):
    command = [*COMPARE, "--json", "result.json", *words]
    status, output = execute(command, folder, CUDA_VISIBLE_DEVICES="", **variables)
    return status, output, json.loads((folder / "result.json").read_text())


def survivors(folder):
    pids = filter(psutil.pid_exists, map(int, (folder / "pids").read_text().split()))
    return [pid for pid in pids if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]


@pytest.mark.slow
def test_an_endless_job_that_seeds_nothing(tmp_path):
    status, output, result = compare(tmp_path, "--require", ENDLESS)
    assert status == 0 and result["agree"] and not survivors(tmp_path), output
    assert output.index("runs twice") < output.index("20/20") < output.index("peak memory (host)")
    assert result["optimizers_sharded"] == ["AdamW at endless.py:18"]
    assert result["left_unsharded"] == [] and len(result["weights"]["by_step"]) == 20
    for run in (result["plain"], result["sharded"]):
        assert run["steps"] == 20 and 0 < run["step_seconds"] < 1 and run["peak_bytes"] > 10**8


@pytest.mark.slow
def test_a_wrongly_scaled_gradient(tmp_path):
    status, output, result = compare(tmp_path, "--steps", 3, ENDLESS, "wrong")
    assert (status, result["verdict"]) == (1, "different") and not survivors(tmp_path), output
    assert result["gradient_norms"]["by_step"][0] == pytest.approx(1)


@pytest.mark.slow
def test_a_command_that_fails(tmp_path):
    status, output, result = compare(tmp_path, ENDLESS, "failing")
    assert (status, result["agree"]) == (3, False)
    assert "out of luck" in output and "The plain run failed: exit status 1" in output


@pytest.mark.slow
def test_a_shell_script_that_already_has_run_in_it(tmp_path):
    (tmp_path / "train.sh").write_text(f"{sys.executable} -m zero1_optim run --require {ENDLESS}")
    status, output, result = compare(tmp_path, "--steps", 3, "train.sh")
    assert status == 0 and result["optimizers_sharded"] == ["AdamW at endless.py:18"], output


@pytest.mark.slow
def test_a_script_that_shards_for_itself_has_no_plain_run(tmp_path):
    script = "import torch, zero1_optim; zero1_optim.ShardedAdamW([torch.ones(1)]).step()"
    status, output, result = compare(tmp_path, "--steps", 1, sys.executable, "-c", script)
    assert status == 3 and "the script shards its AdamW itself" in result["explanation"], output


@pytest.mark.slow
def test_an_interruption_leaves_no_process(tmp_path):
    with Program([*COMPARE, "--steps", "999999", ENDLESS], tmp_path) as program:
        deadline = time.monotonic() + 60
        while not re.search(r"[1-9]\d*/999999", program.output):
            assert time.monotonic() < deadline, program.output
            time.sleep(0.1)
        program._process.send_signal(signal.SIGTERM)
        assert program.wait(60) == 128 + signal.SIGTERM and not survivors(tmp_path)


@pytest.mark.parametrize(
    "arguments, variables, message",
    [
        ("", {}, "name the script"),
        ("--steps 0 a.py", {}, "not a whole number from 1 up"),
        ("--json no/folder.json a.py", {}, "a folder that exists"),
        (f"--json {sys.executable}/result.json a.py", {}, "a folder that exists"),
        ("a.py", {"RANK": "1", "WORLD_SIZE": "2"}, "put compare in front of the launcher"),
    ],
)
def test_bad_usage_is_explained(arguments, variables, message, capsys, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match="2"):
        main(["compare", *arguments.split()])
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("package", ["diffusers", "trl", "sentence_transformers"])
def test_other_projects(package, tmp_path):
    """The extra ``projects`` pins them. The last two download a small model."""
    pytest.importorskip(package)
    words = [SCRIPTS / f"with_{package}.py"]
    if package == "trl":
        (data := tmp_path / "data").mkdir()
        rows = (json.dumps({"text": f"{n} and {n} make {2 * n}."}) for n in range(64))
        (data / "train.jsonl").write_text("\n".join(rows))
        words = """-m trl.scripts.sft --model_name_or_path distilbert/distilgpt2 --dataset_name data
            --use_cpu --ddp_backend gloo --bf16 false --per_device_train_batch_size 2
            --output_dir out --report_to none""".split()
    status, output, result = compare(tmp_path, "--require", "--steps", 4, *TORCHRUN, *words)
    print(output)
    assert status == 0 and result["sharded"]["steps"] == 4 and result["optimizers_sharded"], output
