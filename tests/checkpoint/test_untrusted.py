"""A checkpoint with the right checksums and the wrong contents runs nothing, and stays inside."""

import dataclasses
import io
import json
import os
import pickle
import shutil
from argparse import Namespace

import pytest
import torch

from tests.checkpoint.test_checkpoint import assert_identical, build, snapshot
from tests.checkpoint.test_refusals import saved
from zero1_optim import load_checkpoint, save_checkpoint
from zero1_optim.checkpoint import folder, manifest
from zero1_optim.checkpoint.export import export
from zero1_optim.comm import codec


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def path(tmp_path):
    saved(tmp_path / "last")
    return tmp_path / "last"


def edit_manifest(path, change):
    body = json.loads((path / "manifest.json").read_text())
    del body["sha256"]
    change(body)
    (path / "manifest.json").write_text(json.dumps(body | {"sha256": manifest._checksum(body)}))


def edit_index(path, change):
    """``change`` gets torch's own objects and the folder. The checksums are then put right."""
    (part,) = path.glob("data-*/weights-0")
    index = pickle.loads((part / ".metadata").read_bytes())
    change(index, part)
    (part / ".metadata").write_bytes(pickle.dumps(index))
    files = {name: file._asdict() for name, file in folder.seal(part).items()}
    edit_manifest(path, lambda body: body["files"][0].update(files))


def assert_refused(path, words):
    model, optimizer = build(1)
    before = snapshot(model, optimizer)
    for read in (
        lambda: load_checkpoint(path, model, optimizer),
        lambda: load_checkpoint(path, model),
        lambda: export(path, path.with_name("out.pt"), False, False),
    ):
        with pytest.raises(RuntimeError, match=words):
            read()
    assert_identical(snapshot(model, optimizer), before)
    assert not path.with_name("ran").exists() and not path.with_name("out.pt").exists()


def test_an_index_runs_no_code(path):
    code = MakesAFolder(path.with_name("ran"))
    edit_index(path, lambda index, _: setattr(index, "planner_data", code))
    assert_refused(path, r"\.metadata is not an index .*refers to \w+\.mkdir")


@pytest.mark.parametrize("name", ["load", "serialization.load", "hub", "Tensor"])
def test_an_index_gets_nothing_of_torch_but_dtypes(path, name):
    (index,) = path.glob("data-*/weights-0/.metadata")
    index.write_bytes(b"\x80\x04ctorch\n" + name.encode() + b"\n.")
    files = {name: file._asdict() for name, file in folder.seal(index.parent).items()}
    edit_manifest(path, lambda body: body["files"][0].update(files))
    assert_refused(path, f"refers to torch.{name}")


def test_a_tensor_runs_no_code(path):
    def change(index, part):
        torch.save(MakesAFolder(path.with_name("ran")), data := io.BytesIO())
        (part / "__0_0.distcp").write_bytes(data.getvalue())
        for place in index.storage_data.values():
            place.offset, place.length = 0, len(data.getvalue())

    edit_index(path, change)
    with pytest.raises(RuntimeError, match="holds a class that is not allowed"):
        load_checkpoint(path, *build(1))
    assert not path.with_name("ran").exists()


@pytest.mark.parametrize(
    "field, value, words",
    [
        ("relative_path", "../../../copy", "names '../../../copy', which is not one of"),
        ("relative_path", "{}/copy", "names '.*/copy', which is not one of"),
        ("transform_descriptors", ["stream.zstd/1"], "is transformed"),
    ],
)
def test_an_index_names_only_plain_files_of_its_folder(path, field, value, words):
    def change(index, part):
        shutil.copy(part / "__0_0.distcp", path.with_name("copy"))
        for place in index.storage_data.values():
            setattr(place, field, value.format(path.parent) if isinstance(value, str) else value)

    edit_index(path, change)
    assert_refused(path, words)


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda body: body.update(data=f"../last/{body['data']}"), "not a data folder beside it"),
        (lambda body: body["files"][0].pop("weights-0/.metadata"), "manifest does not list it"),
        (lambda body: body["files"][0].pop("weights-0/__0_0.distcp"), "not one of .* listed"),
        (lambda body: body["weights"]["0.bias"].update(rank="0/.."), "not one of its ranks"),
        (lambda body: body.update(owners=["0/.."]), "not one of its ranks"),
        (lambda body: body["parameters"][0].update(update_dtype="torch.hub"), "not a dtype"),
        (lambda body: body.pop("weights"), "not as save_checkpoint.. writes it"),
    ],
)
def test_a_manifest_names_only_what_saves_write(path, change, words):
    edit_manifest(path, change)
    assert_refused(path, words)


@pytest.mark.parametrize("name", ["../manifest.json", "/x", "rank-0/../../x", "rank-0/..\\x"])
def test_a_manifest_lists_only_files_of_its_data(path, name):
    read = manifest.Manifest.read(path / "manifest.json")
    files = [read.files[0] | {name: manifest.File(0, "")}]
    (path / "manifest.json").write_bytes(dataclasses.replace(read, files=files).encode())
    assert_refused(path, "is not a file of its data folder")


def test_files_that_are_links_into_a_cache_load_and_the_cache_outlives_them(tmp_path):
    expected = snapshot(*saved(path := tmp_path / "last"))
    files = [file for file in path.rglob("*") if file.is_file()]
    for number, file in enumerate(files):
        file.symlink_to(file.rename(tmp_path / f"cached-{number}"))
    cache = {file: file.read_bytes() for file in tmp_path.glob("cached-*")}
    load_checkpoint(path, *(job := build(1)))
    assert_identical(snapshot(*job), expected)
    save_checkpoint(path, *job)
    assert len(os.listdir(path)) == 2
    assert all(file.read_bytes() == data for file, data in cache.items())


@pytest.mark.parametrize(
    "data",
    [
        ["dtype", "torch.load"],
        ["tensor", "torch.load", [1]],
        ["numpy", "text", "object"],
        ["object", ["argparse", "Namespace"], ["object", ["argparse", "Namespace"], ["dict", []]]],
    ],
)
def test_a_description_gives_nothing_but_data(data):
    with torch.serialization.safe_globals([Namespace]), pytest.raises(TypeError, match="no"):
        codec.decode(data, [])
