"""The weights alone: loaded into a model, or written as one file."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, load_model
from torch import nn

from benchmarks.memory import PeakMeter, can_measure
from tests.checkpoint.test_atomic import limit_file_size
from tests.checkpoint.test_checkpoint import Odd, assert_identical, bf16_mlp, build, normed, train
from tests.checkpoint.test_refusals import flip_a_bit, saved
from tests.fixtures import make_checkpoint
from tests.harness import cpu_only, launch, ranks, report, run
from tests.programs import Program
from tests.reference import mlp, rank
from zero1_optim import ShardedAdamW, load_checkpoint, save_checkpoint
from zero1_optim.__main__ import main
from zero1_optim.checkpoint.safetensors_file import DTYPES
from zero1_optim.checkpoint.saved import Saved

VERSION_1 = Path(__file__).parents[1] / "fixtures/checkpoint_v1"
READERS = {"pt": lambda file: torch.load(file, weights_only=True), "safetensors": load_file}


def export(*arguments):
    assert main(["export", *map(str, arguments)]) == 0


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit, match="1"):
        export(*arguments)
    return capsys.readouterr().err


def test_weights_load_in_a_process_with_no_group():
    model, _ = make_checkpoint.build(lr=1.0)
    assert load_checkpoint(VERSION_1, model) == {"step": 7, "rank": 0}
    assert_identical(dict(model.state_dict()), make_checkpoint.contents()[0])
    with pytest.raises(ValueError, match="in the checkpoint but not in the model"):
        load_checkpoint(VERSION_1, mlp())


@ranks(2)
def test_any_rank_loads_weights_by_itself(tmp_path):
    model, optimizer = build(0, normed)
    optimizer.overlap_gather(model)
    train(model, optimizer, range(2))
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    future = save_checkpoint(tmp_path, model, optimizer, rank(), background=True)
    train(model, optimizer, range(2, 4))  # whose weights are still arriving
    if rank() == 1:
        assert load_checkpoint(tmp_path, model) == 1 and future.done()
        assert_identical(dict(model.state_dict()), expected)
    assert optimizer.state_dict()["state"][0]["step"] == 4


def test_damage_is_found_before_a_weight_changes(tmp_path, capsys):
    saved(tmp_path / "last")
    (file,) = tmp_path.glob("last/*/weights-0/*.distcp")
    flip_a_bit(file)
    model = mlp()
    before = [param.clone() for param in model.parameters()]
    with pytest.raises(RuntimeError, match="has been altered"):
        load_checkpoint(tmp_path / "last", model)
    assert_identical(list(model.parameters()), before)
    assert "has been altered" in refusal(capsys, tmp_path / "last", tmp_path / "model.pt")
    assert os.listdir(tmp_path) == ["last"]


def test_unusual_values_and_parameters_outside_the_model(tmp_path, capsys):
    model, _ = saved(tmp_path, make_model=Odd, params=Odd.everything)
    load_checkpoint(tmp_path, other := Odd())
    assert_identical(dict(other.state_dict()), dict(model.state_dict()))
    export(tmp_path, tmp_path / "model.pt")
    assert "Not in the model, so left out" in capsys.readouterr().out
    assert_identical(torch.load(tmp_path / "model.pt"), dict(model.state_dict()))
    assert "sparse is not a dense" in refusal(capsys, tmp_path, tmp_path / "model.safetensors")


@pytest.mark.parametrize("suffix", READERS)
def test_format_version_1_with_ties_and_masters(tmp_path, capsys, suffix):
    weights, state = make_checkpoint.contents()
    masters = weights | {"0.bias": state[1]["master_param"]}
    masters["tied"] = masters["0.weight"] = state[0]["master_param"]
    for expected, flags in [(weights, []), (masters, ["--master-weights", "--overwrite"])]:
        export(VERSION_1, out := tmp_path / f"model.{suffix}", *flags)
        found, printed = READERS[suffix](out), capsys.readouterr()
        assert "100%" in printed.err and "taken from rank 0: seen" in printed.out
        if suffix == "pt":
            assert found["tied"].data_ptr() == found["0.weight"].data_ptr()
        else:
            assert "0.weight" not in found and "another name: 0.weight" in printed.out
            found["0.weight"] = found["tied"]
            load_model(make_checkpoint.build(lr=1.0)[0], out)
        assert_identical(found, expected)
        assert {n: v.dtype for n, v in found.items()} == {n: v.dtype for n, v in expected.items()}


@cpu_only
def test_masters_of_three_ranks_with_an_edited_a_frozen_and_an_idle_parameter(tmp_path):
    def job():
        def make_model():
            model = bf16_mlp()
            model.idle = nn.Parameter(torch.randn(5).bfloat16())
            return model

        def trained(model):
            return [param for param in model.parameters() if param is not model[4].bias]

        model, optimizer = build(0, make_model, params=trained, master_dtype=torch.float32)
        train(model, optimizer, range(3))
        state = optimizer.state_dict()["state"]
        names = [name for name, _ in model.named_parameters()]
        expected = {names[n]: entry["master_param"] for n, entry in state.items() if entry}
        model[0].weight.data[3] = expected["0.weight"][3] = 0.5
        save_checkpoint(tmp_path, model, optimizer)
        return expected | {"idle": model.idle.detach().float(), "4.bias": model[4].bias.detach()}

    expected = run(3, job)[0]
    export(tmp_path, tmp_path / "masters.safetensors", "--master-weights")
    torch.testing.assert_close(
        load_file(tmp_path / "masters.safetensors"), expected, rtol=0, atol=0
    )


def test_every_dtype_and_layout_reads_back_in_safetensors(tmp_path):
    model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    for dtype, name in DTYPES.items():
        model.register_buffer(f"größe_{name}", torch.arange(3.0).to(dtype))
    model.register_buffer("scalar", torch.tensor(3))
    model.register_buffer("empty", torch.ones(0, 3))
    save_checkpoint(tmp_path, model, ShardedAdamW(model.parameters()))
    export(tmp_path, tmp_path / "model.safetensors")
    described = lambda values: {n: (v.dtype, v.shape, v.tolist()) for n, v in values.items()}  # noqa: E731
    assert described(load_file(tmp_path / "model.safetensors")) == described(model.state_dict())


def test_paths_as_people_type_them_and_what_is_refused(tmp_path, capsys, monkeypatch):
    model, _ = saved(tmp_path / "my run [1]")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    export("~/my run [1]/", "new/folder/Model.PT")
    out = tmp_path / "new/folder/Model.PT"
    assert_identical(torch.load(out), dict(model.state_dict()))
    out.write_text("mine")
    for arguments, words in [
        (["my run [1]", out], "exists; choose another name, or pass --overwrite"),
        (["my run [1]", "model.bin"], "ends in .safetensors or .pt"),
        (["my run [1]", "model.pt", "--master-weights"], "has no master weights"),
        ([".", "model.pt"], "the parent of 1"),
        (["typo", "model.pt"], "no save to"),
    ]:
        assert words in refusal(capsys, *arguments)
    assert out.read_text() == "mine" and sorted(os.listdir()) == ["my run [1]", "new"]


@pytest.mark.parametrize("suffix", READERS)
@pytest.mark.parametrize("fault", ["full disk", signal.SIGTERM, signal.SIGKILL])
def test_an_export_that_is_cut_short_leaves_the_old_file(tmp_path, suffix, fault):
    saved(tmp_path / "last")
    (out := tmp_path / f"model.{suffix}").write_text("old")

    def job():
        if fault == "full disk":
            limit_file_size(3000, signal.SIG_IGN)
        else:
            Saved.weight = lambda self, name: os.kill(os.getpid(), fault)
        export(tmp_path / "last", out, "--overwrite")

    (outcome,) = outcomes = launch(1, job, backend=None)
    assert outcome.exit_code and not outcome.hung, report(outcomes)
    assert fault != "full disk" or "File too large; make room" in outcome.output
    assert out.read_text() == "old"
    assert len(os.listdir(tmp_path)) == 2 + (fault == signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.skipif(not can_measure("cpu"), reason="needs Linux with glibc")
@pytest.mark.parametrize("suffix, most", [("safetensors", 0.3), ("pt", 1.3)])
def test_an_export_needs_one_model_of_memory_at_most(tmp_path, suffix, most):
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(24)))
    save_checkpoint(tmp_path, model, ShardedAdamW(model.parameters()))
    model_bytes = sum(param.nbytes for param in model.parameters())

    def job():
        export(VERSION_1, tmp_path / f"first.{suffix}")  # loads the code
        meter = PeakMeter(torch.device("cpu"))
        export(tmp_path, tmp_path / f"model.{suffix}")
        return meter.take() / model_bytes

    assert run(1, job, backend=None)[0] < most


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.pt"])
def test_tied_weights_load_in_transformers(tmp_path, name):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.arange(8)[None]
    optimizer = ShardedAdamW(model.parameters(), lr=0.1)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    save_checkpoint(tmp_path / "last", model, optimizer)
    config.save_pretrained(tmp_path / "hf")
    command = [sys.executable, "-m", "zero1_optim", "export", "last", f"hf/{name}"]
    with Program(command, tmp_path) as program:
        assert program.wait() == 0, program.output
    if name.endswith(".pt"):
        (tmp_path / "hf" / name).rename(tmp_path / "hf/pytorch_model.bin")
    loaded, info = type(model).from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(info.values()), info
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
