"""A run whose manifest or disk is away is not taken for no run, and no save deletes it."""

import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from tests.checkpoint.test_atomic import before_each_file_operation, die_before_operation
from tests.checkpoint.test_checkpoint import assert_identical, build, snapshot
from tests.checkpoint.test_places import both_loads
from tests.checkpoint.test_refusals import saved, truncate
from tests.fixtures import make_checkpoint
from tests.harness import cpu_only, launch, ranks, report, run
from tests.reference import rank
from zero1_optim import ShardedAdamW, load_checkpoint, save_checkpoint

VERSION_1 = Path(__file__).parents[1] / "fixtures/checkpoint_v1"


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def dangle(file):
    file.unlink()
    file.symlink_to(file.parent / "annex/away")


def rename(file):
    file.rename(file.with_suffix(".bak"))


@pytest.mark.parametrize(
    "fault, error, words",
    [
        (Path.unlink, RuntimeError, "manifest.json is missing, but data-.* may hold a finished"),
        (rename, RuntimeError, "restore the manifest from a backup; to start anew, delete"),
        (dangle, ValueError, "manifest.json is a link to .*away, which does not exist"),
        (truncate, RuntimeError, "truncated"),
    ],
)
def test_released_data_is_neither_overlooked_nor_swept(tmp_path, caplog, fault, error, words):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    (data,) = tmp_path.glob("data-*")
    before = contents(data)
    fault(tmp_path / "manifest.json")
    for load in both_loads(tmp_path):
        with pytest.raises(error, match=words):
            load()
    for _ in range(2):
        saved(tmp_path)
    assert contents(data) == before and len(list(tmp_path.glob("data-*"))) == 2
    assert f"{data} was kept" in caplog.text


def test_a_save_removes_the_released_checkpoint_that_it_replaces(tmp_path):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    save_checkpoint(tmp_path, *make_checkpoint.build(lr=1.0))
    (data,) = tmp_path.glob("data-*")
    assert not (VERSION_1 / data.name).exists()


def test_the_copy_of_the_manifest(tmp_path, caplog):
    expected = snapshot(*saved(tmp_path))
    (copy,), file = tmp_path.glob("data-*/manifest-copy.json"), tmp_path / "manifest.json"
    file.unlink()
    with pytest.raises(RuntimeError, match=f"restore the manifest from {copy};"):
        load_checkpoint(tmp_path, *build(1))
    shutil.copy(copy, file)
    for fault in (Path.touch, dangle):
        fault(file)
        load_checkpoint(tmp_path, *(job := build(1)))
        assert_identical(snapshot(*job), expected)
    assert f"{copy} is read instead" in caplog.text
    save_checkpoint(tmp_path, *job)
    assert copy.exists()
    dangle(file)  # it could now be of either
    with pytest.raises(ValueError, match="which does not exist"):
        load_checkpoint(tmp_path, *job)


def test_paths_that_cannot_be_looked_into(tmp_path):
    (tmp_path / "disk").symlink_to(tmp_path / "unmounted")
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    (tmp_path / "file").touch()
    (tmp_path / "odd/manifest.json").mkdir(parents=True)
    (tmp_path / "moved").mkdir()
    (tmp_path / "moved" / f"data-{'0' * 32}").symlink_to(tmp_path / "unmounted")
    for name, error, words in [
        ("disk/runs/last", ValueError, "disk is a link to .*unmounted, which does not exist"),
        ("loop/last", ValueError, "loop is a link to"),
        ("file/last", NotADirectoryError, "file/last"),
        ("odd", RuntimeError, "manifest.json is not a file"),
        ("moved", RuntimeError, "may hold a finished save"),
    ]:
        for load in both_loads(tmp_path / name):
            with pytest.raises(error, match=words):
                load()
    with pytest.raises(ValueError, match="disk is a link to"):
        saved(tmp_path / "disk/runs/last")


def test_a_hook_that_misses_a_file_does_not_mean_step_0(tmp_path):
    model, optimizer = saved(tmp_path)
    model.register_state_dict_pre_hook(lambda *_: open(tmp_path / "vocabulary"))
    with pytest.raises(RuntimeError, match="a file is missing .*vocabulary"):
        load_checkpoint(tmp_path, model, optimizer)


@cpu_only
@ranks(1)
def test_the_disk_is_fit_to_restart_from_before_every_file_operation(tmp_path):
    """What a kill would leave of a first save, of the sweep of its remains, and of a later save."""
    path, left, copying = tmp_path / "last", [], []

    def keep():
        if not copying and path.exists():
            copying.append(True)
            left.append(shutil.copytree(path, tmp_path / f"left-{len(left)}"))
            copying.clear()

    model = nn.Linear(1, 1, bias=False)
    optimizer = ShardedAdamW(model.parameters())
    save_checkpoint(path, model, optimizer, 0)
    (path / "manifest.json").rename(next(path.glob("data-*")) / "manifest.json")  # no commit
    before_each_file_operation(path, keep)
    for step in (1, 2):
        save_checkpoint(path, model, optimizer, step)
    copying.append(True)
    steps = []
    for folder in left:
        try:
            steps.append(load_checkpoint(folder, model))
        except FileNotFoundError:
            steps.append(None)
        save_checkpoint(folder, model, optimizer)
        assert len(os.listdir(folder)) == 2
    assert [step for step, _ in itertools.groupby(steps)] == [None, 1, 2]


def sliced():
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    weight = DTensor.from_local(torch.full([3], 1.0 + rank()), mesh["tp"], [Shard(0)])
    model = nn.ParameterList([nn.Parameter(weight)])
    return model, ShardedAdamW(model.parameters(), process_group=mesh["dp"].get_group())


@pytest.mark.slow
@cpu_only
@ranks(2)
def test_a_slice_that_is_missing(tmp_path):
    save_checkpoint(tmp_path, *(job := sliced()))
    if rank() == 0:
        shutil.rmtree(next(tmp_path.glob("data-*/slice-1")))
    dist.barrier()
    with pytest.raises(
        RuntimeError, match=["failed on rank 1.*slice-1", "a file is missing"][rank()]
    ):
        load_checkpoint(tmp_path, *job)
    with pytest.raises(RuntimeError, match="the ranks see different checkpoints"):
        load_checkpoint(tmp_path / ["", "unmounted"][rank()], *job)


@pytest.mark.slow
@pytest.mark.timeout(900)
@cpu_only
@pytest.mark.parametrize("victim", [0, 1])
def test_a_first_save_in_slices_is_killed_before_every_file_operation(tmp_path, victim):
    def job(number):
        model, optimizer = sliced()
        if rank() == victim:
            die_before_operation(tmp_path, number)
        save_checkpoint(tmp_path / str(number), model, optimizer, 1)

    def restart(count):
        job, steps = sliced(), []
        for path in (tmp_path / str(number) for number in range(count)):
            try:
                steps.append(load_checkpoint(path, *job))
            except FileNotFoundError:
                steps.append(None)
            save_checkpoint(path, *job)
            assert len(os.listdir(path)) == 2
        return [step for step, _ in itertools.groupby(steps)]

    for number in itertools.count():
        outcomes = launch(2, lambda number=number: job(number), grace=5)
        if outcomes[victim].exit_code != -signal.SIGKILL:
            break
    assert not outcomes[victim].exit_code, report(outcomes)
    assert run(2, lambda: restart(number + 1), timeout=200) == [[None, 1]] * 2
