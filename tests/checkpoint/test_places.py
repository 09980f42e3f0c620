"""Paths that hold something else, and file systems that cannot do what a save needs."""

import errno
import os
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.checkpoint.test_atomic import at_step, before_each_file_operation
from tests.checkpoint.test_checkpoint import build
from tests.harness import cpu_only, ranks
from tests.reference import rank
from zero1_optim import load_checkpoint, save_checkpoint
from zero1_optim.checkpoint.export import export

DATA = "data-" + "0" * 32


def make(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("theirs")


def both_loads(path):
    model, optimizer = build(0)
    return lambda: load_checkpoint(path, model, optimizer), lambda: load_checkpoint(path, model)


@pytest.mark.parametrize(
    "names, words",
    [
        (["step-5/.metadata"], "holds step-5, a checkpoint of torch.distributed.checkpoint"),
        (["__0_0.distcp"], "is a checkpoint of torch.distributed.checkpoint"),
        (["latest", "global_step2/mp_rank_00_model_states.pt"], "global_step2, .* of DeepSpeed"),
        (["zero_pp_rank_0_mp_rank_00_optim_states.pt"], "is a checkpoint of DeepSpeed"),
        (["trainer_state.json", "model.safetensors"], "Trainer.*resume_from_checkpoint"),
        (["checkpoint-9/trainer_state.json"], "holds checkpoint-9, .*Trainer"),
        (["random_states_0.pkl", "optimizer.bin"], "Accelerate.*load_state"),
        (["config.json", "model.safetensors"], "holds model.safetensors, which save_checkpoint"),
        (["epoch=1.ckpt"], "holds epoch=1.ckpt"),
        (["ckpt.pt"], "holds ckpt.pt"),
    ],
)
def test_what_another_tool_saved_is_named(tmp_path, names, words):
    make(tmp_path, names)
    for load in both_loads(tmp_path):
        with pytest.raises(ValueError, match=words):
            load()


@pytest.mark.parametrize(
    "names",
    [
        [],
        ["log.txt", "train.bin", "tb/events.out", "base/model.safetensors", "vocab.pt"],
        [f"{DATA}/rank-0/.metadata", f"{DATA}/manifest.json"],
    ],
)
def test_where_nothing_was_saved(tmp_path, names):
    make(tmp_path, names)
    for load in both_loads(tmp_path) + both_loads(tmp_path / "new/last"):
        with pytest.raises(FileNotFoundError, match="no save to .* has been completed"):
            load()


@cpu_only
@ranks(2)
def test_paths_near_a_checkpoint_are_refused_on_every_rank(tmp_path):
    model, optimizer = at_step(1)
    for step, name in enumerate(["step-9", "step-10"]):
        save_checkpoint(tmp_path / "run" / name, model, optimizer)
        os.utime(tmp_path / "run" / name / "manifest.json", (step, step))
    ours = tmp_path / "run/step-9"
    (data,) = ours.glob("data-*")
    if rank() == 0:
        torch.save(model.state_dict(), tmp_path / "last.pt")
        (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    dcp.save(model.state_dict(), checkpoint_id=tmp_path / "torch")
    for path, error, words in [
        (tmp_path / "torch", ValueError, "is a checkpoint of torch.distributed.checkpoint"),
        (tmp_path / "run", ValueError, "parent of 2; .* the newest, .*step-10$"),
        (data, ValueError, f"data of a checkpoint; pass {ours},"),
        (data / "rank-0", ValueError, f"data of a checkpoint; pass {ours},"),
        (data / "weights-0/.metadata", ValueError, f"data of a checkpoint; pass {ours},"),
        (ours / "manifest.json", NotADirectoryError, f"pass its folder, {ours}$"),
        (tmp_path / "last.pt", NotADirectoryError, "is a file, .*torch.load"),
        (tmp_path / "link", ValueError, "link to .*unmounted, which does not exist"),
    ]:
        with pytest.raises(error, match=words):
            load_checkpoint(path, model, optimizer)


@cpu_only
@ranks(2)
def test_a_mount_that_cannot_rename_is_named_before_anything_is_written(tmp_path):
    model, optimizer = at_step(1)
    save_checkpoint(tmp_path / "disk", model, optimizer)
    mount, opened = tmp_path / "bucket", []

    def behave_like_a_bucket(event, arguments):
        if event in ("open", "os.rename") and str(arguments[0]).startswith(str(mount)):
            opened.append(str(arguments[0]))
            if event == "os.rename":
                raise OSError(code, os.strerror(code))

    sys.addaudithook(behave_like_a_bucket)
    for code in (errno.ENOSYS, errno.EPERM, errno.EXDEV):  # noqa: B007
        for attempt in (
            lambda: export(tmp_path / "disk", mount / f"{rank()}/model.pt", False, False),
            lambda: save_checkpoint(mount, model, optimizer),
            lambda: save_checkpoint(mount, model, optimizer, background=True),
        ):
            with pytest.raises(RuntimeError, match="cannot rename files .*object stores") as caught:
                attempt()
            assert "room" not in str(caught.value)
    assert not any("distcp" in name for name in opened)
    assert sorted(file.name for file in mount.rglob("*")) == ["0", "1"]


@ranks(1)
def test_only_a_full_disk_is_blamed_on_space(tmp_path):
    def fail():
        if len(list(tmp_path.glob("data-*/rank-0"))) and codes:
            code = codes.pop()
            raise OSError(code, os.strerror(code))

    codes = []
    before_each_file_operation(tmp_path, fail)
    for code, remedy in [(errno.EDQUOT, "make room"), (errno.EIO, "check the file system")]:
        codes.append(code)
        with pytest.raises(RuntimeError, match=f"{os.strerror(code)}.* intact; {remedy}"):
            save_checkpoint(tmp_path, *at_step(1))
