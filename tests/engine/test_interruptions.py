"""A save from a signal handler or after Ctrl-C holds a whole step, or is refused."""

import functools
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.harness import LOOPBACK, cpu_only, free_port, launch, ranks, report, run
from tests.reference import rank, size
from tests.test_docs import ROOT, examples
from zero1_optim import ShardedOptimizer, load_checkpoint, save_checkpoint


def build():
    """After n steps every weight is -n."""
    model = nn.ParameterList(nn.Parameter(torch.zeros(3000)) for _ in range(4))
    return model, ShardedOptimizer(torch.optim.SGD, model.parameters(), lr=1, bucket_cap_mb=0.01)


def iteration(model, optimizer):
    optimizer.zero_grad()
    loss = sum(param.sum() for param in model)
    dist.all_reduce(loss.detach())
    loss.backward()
    optimizer.step()


def at_event(number, action):
    """Runs an action at one of this thread's calls and returns. Returns their running count."""
    count = [0]

    def profile(*_):
        count[0] += 1
        if count[0] == number:
            sys.setprofile(None)
            action()

    sys.setprofile(profile)
    return count


def events_in_an_iteration(model, optimizer):
    iteration(model, optimizer)
    count = at_event(-1, None)
    iteration(model, optimizer)
    sys.setprofile(None)
    return count[0]


def saved_step(path):
    model, optimizer = build()
    load_checkpoint(path, model, optimizer)
    (step,) = torch.cat(list(model)).unique().tolist()
    optimizer.close()
    return -step


@pytest.mark.parametrize("tries", [6, pytest.param(150, marks=pytest.mark.slow)])
@cpu_only
@ranks(1, 2, timeout=280)
def test_a_save_from_a_signal_handler(tries, tmp_path):
    model, optimizer = build()
    events, outcomes = events_in_an_iteration(model, optimizer), []

    def handler(*_):
        try:
            outcomes.append(save_checkpoint(tmp_path, model, optimizer))
        except RuntimeError as error:
            assert "Nothing was saved, and any earlier checkpoint is intact" in str(error)
            outcomes.append(error)

    signal.signal(signal.SIGUSR2, handler)
    draws = random.Random(rank())
    moments = [3, [3, events // 2][rank()], [3, events - 200][rank()], events - 60]
    moments += [draws.randrange(1, events) for _ in range(tries - len(moments))]
    for step, moment in enumerate(moments, 3):
        at_event(moment, lambda: signal.raise_signal(signal.SIGUSR2))
        iteration(model, optimizer)
        sys.setprofile(None)
        assert torch.cat(list(model)).eq(-step).all()
        assert 2 <= saved_step(tmp_path) <= step
    assert outcomes[0] is None and any(outcomes)


@cpu_only
@ranks(2)
def test_frames_that_a_handlers_traceback_keeps_do_no_harm():
    model, optimizer = build()
    frames = []
    sys.setprofile(lambda frame, *_: frames.append(frame))
    for _ in range(3):
        iteration(model, optimizer)
    sys.setprofile(None)
    assert frames and torch.cat(list(model)).eq(-3).all()


@cpu_only
@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 60), marks=pytest.mark.slow)])
def test_a_save_after_ctrl_c(seeds, tmp_path):
    def job(seed):
        model, optimizer = build()
        events = events_in_an_iteration(model, optimizer)
        save_checkpoint(tmp_path, model, optimizer)
        # As with a real signal, a rank that waits for an interrupted one is interrupted too.
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        moment = random.Random(seed * size() + rank()).randrange(1, events) if seed else 3
        try:
            signal.alarm(1)
            at_event(moment, lambda: signal.raise_signal(signal.SIGALRM))
            try:
                while True:
                    optimizer.zero_grad()
                    sum(param.sum() for param in model).backward()
                    optimizer.step()
            except RuntimeError as error:  # the peer's news has overtaken this rank's own signal
                assert "KeyboardInterrupt" in str(error) + repr(error.__context__)
                signal.alarm(1)  # where threading.Condition has turned that into an error
                signal.pause()
        except KeyboardInterrupt:
            sys.setprofile(None)
            signal.alarm(0)
            try:
                return save_checkpoint(tmp_path, model, optimizer) or "saved"
            except RuntimeError as error:
                return str(error)

    for seed in seeds:
        for world in (1, 2):
            outcomes = launch(world, lambda seed=seed: job(seed))
            for outcome in outcomes:
                told = "earlier checkpoint is intact" in str(outcome.value) and seed > 0
                assert (outcome.value == "saved" or told) and not outcome.hung, report(outcomes)
            assert saved_step(tmp_path) >= 2


@cpu_only
@ranks(2)
def test_one_rank_alone_cannot_save_but_can_train_on(tmp_path):
    model, optimizer = build()
    if rank() == 1:
        with pytest.raises(RuntimeError, match="not all of them called save_checkpoint"):
            save_checkpoint(tmp_path, model, optimizer)
    dist.barrier()
    save_checkpoint(tmp_path, model, optimizer)
    iteration(model, optimizer)
    assert saved_step(tmp_path) == 0


@ranks(2)
def test_a_signal_between_the_step_and_one_ranks_scheduler(tmp_path):
    model, optimizer = build()
    iteration(model, optimizer)
    optimizer.param_groups[0]["lr"] /= 1 + rank()

    class Saver:
        def __call__(self, *_):
            save_checkpoint(tmp_path, model, optimizer)

    for handler in (Saver(), lambda *_: Saver()()):
        signal.signal(signal.SIGUSR2, handler)
        with pytest.raises(RuntimeError, match="different hyperparameters"):
            signal.raise_signal(signal.SIGUSR2)
    assert not list(tmp_path.iterdir())


def recipe(fault):
    """The manual's script, with a line that goes wrong once, in step 14 on rank 1."""
    (script,) = [code for code in examples(ROOT / "docs/checkpoints.rst") if "SIGTERM" in code]
    line = f"    if (step, start, world.rank) == (14, 0, 1): {fault}\n"
    script = script.replace("    optimizer.step()\n", line + "    optimizer.step()\n")
    return f"import os, torch\ntorch.manual_seed(0)\n{script}print('resumed at', start)"


def weights(path):
    load_checkpoint(path / "job", model := nn.Linear(32, 1))
    return model.weight


@cpu_only
def test_the_recipe_for_preemption(tmp_path):
    def job(folder, fault):
        os.chdir(folder)
        exec(recipe(fault), {})

    (tmp_path / "steady").mkdir()
    run(2, lambda: job(tmp_path / "steady", "pass"))
    outcomes = [launch(2, lambda: job(tmp_path, "os.kill(os.getpid(), 15)")) for _ in range(2)]
    assert all("resumed at 15" in outcome.output for outcome in outcomes[1]), report(outcomes[1])
    assert torch.equal(weights(tmp_path), weights(tmp_path / "steady"))


@pytest.mark.slow
def test_the_recipe_under_torchruns_restarts(tmp_path):
    for name, fault in (("steady", "pass"), ("killed", "os.kill(os.getpid(), 9)")):
        (folder := tmp_path / name).mkdir()
        (folder / "train.py").write_text(recipe(fault))
        command = "-m torch.distributed.run --nproc-per-node 2 --max-restarts 1 --master-port"
        command = [sys.executable, *command.split(), str(free_port()), "train.py"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=140)
        assert done.returncode == 0, done.stderr
    assert "resumed at 10" in done.stdout
    assert torch.equal(weights(tmp_path / "killed"), weights(tmp_path / "steady"))


@pytest.mark.slow
def test_the_recipe_when_one_of_two_nodes_restarts(tmp_path):
    """Only the node whose worker died need count the restart."""
    (tmp_path / "train.py").write_text(recipe("os.kill(os.getpid(), 9)"))
    command = (
        "-m torch.distributed.run --nnodes 2 --max-restarts 2 --local-addr 127.0.0.1 "
        f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()} train.py"
    )
    options = {"cwd": tmp_path, "capture_output": True, "text": True, "timeout": 140}
    options["env"] = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK}
    with ThreadPoolExecutor() as pool:
        start = functools.partial(subprocess.run, [sys.executable, *command.split()], **options)
        for node in [pool.submit(start) for _ in range(2)]:
            done = node.result()
            assert done.returncode == 0 and "resumed at 10" in done.stdout, done.stderr


@cpu_only
@ranks(2)
def test_a_save_after_ctrl_c_before_a_round_has_started(tmp_path):
    def interrupt(*args):
        raise KeyboardInterrupt

    model, optimizer = build()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("zero1_optim.gradients.backward.BackwardPass._announce", interrupt)
        sum(param.sum() for param in model).backward()
    save_checkpoint(tmp_path, model, optimizer)
    assert (tmp_path / "manifest.json").exists()
