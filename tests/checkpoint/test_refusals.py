"""What cannot be saved or loaded is refused on every rank, by name, with nothing changed."""

import argparse
import contextlib
import json
import re
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.checkpoint.test_checkpoint import assert_identical, build, snapshot, train
from tests.harness import ranks
from tests.reference import SGD, mlp, rank
from zero1_optim import load_checkpoint, save_checkpoint


def saved(path, **setup):
    model, optimizer = build(0, **setup)
    train(model, optimizer, range(2))
    save_checkpoint(path, model, optimizer)
    return model, optimizer


@contextlib.contextmanager
def refused(model, optimizer, error, words):
    before = snapshot(model, optimizer)
    with pytest.raises(error, match=words):
        yield
    assert_identical(snapshot(model, optimizer), before)
    dist.barrier()


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def truncate(file):
    file.write_bytes(file.read_bytes()[:-9])


@ranks(2)
def test_any_damage_to_any_file(tmp_path):
    good, bad = tmp_path / "good", tmp_path / "bad"
    saved(good)
    model, optimizer = build(1, lr=0.01)
    train(model, optimizer, [5])
    files = sorted(file.relative_to(good) for file in good.rglob("*") if file.is_file())
    files.remove(next(name for name in files if name.name == "manifest-copy.json"))
    assert len(files) == 9
    for name in files:
        for damage in (flip_a_bit, truncate, type(good).unlink):
            if rank() == 0:
                shutil.copytree(good, bad, dirs_exist_ok=True)
                damage(bad / name)
            dist.barrier()
            with refused(model, optimizer, RuntimeError, re.escape(str(bad / name))):
                load_checkpoint(bad, model, optimizer)
    train(model, optimizer, [6])


@ranks(2)
def test_a_manifest_that_is_newer_edited_or_of_something_else(tmp_path):
    saved(tmp_path)
    model, optimizer = build(1)
    file = tmp_path / "manifest.json"
    body = json.loads(file.read_text())

    def rewrite(text):
        dist.barrier()
        if rank() == 0:
            file.write_bytes(text.encode())
        dist.barrier()

    for edited, words in [
        (body | {"version": 4}, "version 4, but this release reads up to version 3; upgrade"),
        (body | {"world_size": 3}, "has been altered"),
        ([1, 2], "is not the manifest"),
    ]:
        rewrite(json.dumps(edited))
        with refused(model, optimizer, RuntimeError, words):
            load_checkpoint(tmp_path, model, optimizer)
    rewrite("\ufeff" + json.dumps(body, indent=2).replace("\n", "\r\n"))
    load_checkpoint(tmp_path, model, optimizer)


@ranks(2)
def test_another_model_or_optimizer(tmp_path):
    class AdamW(torch.optim.AdamW):
        pass

    def two_groups(model):
        return [{"params": model[:2].parameters()}, {"params": model[2:].parameters()}]

    def and_one_more(model):
        return [*model.parameters(), nn.Parameter(torch.ones(1))]

    saved(tmp_path)
    for setup, words in [
        ({"make_model": lambda: mlp(bias=False)}, "0.bias, 2.bias, 4.bias: in the checkpoint but"),
        ({"make_model": lambda: mlp().append(nn.PReLU())}, "5.weight: in the model but not"),
        (
            {"make_model": lambda: mlp()[:4].append(nn.Linear(3, 29))},
            r"4.weight has shape \(3, 29\) in the checkpoint but shape \(29, 3\) in the model",
        ),
        ({"optimizer": SGD}, "of torch.optim.AdamW but the optimizer is torch.optim.SGD"),
        ({"cls": AdamW}, "of torch.optim.AdamW but the optimizer is AdamW"),
        ({"params": lambda m: m[:4].parameters()}, "4.weight, 4.bias: .* not in the optimizer"),
        ({"params": two_groups}, "2.weight is in group 0 in the checkpoint but in group 1"),
        ({"params": and_one_more}, "outside the model"),
    ]:
        model, optimizer = build(1, **setup)
        with refused(model, optimizer, ValueError, words):
            load_checkpoint(tmp_path, model, optimizer)


@ranks(1)
def test_weights_tied_on_one_side_only(tmp_path):
    def untied():
        return nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7))

    def tied():
        model = untied()
        model[1].weight = model[0].weight
        return model

    for before, after, where in [(tied, untied, "checkpoint"), (untied, tied, "model")]:
        saved(tmp_path, make_model=before)
        model, optimizer = build(1, after)
        with refused(model, optimizer, ValueError, f"and 1.weight are tied in the {where}"):
            load_checkpoint(tmp_path, model, optimizer)


@ranks(2)
def test_a_fault_that_one_rank_alone_has(tmp_path):
    saved(tmp_path / "0")
    saved(tmp_path / "1")
    model, optimizer = build(1)
    with refused(model, optimizer, RuntimeError, "the ranks see different checkpoints"):
        load_checkpoint(tmp_path / str(rank()), model, optimizer)
    with refused(model, optimizer, RuntimeError, "the ranks see different checkpoints"):
        load_checkpoint(tmp_path / ["0", "unmounted"][rank()], model, optimizer)
    with refused(model, optimizer, RuntimeError, "rank 0 does not see .*, which rank 1 wrote"):
        save_checkpoint(tmp_path / str(rank()), model, optimizer, "new")
    assert len(list(tmp_path.glob("0/data-*"))) == 1

    if rank() == 1:
        model.register_buffer("stray", torch.ones(2))
    with refused(model, optimizer, ValueError if rank() else RuntimeError, "stray: in the model"):
        load_checkpoint(tmp_path / "0", model, optimizer)
    with refused(model, optimizer, ValueError, r"stray is .*\(2,\) on rank 1 but absent on rank 0"):
        save_checkpoint(tmp_path / "0", model, optimizer, "new")
    assert load_checkpoint(tmp_path / "0", *build(2)) is None


@ranks(2)
def test_what_would_not_load_is_refused_before_anything_is_written(tmp_path):
    model, optimizer = build(0)
    error = TypeError if rank() else RuntimeError
    for value in (argparse.Namespace(), np.float64(1), lambda: 0):
        with pytest.raises(error, match=r"extra\['run'\]\[1\] is a .*weights_only"):
            save_checkpoint(
                tmp_path / "new", model, optimizer, {"run": [0, value]} if rank() else 0
            )
    optimizer.param_groups[0]["note"] = argparse.Namespace()
    with pytest.raises(TypeError, match=r"\['param_groups'\]\[0\]\['note'\] is a argparse"):
        save_checkpoint(tmp_path / "new", model, optimizer)
    assert not (tmp_path / "new").exists()
    del optimizer.param_groups[0]["note"]
    dist.barrier()

    with torch.serialization.safe_globals([argparse.Namespace]):
        save_checkpoint(tmp_path / "allowed", model, optimizer, argparse.Namespace(step=3))
        assert load_checkpoint(tmp_path / "allowed", model, optimizer).step == 3
    train(model, optimizer, [0])
    with refused(model, optimizer, RuntimeError, "(?s)extra in .* not allowed.*argparse.Namespace"):
        load_checkpoint(tmp_path / "allowed", model, optimizer)


def test_wrong_arguments(tmp_path):
    model, optimizer = saved(tmp_path)
    for function in (save_checkpoint, load_checkpoint):
        with pytest.raises(TypeError, match="not a Sequential and a SGD"):
            function(tmp_path, model, torch.optim.SGD(model.parameters()))
        with pytest.raises(ValueError, match="is a URL"):
            function("file://" + str(tmp_path), model, optimizer)
        with pytest.raises(ValueError, match="0.weight has no memory yet"):
            function(tmp_path, mlp().to("meta"), optimizer)
    with pytest.raises(NotADirectoryError, match="a checkpoint is a folder"):
        save_checkpoint(tmp_path / "manifest.json", model, optimizer)
    with pytest.raises(FileNotFoundError, match="no save to .*nowhere has been completed"):
        load_checkpoint(tmp_path / "nowhere", model, optimizer)


@ranks(2)
def test_a_load_hook_that_fails_on_one_rank_is_reported_on_all(tmp_path):
    saved(tmp_path)
    model, optimizer = build(1)
    model[2].register_load_state_dict_pre_hook(lambda *_: 1 / rank())
    with pytest.raises(RuntimeError, match="only partly loaded .* ZeroDivisionError"):
        load_checkpoint(tmp_path, model, optimizer)
