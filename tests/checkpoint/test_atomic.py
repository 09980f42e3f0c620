"""A save that is killed or runs out of room leaves a checkpoint that loads."""

import itertools
import os
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from tests.checkpoint.test_checkpoint import assert_identical, build, snapshot, train
from tests.harness import cpu_only, free_port, init_group, launch, ranks, report
from tests.reference import rank
from zero1_optim import load_checkpoint, save_checkpoint

FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")


def at_step(step):
    model, optimizer = build(0)
    train(model, optimizer, range(step))
    return model, optimizer


def before_each_file_operation(path, action):
    def hook(event, arguments):
        if event in FILE_EVENTS and str(arguments[0]).startswith(str(path)):
            action()

    sys.addaudithook(hook)


def die_before_operation(path, number):
    count = itertools.count()
    before_each_file_operation(
        path, lambda: next(count) == number and os.kill(os.getpid(), signal.SIGKILL)
    )


def limit_file_size(size_bytes, disposition):
    signal.signal(signal.SIGXFSZ, disposition)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, resource.RLIM_INFINITY))


def leave_the_rendezvous_file():
    """A limit on file sizes would hit the harness's store too, so the group moves to a TCP one."""
    dist.broadcast_object_list(port := [free_port()])
    dist.destroy_process_group()
    os.environ["TEST_RENDEZVOUS"] = f"tcp://127.0.0.1:{port[0]}"
    init_group()


def save_twice(path, size, victim, arm, existing=True, background=False):
    """Saves step 1 if ``existing``, and then step 2 with the victim armed. Returns the outcomes."""

    def job():
        model, optimizer = at_step(1)
        states = {1: snapshot(model, optimizer)}
        if existing:
            save_checkpoint(path, model, optimizer, 1)
        train(model, optimizer, [1])
        states[2] = snapshot(model, optimizer)
        if rank() == victim:
            torch.save(states, path.with_suffix(".pt"))
        armed = arm(path) if rank() == victim else None
        future = save_checkpoint(path, model, optimizer, 2, background=background)
        if background:
            train(model, optimizer, [2])
            future.result()
            train(model, optimizer, [3])  # so that a death after the verdict is noticed too
        return armed

    outcomes = launch(size, job)
    assert not any(outcome.hung for outcome in outcomes), report(outcomes)
    return outcomes


def surviving_step(path):
    """Loads what is there, which must be wholly of one step, and saves over what is left."""
    model, optimizer = build(1)
    try:
        step = load_checkpoint(path, model, optimizer)
    except FileNotFoundError:
        step = None
    else:
        assert_identical(snapshot(model, optimizer), torch.load(path.with_suffix(".pt"))[step])
    save_checkpoint(path, model, optimizer)
    assert len(list(path.iterdir())) == 2
    return step


def kill_at_many_points(tmp_path, size, victim, stride, existing=True, background=False):
    def count(path):
        seen = []
        before_each_file_operation(path, lambda: seen.append(1))
        return seen

    def kill(number):
        path = tmp_path / f"killed-{number}"
        arm = lambda path: die_before_operation(path, number)  # noqa: E731
        outcomes = save_twice(path, size, victim, arm, existing, background)
        assert outcomes[victim].exit_code == -signal.SIGKILL, report(outcomes)
        for other in outcomes[:victim] + outcomes[victim + 1 :]:
            assert f"rank {victim} has crashed" in other.output, report(outcomes)
        return path

    whole = save_twice(tmp_path / "whole", size, victim, count, existing, background)
    operations = len(whole[victim].value)
    with ThreadPoolExecutor(4) as pool:  # a job mostly waits to notice the death
        paths = list(pool.map(kill, range(operations - 1, -1, -stride)))
    return [surviving_step(path) for path in reversed(paths)]


def test_the_first_rank_is_killed_before_and_after_the_commit(tmp_path):
    steps = kill_at_many_points(tmp_path, size=2, victim=0, stride=5)
    assert steps == sorted(steps) and set(steps) == {1, 2}


def test_another_rank_is_killed(tmp_path):
    assert set(kill_at_many_points(tmp_path, size=2, victim=1, stride=5)) == {1}


@pytest.mark.slow
@pytest.mark.parametrize("background", [False, True], ids=["blocking", "background"])
@pytest.mark.parametrize("existing", [True, False])
@pytest.mark.parametrize("size, victim", [(1, 0), (2, 0), (3, 2)])
def test_a_rank_is_killed_before_every_file_operation(tmp_path, size, victim, existing, background):
    steps = kill_at_many_points(tmp_path, size, victim, 1, existing, background)
    before = 1 if existing else None
    committed = steps.count(2)
    assert steps == [before] * (len(steps) - committed) + [2] * committed
    assert steps[0] == before and bool(committed) == (victim == 0)


@pytest.mark.parametrize("existing", [True, False])
def test_a_rank_is_killed_in_the_middle_of_a_file(tmp_path, existing):
    path = tmp_path / "checkpoint"

    def arm(path):
        before_each_file_operation(path, lambda: limit_file_size(5000, signal.SIG_DFL))

    outcomes = save_twice(path, 2, 1, arm, existing)
    assert outcomes[1].exit_code == -signal.SIGXFSZ, report(outcomes)
    assert surviving_step(path) == (1 if existing else None)


@cpu_only
@ranks(2)
def test_a_full_disk_is_an_error_on_every_rank_and_training_goes_on(tmp_path):
    leave_the_rendezvous_file()
    model, optimizer = at_step(1)
    save_checkpoint(tmp_path, model, optimizer, 1)
    expected, files = snapshot(model, optimizer), sorted(tmp_path.rglob("*"))
    for victim, size_bytes in itertools.product([0, 1], [0, 3000, 9000]):
        train(model, optimizer, [1])
        if rank() == victim:
            limit_file_size(size_bytes, signal.SIG_IGN)
        with pytest.raises(RuntimeError, match=f"write to .*rank-{victim}: .*File too large"):
            save_checkpoint(tmp_path, model, optimizer, 2)
        limit_file_size(resource.RLIM_INFINITY, signal.SIG_IGN)
        assert load_checkpoint(tmp_path, model, optimizer) == 1
        assert_identical(snapshot(model, optimizer), expected)
        assert rank() or sorted(tmp_path.rglob("*")) == files


def test_a_save_removes_only_what_saves_have_written(tmp_path):
    model, optimizer = at_step(1)
    save_checkpoint(tmp_path, model, optimizer)
    (old,) = tmp_path.glob("data-*")
    theirs = [tmp_path / "notes", tmp_path / "data-set/rank-0/.metadata", old / "rank-0/notes"]
    for file in theirs:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    save_checkpoint(tmp_path, model, optimizer)
    assert all(file.read_text() == "mine" for file in theirs)
    assert [file for file in old.rglob("*") if file.is_file()] == theirs[-1:]

    (tmp_path / "manifest.json").write_text('{"name": "mine"}')
    with pytest.raises(FileExistsError, match="a save would replace it"):
        save_checkpoint(tmp_path, model, optimizer)
    assert (tmp_path / "manifest.json").read_text() == '{"name": "mine"}'


@ranks(1)
def test_a_failed_save_spares_a_checkpoint_that_this_release_cannot_read(tmp_path):
    model, optimizer = at_step(1)
    save_checkpoint(tmp_path, model, optimizer)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 2'))
    files = set(tmp_path.rglob("*"))
    limit_file_size(3000, signal.SIG_IGN)
    with pytest.raises(RuntimeError, match="could not write"):
        save_checkpoint(tmp_path, model, optimizer)
    assert files <= set(tmp_path.rglob("*"))
