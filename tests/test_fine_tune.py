"""Fine-tunes distilgpt2 on an accelerator, in a plain loop that keeps DDP. Downloads the model."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests import simdevice
from tests.harness import SIMULATED, run
from tests.reference import assert_replicated, assert_same, rank, size
from tests.test_frameworks import MODES, assert_mode
from zero1_optim import ShardedAdamW

NAME = "distilbert/distilgpt2"
TEXT = "Each rank keeps one shard of the state, and all ranks end with the same weights. "
STEPS, MICRO_BATCHES, LENGTH = 4, 2, 16
SAVED_STEPS = (0, 2)
MAX_NORM = 1.0
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def fine_tune(mode, device, folder):
    """With plain AdamW if ``mode`` is None. Returns this rank's losses, and the gradient norms."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    with torch.device("cpu"):
        tokens = AutoTokenizer.from_pretrained(NAME)(TEXT * 20, return_tensors="pt").input_ids
        module = AutoModelForCausalLM.from_pretrained(NAME)
    tokens = tokens[0, : STEPS * MICRO_BATCHES * size() * LENGTH].to(device)
    # It stays in eval mode, without dropout: transformers refuses train() on an unknown device.
    module.to(device).tie_weights()  # the move to the simulated device unties them
    model = DistributedDataParallel(module)
    assert module.lm_head.weight is module.transformer.wte.weight
    cls = functools.partial(ShardedAdamW, grad_sync=mode) if mode else torch.optim.AdamW
    optimizer = cls(model.parameters(), lr=2e-4, eps=1e-6)
    losses, norms = [], []
    for step, batch in enumerate(tokens.view(STEPS, MICRO_BATCHES, size(), 1, LENGTH)):
        losses.append(0)
        for micro, ids in enumerate(batch[:, rank()], 1):
            with model.no_sync() if micro < MICRO_BATCHES else contextlib.nullcontext():
                loss = model(ids, labels=ids).loss / MICRO_BATCHES
                loss.backward()
            losses[-1] += loss.detach()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM))
        optimizer.step()
        optimizer.zero_grad()
        if step in SAVED_STEPS and rank() == 0:  # the other rank goes on without waiting
            torch.save(optimizer.state_dict(), folder / f"{mode}-{step}.pt")
    assert_mode(optimizer, mode)
    assert_replicated(module)
    return torch.stack(losses).tolist(), torch.stack(norms).tolist()


def assert_same_file(*paths):
    """Second moments are far below any absolute tolerance, so each tensor gets a relative one."""
    actual, expected = (torch.load(path, "cpu", weights_only=True, mmap=True) for path in paths)
    assert actual["param_groups"] == expected["param_groups"]
    assert actual["state"].keys() == expected["state"].keys()
    for number, state in expected["state"].items():
        assert actual["state"][number].keys() == state.keys()
        for key, value in state.items():
            found = actual["state"][number][key]
            assert (found.shape, found.dtype) == (value.shape, value.dtype), (number, key)
            assert (found - value).norm() <= 1e-3 * value.norm(), (number, key)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("backend", "device"),
    [
        pytest.param(SIMULATED, simdevice.DEVICE, id="sim"),
        pytest.param("nccl", "cuda", id="nccl", marks=NEEDS_GPU),
    ],
)
def test_fine_tuning_matches_ddp(backend, device, tmp_path):
    def job():
        results = {mode: fine_tune(mode, device, tmp_path) for mode in [None, *MODES]}
        dist.barrier()
        return results

    try:
        for results in run(2, job, backend=backend, timeout=800):
            print(results)
            losses, norms = expected = results.pop(None)
            assert losses[-1] < 0.8 * losses[0] and min(norms) > MAX_NORM
            assert_same(results, dict.fromkeys(MODES, expected), tol=1e-5)
        for step in SAVED_STEPS:
            for mode in MODES:
                assert_same_file(tmp_path / f"{mode}-{step}.pt", tmp_path / f"None-{step}.pt")
    finally:  # 4 GB, which pytest would keep
        for path in tmp_path.iterdir():
            path.unlink()
