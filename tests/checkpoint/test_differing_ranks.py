"""Ranks that differ save the first one's model whole, or nothing."""

import copy
import itertools
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests import simdevice
from tests.checkpoint.test_checkpoint import SETUPS, assert_identical, build, train
from tests.checkpoint.test_lost_manifest import sliced
from tests.harness import SIMULATED, cpu_only, ranks
from tests.reference import assert_replicated, rank
from zero1_optim import load_checkpoint, save_checkpoint
from zero1_optim.layout import checksum as checksum_module
from zero1_optim.layout.checksum import checksum


@ranks(2, slow=[3])
def test_one_rank_has_other_weights_swapped_in(tmp_path):
    for setup, swapper in itertools.product(["adamw", "masters"], [0, 1]):
        model, optimizer = build(0, **SETUPS[setup])
        average = copy.deepcopy(model.state_dict())
        train(model, optimizer, range(2))
        trained = copy.deepcopy(model.state_dict())
        expected = trained if swapper else average
        if rank() == swapper:
            model.load_state_dict(average)
        save_checkpoint(tmp_path, model, optimizer)
        other, its_optimizer = build(1, **SETUPS[setup])
        load_checkpoint(tmp_path, other, its_optimizer)
        assert_identical(other.state_dict(), expected)
        its_optimizer.param_groups[0]["lr"] = 0.0  # master weights must not bring the others back
        train(other, its_optimizer, [2])
        assert_identical(other.state_dict(), expected)


@ranks(2)
def test_weights_that_differ_only_in_their_order(tmp_path):
    model, optimizer = build(0)
    expected = copy.deepcopy(model.state_dict())
    for param in model.parameters() if rank() else ():
        param.data.copy_(param.flip(0))
    save_checkpoint(tmp_path, model, optimizer)
    load_checkpoint(tmp_path, model, optimizer)
    assert_identical(model.state_dict(), expected)
    assert_replicated(model)


@ranks(2, simulated=True)
def test_hyperparameters_that_differ_are_refused(tmp_path):
    model, optimizer = build(0)
    group = optimizer.param_groups[0]
    for make in [
        float,
        np.float32,
        torch.tensor,
        lambda value: (0.5, torch.tensor(value)),
        lambda value: torch.arange(9.0).roll(value),
        lambda value: {"floor": value},
    ]:
        group["scale"] = make(rank())
        with pytest.raises(RuntimeError, match="scale of group 0 is .* on rank 1 but .* on rank 0"):
            save_checkpoint(tmp_path, model, optimizer)
    assert not list(tmp_path.iterdir())
    group["scale"] = [0, 0.0][rank()], torch.arange(9.0), torch.device("cpu", rank())
    save_checkpoint(tmp_path, model, optimizer)


@pytest.mark.slow
@cpu_only
@ranks(2)
def test_under_tensor_parallelism(tmp_path):
    model, optimizer = sliced()

    signal.signal(signal.SIGUSR2, lambda *_: save_checkpoint(tmp_path, model, optimizer))
    for catching_up in (False, True):  # the signal finds one rank a step ahead, and then neither
        if rank() == catching_up:
            optimizer.step()
        if not catching_up:
            with pytest.raises(RuntimeError, match="tensor-parallel ranks may be at different"):
                signal.raise_signal(signal.SIGUSR2)
    optimizer.param_groups[0]["lr"] = rank()
    with pytest.raises(RuntimeError, match="different hyperparameters: .* tensor-parallel mesh"):
        save_checkpoint(tmp_path, model, optimizer)
    assert not list(tmp_path.iterdir())
    dist.barrier()
    optimizer.param_groups[0]["lr"] = 0.1
    signal.raise_signal(signal.SIGUSR2)
    assert (tmp_path / "manifest.json").exists()


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64, torch.complex128]
)
def test_a_checksum_follows_values_and_positions_but_not_strides(dtype, monkeypatch):
    monkeypatch.setattr(checksum_module, "_CHUNK_WORDS", 16)
    monkeypatch.setattr(checksum_module, "_ROW_WORDS", 4)
    tensor = torch.arange(1, 31).to(dtype).view(2, 3, 5)
    variants = [tensor, torch.zeros_like(tensor)]
    for pair in map(list, itertools.combinations(range(0, 30, 2), 2)):
        variants.append(swapped := tensor.clone())
        swapped.view(-1)[pair] = tensor.view(-1)[pair[::-1]]
        variants.append(negated := tensor.clone())
        negated.view(-1)[pair] = -tensor.view(-1)[pair]
    assert len({int(checksum(variant)) for variant in variants}) == len(variants)
    assert checksum(tensor.permute(2, 1, 0).contiguous().permute(2, 1, 0)) == checksum(tensor)
    assert checksum(tensor[0, :1, 1]) == checksum(tensor[0, 0, 1].clone())
    assert checksum(tensor.conj()) == checksum(tensor.conj().resolve_conj())
    assert checksum(tensor[:0]) == 0


@ranks(1, backend=SIMULATED)
def test_a_checksum_stays_on_the_device_in_bounded_memory():
    checksum_module._CHUNK_WORDS = 1 << 14
    tensor = torch.randn(512, 1024).t()
    expected = checksum(tensor.cpu())
    simdevice.load().reset()
    before = simdevice.counts()["allocated"]
    found, counts = checksum(tensor), simdevice.counts()
    assert counts["syncs"] == counts["bytes_to_host"] == counts["bytes_to_device"] == 0
    assert counts["peak"] - before < tensor.nbytes / 8
    assert (found.device, found.dtype, found.shape) == (tensor.device, torch.int64, ())
    assert found.cpu() == expected
