"""A background save holds its moment, is waited for, and never loses a failure."""

import gc
import os
import resource
import signal
import sys
import threading
import time
import weakref
from concurrent import futures
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.checkpoint.test_atomic import (
    at_step,
    before_each_file_operation,
    leave_the_rendezvous_file,
    limit_file_size,
)
from tests.checkpoint.test_checkpoint import SETUPS, Odd, assert_identical, build, snapshot, train
from tests.harness import cpu_only, launch, ranks, report, run
from tests.programs import Program
from tests.reference import rank
from zero1_optim import load_checkpoint, save_checkpoint
from zero1_optim.checkpoint import store


def on_the_saving_thread(path, action):
    before_each_file_operation(
        path, lambda: threading.current_thread() is threading.main_thread() or action()
    )


def stop_the_disk(path):
    """Background saves to ``path`` stand still while the event is clear."""
    running = threading.Event()
    on_the_saving_thread(path, lambda: running.wait(30))
    return running


def resume_soon(running):
    threading.Timer(0.15, running.set).start()


@ranks(2, simulated=True)
def test_it_holds_the_moment_of_the_call(tmp_path):
    running = stop_the_disk(tmp_path)
    setups = [SETUPS[name] for name in ("adamw", "masters", "buffers of each rank's own")]
    if torch.get_default_device().type == "cpu":
        setups.append({"make_model": Odd, "params": Odd.everything})
    for setup in setups:
        model, optimizer = build(0, **setup)
        train(model, optimizer, range(2))
        expected, extra = snapshot(model, optimizer), {"seen": [torch.tensor(rank())]}
        running.clear()
        os.chdir(tmp_path)
        future = save_checkpoint("last", model, optimizer, extra, background=True)
        os.chdir("/")
        extra["seen"][0] += 5
        extra["seen"].append(None)
        optimizer.param_groups[0]["lr"] *= 2
        train(model, optimizer, range(2, 4))
        assert not future.done() and not future.cancel()
        running.set()
        train(model, optimizer, range(4, 12))  # its messages cross those of training
        assert future.result() is None
        model, optimizer = build(1, **setup)
        assert load_checkpoint(tmp_path / "last", model, optimizer) == {"seen": [rank()]}
        assert_identical(snapshot(model, optimizer), expected)


@ranks(1, 2)
def test_a_save_a_load_and_close_wait_for_it(tmp_path):
    running = stop_the_disk(tmp_path)
    (model, optimizer), other = at_step(1), build(1)
    followers = [
        lambda: save_checkpoint(tmp_path / "next", model, optimizer),
        lambda: load_checkpoint(tmp_path, *other),
        optimizer.close,
    ]
    for number, follower in enumerate(followers):
        running.clear()
        future = save_checkpoint(tmp_path, model, optimizer, number, background=True)
        resume_soon(running)
        follower()
        assert future.done()
        assert load_checkpoint(tmp_path, *other) == number


@ranks(2)
def test_it_outlives_its_optimizer(tmp_path):
    running = stop_the_disk(tmp_path)
    model, optimizer = at_step(1)
    expected, gone = snapshot(model, optimizer), weakref.ref(optimizer)
    future = save_checkpoint(tmp_path, model, optimizer, background=True)
    del model, optimizer
    gc.collect()
    assert gone() is None
    resume_soon(running)
    future.result()
    model, optimizer = build(1)
    load_checkpoint(tmp_path, model, optimizer)
    assert_identical(snapshot(model, optimizer), expected)


@cpu_only
@ranks(3)
def test_a_failure_is_raised_once_on_every_rank(tmp_path):
    leave_the_rendezvous_file()
    model, optimizer = at_step(1)
    save_checkpoint(tmp_path, model, optimizer, "old")
    files, copies, freeze = sorted(tmp_path.rglob("*")), [], store.freeze

    def watched(value):
        copies.append(weakref.ref(copy := freeze(value)))
        return copy

    store.freeze = watched
    followers = [
        lambda: future.result(),
        lambda: load_checkpoint(tmp_path, model, optimizer),
        optimizer.close,
    ]
    other = build(1)
    for victim, follower in zip([0, 2, 1], followers):
        if rank() == victim:
            limit_file_size(3000, signal.SIG_IGN)
        future = save_checkpoint(tmp_path, model, optimizer, "new", background=True)
        train(model, optimizer, [1])
        with pytest.raises(RuntimeError, match=f"write to .*rank-{victim}: .*File too large"):
            follower()
        limit_file_size(resource.RLIM_INFINITY, signal.SIG_IGN)
        assert load_checkpoint(tmp_path, *other) == "old"
        assert sorted(tmp_path.rglob("*")) == files
        dist.barrier()
    gc.collect()
    assert copies and not any(copy() is not None for copy in copies)
    with pytest.raises(RuntimeError, match="has been closed"):
        optimizer.step()


def fill_the_disk(path):
    """Rank 1 cannot write under ``path`` while the event is set."""
    full = threading.Event()

    def refuse():
        if full.is_set() and rank() == 1:
            raise OSError(28, os.strerror(28))

    before_each_file_operation(path, refuse)
    full.set()
    return full


@ranks(2)
def test_the_save_after_a_failure_is_written_and_reports_it(tmp_path):
    full = fill_the_disk(tmp_path / "full")
    model, optimizer = at_step(1)
    for name, background in [("other", False), ("other", True), ("full", True)]:
        full.set()
        futures.wait([save_checkpoint(tmp_path / "full", model, optimizer, background=True)])
        with pytest.raises(RuntimeError, match="could not write .*No space"):  # so a loop stops
            save_checkpoint(tmp_path / "full", model, optimizer, background=True)
        full.clear()
        train(model, optimizer, [1])
        with pytest.warns(UserWarning, match="earlier background save to .*full failed.*No space"):
            future = save_checkpoint(tmp_path / name, model, optimizer, name, background=background)
        assert not background or future.result() is None
        assert load_checkpoint(tmp_path / name, *(other := build(1))) == name
        assert_identical(snapshot(*other), snapshot(model, optimizer))
    optimizer.close()


@ranks(2)
def test_another_optimizers_save_does_not_make_up_for_a_failure(tmp_path):
    fill_the_disk(tmp_path / "generator")
    generator, critic = at_step(1), at_step(1)
    save_checkpoint(tmp_path / "generator", *generator, background=True)
    for step in range(2):
        save_checkpoint(tmp_path / "critic", *critic, step, background=True)
    with pytest.raises(RuntimeError, match="earlier background save to .*generator failed"):
        generator[1].close()
    assert load_checkpoint(tmp_path / "critic", *critic) == 1


@ranks(2)
def test_ranks_must_agree_on_it(tmp_path):
    with pytest.raises(ValueError, match="background= differs between the ranks"):
        save_checkpoint(tmp_path, *at_step(1), background=rank() == 0)


@pytest.mark.parametrize("ending", ["returns", "raises", "disk is full"])
def test_exit_waits_for_it(tmp_path, ending):
    def job():
        model, optimizer = job.kept = at_step(1)
        resume_soon(stop_the_disk(tmp_path))
        if ending == "disk is full" and rank() == 1:
            on_the_saving_thread(tmp_path, full_disk)
        save_checkpoint(tmp_path, model, optimizer, "last", background=True)
        if ending == "raises" and rank() == 1:
            raise ZeroDivisionError
        dist.destroy_process_group()

    def full_disk():
        raise OSError(28, os.strerror(28))

    outcomes = launch(2, job)
    assert not any(outcome.hung for outcome in outcomes), report(outcomes)
    codes = [outcome.exit_code for outcome in outcomes]
    if ending == "disk is full":
        assert codes == [1, 1], report(outcomes)
        assert all(
            "earlier background save" in o.output and "No space" in o.output for o in outcomes
        )
    else:
        assert codes == [0, ending == "raises"], report(outcomes)
        assert run(1, lambda: load_checkpoint(tmp_path, *build(1))) == ["last"]


SCRIPT = """
import sys, threading, time, torch, zero1_optim
def slow(event, arguments):
    if event == "os.mkdir" and threading.current_thread() is not threading.main_thread():
        time.sleep(0.5)
        if sys.argv[1] == "fails":
            raise OSError(28, "No space left on device")
sys.addaudithook(slow)
model = torch.nn.Linear(2, 2)
optimizer = zero1_optim.ShardedAdamW(model.parameters())
zero1_optim.save_checkpoint("last", model, optimizer, background=True)
print("the end")
"""


@pytest.mark.slow
@pytest.mark.parametrize("disk, status", [("works", 0), ("fails", 1)])
def test_the_exit_of_a_script(tmp_path, disk, status):
    with Program([sys.executable, "-c", SCRIPT, disk], tmp_path) as program:
        assert program.wait() == status, program.output
    assert "the end" in program.output
    assert (tmp_path / "last/manifest.json").exists() == (disk == "works")


@pytest.mark.parametrize("victim", [0, 1])
def test_a_dead_peer_ends_the_wait_although_no_rank_trains(tmp_path, victim):
    def job():
        model, optimizer = at_step(1)
        running = stop_the_disk(tmp_path)
        future = save_checkpoint(tmp_path, model, optimizer, background=True)
        dist.barrier()
        if rank() == victim:
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)
        running.set()
        error = future.exception(20)
        print(error, flush=True)
        os._exit(0)

    outcomes = launch(3, job)
    for outcome in outcomes[:victim] + outcomes[victim + 1 :]:
        assert outcome.exit_code == 0, report(outcomes)
        assert f"rank {victim} has crashed" in outcome.output, report(outcomes)
    assert not (tmp_path / "manifest.json").exists()


@pytest.mark.slow
def test_a_disk_that_hangs_on_one_rank_ends_in_the_timeout(tmp_path):
    def job():
        model, optimizer = build(0, timeout=timedelta(seconds=3))
        if rank() == 1:
            threading.Timer(4, stop_the_disk(tmp_path).set).start()
        return str(save_checkpoint(tmp_path, model, optimizer, background=True).exception(20))

    assert "rank 0 waited 3 s for rank 1 during a background save" in run(2, job)[0]
    assert not (tmp_path / "manifest.json").exists()
