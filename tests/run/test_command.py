"""``python -m zero1_optim run``, beside plain ``python``."""

import argparse
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest
import torch

from tests.harness import free_port
from tests.programs import Program
from tests.reference import assert_same
from zero1_optim.__main__ import main
from zero1_optim.flags import with_flags
from zero1_optim.run import program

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
    "words, status",
    [
        (["my scripts/show.py", *ARGUMENTS], 1),
        pytest.param(["-m", "my scripts.show", "exit", *ARGUMENTS], 7, marks=slow),
        pytest.param(["missing.py"], 2, marks=slow),
    ],
)
def test_the_script_runs_as_under_python(words, status, tmp_path):
    for name, text in {"my scripts/show.py": SHOWING, "site/sitecustomize.py": "MINE = 1"}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    (temporary := tmp_path / "temporary").mkdir()
    variables = {"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path / 'site'}", "TMPDIR": str(temporary)}
    expected = execute([*PYTHON, "-B", *words], tmp_path, **variables)
    actual = execute([*PYTHON, "-B", *RUN, "--timeout", "9", *words], tmp_path, **variables)
    assert actual == expected and expected[0] == status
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
    assert program._python_options() == kept.split()


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("", "name the script"),
        ("-m", "name the script"),
        ("--shard-size nodes train.py", "--shard-size must be a number of ranks or node"),
        ("--grad-sync external --reduce-dtype bf16 a.py", "with --grad-sync external, where"),
        ("--bucket-cap-mb 0 train.py", "--bucket-cap-mb must be a positive"),
        ("--master-dtype bf16 train.py", "--master-dtype: invalid choice"),
        ("no-such-command", "neither a file nor a command"),
        ("'torchrun train.py'", "as separate words"),
        ("--lr=3 train.py", "unrecognized arguments: --lr=3"),
    ],
)
def test_bad_usage_is_explained(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *shlex.split(arguments)])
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
    assert status == 0 and output.count("left SGD at train.py:3 unsharded") == 1, output


def test_flag_values_in_any_case():
    program.add_arguments(parser := argparse.ArgumentParser())
    typed = "--grad-sync All-Reduce --partition TENSORS --master-dtype FP32 --shard-size Node a.py"
    _, settings = program.read_arguments(parser, parser.parse_args(typed.split()))
    assert sorted(settings["flags"].values()) == ["all_reduce", "fp32", "node", "tensors"]


@pytest.mark.parametrize(
    "name, text",
    [
        ("train.sh", 'printf %s "$1"'),
        ("my train", '#!/usr/bin/env sh\nprintf %s "$1"'),
        ("train", "import sys; print(end=sys.argv[1])"),
    ],
)
def test_a_file_runs_as_what_it_is(name, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(program, "_python_options", list)
    Path(name).write_text(text)
    words = [*program._start_of(name), "$HOME *"]
    assert subprocess.check_output(words, timeout=30) == b"$HOME *"


SIGNALLED = """
import signal, sys, time
for number in (signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, lambda number, _: print(signal.Signals(number).name, flush=True))
print(sys.argv[1:], flush=True)
time.sleep(60)
"""


@pytest.mark.parametrize("last", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=slow)])
def test_each_signal_arrives_once(last, tmp_path):
    (tmp_path / "job.sh").write_text('exec "$@"')
    words = [*PYTHON, *RUN, "job.sh", *PYTHON, "-c", SIGNALLED, *ARGUMENTS]
    variables = {**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path)}
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with psutil.Popen(words, cwd=tmp_path, env=variables, **options) as job:
        try:
            assert job.stdout.readline() == f"{ARGUMENTS}\n"
            os.killpg(job.pid, signal.SIGINT)  # as Ctrl-C does
            assert job.stdout.readline() == "SIGINT\n"
            job.send_signal(signal.SIGUSR1)
            assert job.stdout.readline() == "SIGUSR1\n"
        finally:
            job.send_signal(last)
        assert job.communicate(timeout=30)[0] == ""  # so all who held the pipe have ended
        assert job.returncode == -last
    assert not list(tmp_path.glob("zero1*"))


@pytest.mark.parametrize(
    "words, status, said",
    [
        ("--require true", 1, "--require failed: no optimizer was sharded"),
        pytest.param("true", 0, "no process that it reached took an optimizer step", marks=slow),
        pytest.param("--require job.sh", 1, "--require failed: left SGD", marks=slow),
    ],
)
def test_a_job_that_shards_nothing(words, status, said, tmp_path):
    step = "import torch; torch.optim.SGD([torch.ones(1)]).step(); print('went', 'on')"
    (tmp_path / "job.sh").write_text(f'{sys.executable} -c "{step}" || true')
    actual, output = execute([*PYTHON, *RUN, *words.split()], tmp_path)
    assert actual == status and said in output and "went on" not in output, output


@slow
@pytest.mark.parametrize(
    "inner, status, said",
    [
        (f"{SCRIPTS / 'endless.py'} short", 0, "sharded AdamW"),
        ("--require true", 1, "--require failed: no optimizer was sharded"),
    ],
)
def test_a_shell_script_that_already_has_run_in_it(inner, status, said, tmp_path):
    (tmp_path / "job.sh").write_text(f"{sys.executable} -m zero1_optim run {inner}")
    actual, output = execute([*PYTHON, *RUN, *["--require"] * (status == 0), "job.sh"], tmp_path)
    assert actual == status and output.count(said) == 1, output


@pytest.mark.parametrize(
    "text, expected",
    [
        (
            'pass grad_sync="external" under DDP, or else "all_reduce"',
            "pass --grad-sync external under DDP, or else all_reduce",
        ),
        ("shard_size=3 does not divide", "--shard-size 3 does not divide"),
        ("pass a larger timeout= to ShardedOptimizer", "pass a larger --timeout to zero1-optim"),
        ('use partition="tensors" or "auto"', "use --partition tensors or auto"),
        ("a timeout=3 in the partition, self.shard_size", None),
        ('    f(grad_sync="external")', None),
    ],
)
def test_keywords_become_flags(text, expected):
    assert with_flags(text) == (expected or text)


ADVISED = """
import sys, torch, torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
def main(rank):
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    hooked, model = (torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(7, 9)) for _ in "ab")
    hooked.register_comm_hook(None, allreduce_hook)
    optimizers = [torch.optim.SGD(each.parameters()) for each in (hooked, model)]
    for _ in range(2):
        (hooked(torch.ones(7)) + model(torch.ones(7))).sum().backward()
        [optimizer.step() for optimizer in optimizers]
    model(torch.ones(7)).sum().backward()
    model.module.weight.grad.t_()
torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""


@slow
def test_errors_and_warnings_name_flags_and_the_users_line(tmp_path):
    (tmp_path / "train.py").write_text(ADVISED)
    status, output = execute([*PYTHON, *RUN, "--grad-sync", "reduce_scatter", "train.py"], tmp_path)
    assert status == 1 and "or pass --grad-sync external" in output, output
    assert re.search(r"train.py:10: UserWarning: .* despite --grad-sync", output), output
    assert "grad_sync" not in output


HOOKING = """
import importlib.machinery, sys
class Finder:
    def find_spec(self, name, path=None, target=None):
        if name == "torch":
            spec = importlib.machinery.PathFinder.find_spec(name)
            plain = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (plain(module), print("their hook ran"))
            return spec
sys.meta_path.insert(1, Finder())
import torch
torch.optim.SGD([torch.ones(1)]).step()
"""


@slow
def test_other_import_hooks_stay(tmp_path):
    status, output = execute([*PYTHON, *RUN, *PYTHON, "-c", HOOKING], tmp_path)
    assert status == 0 and "their hook ran" in output and "left SGD" in output, output


@slow
@pytest.mark.parametrize("how", [[], ["-e"]], ids=["wheel", "editable"])
def test_an_installation_reaches_workers_that_lose_pythonpath(how, tmp_path):
    source, folder = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT / "zero1_optim", source / "zero1_optim")
    for name in ("setup.py", "setup.cfg", "README.rst", "zero1_optim.pth"):
        shutil.copy(ROOT / name, source)
    venv.create(folder)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "torch.pth").write_text(str(Path(torch.__file__).parents[1]))
    python, options = folder / "bin/python", "--no-deps --no-build-isolation --ignore-installed"
    install = [python, "-m", "pip", "install", *options.split(), *how, source]
    status, output = execute(install, tmp_path, PYTHONPATH="")
    assert status == 0, output

    worker = ["env", "PYTHONPATH=elsewhere", python, SCRIPTS / "endless.py", "short"]
    words = [folder / "bin/zero1-optim", "run", "--require", *worker]
    status, output = execute(words, tmp_path, PYTHONPATH="")
    assert status == 0 and "sharded AdamW" in output, output
    unrelated = "import sys; print([name for name in sys.modules if 'zero1_optim_start' in name])"
    assert execute([python, "-c", unrelated], tmp_path, PYTHONPATH="") == (0, "[]\n")


def train(launcher, script, folder, sharded, *arguments, **variables):
    """Each rank's result, after checking the line that we print."""
    words = [*launcher, *RUN * sharded, SCRIPTS / script, *arguments]
    status, output = execute(words, folder, CUDA_VISIBLE_DEVICES="", **variables)
    assert status == 0, output
    line = (
        "zero1_optim: sharded AdamW (254,500 parameters) over 2 ranks: each keeps 1.02 MB of its "
        "2.04 MB of state and saves 1.02 MB (gradients: reduce_scatter, in place of "
        "DistributedDataParallel)"
    )
    lines = re.findall("zero1_optim[: ].*", re.sub(rf" at {script}:\d+", "", output))
    assert lines == [line] * sharded, output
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


@slow
@linux
@pytest.mark.timeout(600)
def test_pytorch_lightning_1_9(tmp_path):
    """Its wrapper holds the optimizer's ``state`` dict. The test downloads it."""
    install = "-m pip install --no-deps --target old pytorch_lightning==1.9.5 setuptools==75.8.0"
    status, output = execute([*PYTHON, *install.split()], tmp_path)
    assert status == 0, output
    path = f"{ROOT}{os.pathsep}{tmp_path / 'old'}"
    variables = {"LIGHTNING": "pytorch_lightning", "PYTHONPATH": path}
    runs = [(False, "plain"), (True, "ours"), (True, "resumed", "ours")]
    plain, *others = (train(PYTHON, "lightning_fit.py", tmp_path, *r, **variables) for r in runs)
    for ranks in others:
        for result, expected in zip(ranks, plain):
            assert_same(result["weights"], expected["weights"])
            assert result["state"] == pytest.approx(0.5, abs=0.01)
