"""``python -m zero1_optim run``, beside plain ``python``."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch

from tests.harness import free_port
from tests.programs import Program
from tests.reference import assert_same
from zero1_optim.__main__ import main
from zero1_optim.run import command

RUN = ["-m", "zero1_optim", "run"]
PYTHON = [sys.executable]
TORCHRUN = [*PYTHON, *"-m torch.distributed.run --standalone --nproc-per-node 2".split()]
TORCHRUN += ["--local-addr", "127.0.0.1"]
ROOT = Path(__file__).parents[2]
SCRIPTS = Path(__file__).with_name("scripts")
slow = pytest.mark.slow


def execute(words, folder, **variables):
    with Program(list(map(str, words)), folder, **variables) as program:
        return program.wait(280), program.output


SHOWING = """
import sys, sitecustomize
print(sys.argv, __name__, __spec__ and __spec__.name, __file__, sys.path, sys.flags)
print("torch" in sys.modules, sitecustomize.MINE, sorted(globals()), flush=True)
def fail():
    raise KeyError("lost")
sys.exit(7) if "exit" in sys.argv else fail()
"""
ARGUMENTS = ["--", "a b", "", "--timeout", "-m", "--s", "-h", "$HOME"]


@pytest.mark.parametrize(
    "program, status",
    [
        (["my scripts/show.py", *ARGUMENTS], 1),
        pytest.param(["-m", "my scripts.show", "exit", *ARGUMENTS], 7, marks=slow),
        pytest.param(["missing.py"], 2, marks=slow),
    ],
)
def test_the_script_runs_as_under_python(program, status, tmp_path):
    for name, text in {"my scripts/show.py": SHOWING, "site/sitecustomize.py": "MINE = 1"}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    (temporary := tmp_path / "temporary").mkdir()
    variables = {"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path / 'site'}", "TMPDIR": str(temporary)}
    expected = execute([*PYTHON, "-B", *program], tmp_path, **variables)
    actual = execute([*PYTHON, "-B", *RUN, "--timeout", "9", *program], tmp_path, **variables)
    line = "zero1_optim: sharded nothing: no optimizer took a step\n" * (status != 1)
    assert actual == (status, expected[1] + line) and expected[0] == status
    assert not list(temporary.glob("zero1*"))


@pytest.mark.parametrize(
    "typed, kept",
    [
        ("-m zero1_optim", ""),
        ("-u -X dev -m zero1_optim", "-u -X dev"),
        ("-Wignore -um zero1_optim", "-Wignore -u"),
        ("-mzero1_optim", ""),
    ],
)
def test_pythons_own_options_are_kept(typed, kept, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["__main__.py", "run", "-m", "train"])
    monkeypatch.setattr(sys, "orig_argv", ["python", *typed.split(), *sys.argv[1:]])
    assert command._python_options() == kept.split()


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("", "name the script"),
        ("-m", "name the script"),
        ("--shard-size nodes train.py", 'shard_size must be a number of ranks or "node"'),
        ("--master-dtype bf16 train.py", "master_dtype must be one of"),
        ("--lr=3 train.py", "unrecognized arguments: --lr=3"),
    ],
)
def test_bad_usage_is_explained(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments.split()])
    assert message in capsys.readouterr().err


@slow
@pytest.mark.parametrize("first", ["import zero1_optim", "from torch.optim import SGD"])
def test_whatever_imports_torch_first(first, tmp_path):
    """The package is found through the working directory, which is not on the script's path."""
    (tmp_path / "zero1_optim").symlink_to(ROOT / "zero1_optim")
    (script := tmp_path / "scripts" / "train.py").parent.mkdir()
    script.write_text(
        f"import importlib.util; importlib.util.find_spec('torch')\n{first}\n"
        "import torch; torch.optim.SGD([torch.ones(1)]).step()"
    )
    path = str(ROOT) if "zero1" in first else ""
    status, output = execute([*PYTHON, *RUN, script], tmp_path, PYTHONPATH=path)
    assert status == 0 and output.count("sharded nothing so far: no Distributed") == 1, output


def train(launcher, script, folder, sharded, *arguments, **variables):
    """Each rank's result, after checking the line that we print."""
    words = [*launcher, *RUN * sharded, SCRIPTS / script, *arguments]
    status, output = execute(words, folder, CUDA_VISIBLE_DEVICES="", **variables)
    assert status == 0, output
    line = (
        "zero1_optim: sharded AdamW (254,500 parameters) over 2 ranks: each keeps 1.02 MB of its "
        "2.04 MB of state and saves 1.02 MB (grad_sync: reduce_scatter, in place of "
        "DistributedDataParallel)"
    )
    assert re.findall("zero1_optim[: ].*", output) == [line] * sharded, output
    assert "lr_scheduler.step()" not in output
    return [torch.load(folder / arguments[0] / f"result{rank}.pt") for rank in range(2)]


linux = pytest.mark.skipif(sys.platform != "linux", reason="counts bytes through TCP_INFO")


@linux
def test_ranks_that_the_script_spawns_are_sharded(tmp_path):
    for result in train(PYTHON, "ddp_loop.py", tmp_path, True, "out"):
        assert (result["state"], result["traffic"]) == pytest.approx((0.5, 1), abs=0.02)


@slow
@linux
def test_in_front_of_accelerate_launch(tmp_path):
    words = "-m accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port"
    launcher = [*PYTHON, *RUN, *words.split(), free_port(), "--main_process_ip", "127.0.0.1"]
    script = SCRIPTS / "accelerate_loop.py"
    status, output = execute([*launcher, script, "out"], tmp_path, CUDA_VISIBLE_DEVICES="")
    assert status == 0 and re.findall(r"zero1_optim: (\w+ \w+)", output) == ["sharded AdamW"], (
        output
    )
    assert torch.load(tmp_path / "out/result1.pt")["state"] == pytest.approx(0.5, abs=0.01)


@slow
@linux
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "launcher, script, variables",
    [
        (TORCHRUN, "ddp_loop.py", {}),
        (TORCHRUN, "accelerate_loop.py", {}),
        (TORCHRUN, "hf_trainer.py", {}),
        (PYTHON, "lightning_fit.py", {}),
        (PYTHON, "lightning_fit.py", {"STRATEGY": "ddp_spawn", "ACCUMULATE": "2"}),
    ],
    ids=["ddp", "accelerate", "trainer", "lightning", "lightning_spawn"],
)
def test_an_unedited_script(launcher, script, variables, tmp_path):
    """Each side resumes from the other's checkpoint."""
    runs = [(False, "plain"), (True, "ours"), (True, "a", "plain"), (False, "b", "ours")]
    results = [train(launcher, script, tmp_path, *run, **variables) for run in runs]
    for (sharded, _, *resumed), ranks in zip(runs, results):
        for result, expected in zip(ranks, results[0]):
            assert_same(result["weights"], expected["weights"])
            assert result["state"] == pytest.approx(0.5 if sharded else 1, abs=0.01)
            assert result["traffic"] == pytest.approx(expected["traffic"], abs=0.02)
            assert result["steps"] == (3 if resumed else 6)
            assert len(result["norms"]) == result["steps"]
            assert result["norms"] == pytest.approx(expected["norms"][-result["steps"] :], rel=1e-4)
    saved = [path for path in (tmp_path / "ours").rglob("*") if path.is_file()]
    assert len(saved) > 2 and not any(b"zero1_optim" in path.read_bytes() for path in saved)
