"""Modules that have versions, or that resize their buffers, load as they do from torch.save."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.checkpoint.test_checkpoint import assert_identical, build
from tests.checkpoint.test_refusals import refused
from tests.harness import ranks
from tests.reference import batch
from zero1_optim import load_checkpoint, save_checkpoint
from zero1_optim.checkpoint.export import export


class Second(nn.Linear):
    """Its first version stored the weight transposed."""

    _version = 2

    def _load_from_state_dict(self, saved, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            saved[prefix + "weight"] = saved[prefix + "weight"].t()
        super()._load_from_state_dict(saved, prefix, metadata, *rest)


@ranks(2)
def test_modules_are_told_the_version_that_was_saved(tmp_path):
    for cls, wrapped in [(nn.Linear, False), (nn.Linear, True), (Second, True), (Second, False)]:
        model, optimizer = build(0, lambda cls=cls: nn.Sequential(cls(3, 3)))
        save_checkpoint(tmp_path, DistributedDataParallel(model) if wrapped else model, optimizer)
        expected = nn.Sequential(Second(3, 3))
        expected.load_state_dict(model.state_dict())
        other, its_optimizer = build(1, lambda: nn.Sequential(Second(3, 3)))
        target = other if wrapped else DistributedDataParallel(other)
        load_checkpoint(tmp_path, target, its_optimizer)
        assert_identical(other.state_dict(), expected.state_dict())


def test_an_exported_state_dict_has_the_versions(tmp_path):
    model, optimizer = build(0, lambda: nn.Sequential(Second(3, 3), nn.BatchNorm1d(3)))
    save_checkpoint(tmp_path, torch.compile(model, backend="eager"), optimizer)
    export(tmp_path, tmp_path / "model.pt", False, False)
    found = torch.load(tmp_path / "model.pt", weights_only=True)
    assert found._metadata == model.state_dict()._metadata
    (other := nn.Sequential(Second(3, 3), nn.BatchNorm1d(3))).load_state_dict(found)
    assert_identical(other.state_dict(), model.state_dict())


class Queue(nn.Module):
    """Grows in training. A load resizes its buffer or replaces it, and notes the length."""

    def __init__(self, replaces):
        super().__init__()
        self.register_buffer("seen", torch.full([1], -1.0))
        self.replaces, self.length = replaces, 1

    def forward(self, inputs):
        self.seen = torch.cat([self.seen, inputs.detach()[0]])
        return inputs

    def _load_from_state_dict(self, saved, prefix, *rest):
        value = saved[prefix + "seen"]
        self.seen, self.length = value if self.replaces else self.seen.resize_(4), len(value)
        super()._load_from_state_dict(saved, prefix, *rest)


def queued(width=3):
    model = nn.Sequential(nn.Linear(7, 3), Queue(False), Queue(True), nn.Identity())
    model[3].norm = nn.BatchNorm1d(width, affine=False)  # has load code, but does not resize
    return model


@ranks(2, simulated=True)
def test_buffers_that_a_load_resizes(tmp_path):
    model, optimizer = build(0, queued)
    model(batch(0))
    save_checkpoint(tmp_path, model, optimizer)
    for with_optimizer in (True, False):
        other, its_optimizer = build(1, queued)
        load_checkpoint(tmp_path, other, its_optimizer if with_optimizer else None)
        assert_identical(other.state_dict(), model.state_dict())
        assert other[2].length == 4 and other[2].seen.device == model[2].seen.device

    other, its_optimizer = build(1, lambda: queued(width=5))
    held = [(buffer, buffer.data_ptr()) for buffer in other.buffers()]
    words = r"3.norm.running_mean has shape \(3,\) in the checkpoint but shape \(5,\) in the model"
    with refused(other, its_optimizer, ValueError, words):
        load_checkpoint(tmp_path, other, its_optimizer)
    assert other[1].length == other[2].length == 1
    assert all(a is b and a.data_ptr() == at for a, (b, at) in zip(other.buffers(), held))


@pytest.mark.filterwarnings("ignore")
def test_quantization_aware_training_resumes(tmp_path):
    quantization = pytest.importorskip("torch.ao.quantization")

    def prepared():
        model = nn.Sequential(nn.Linear(7, 3))
        model.qconfig = quantization.get_default_qat_qconfig("fbgemm", version=0)
        return quantization.prepare_qat(model)

    model, optimizer = build(0, prepared)
    model(torch.randn(4, 7))
    expected = copy.deepcopy(model.state_dict())
    save_checkpoint(tmp_path, model, optimizer)
    load_checkpoint(tmp_path, *(job := build(1, prepared)))
    assert expected["0.weight_fake_quant.scale"].shape == (3,)
    assert_identical(job[0].state_dict(), expected)
