import os
import re
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.harness import launch, ranks, report
from tests.programs import DEMO, Program
from zero1_optim import ShardedAdamW
from zero1_optim.__main__ import main
from zero1_optim.demo import compare
from zero1_optim.demo.job import Job
from zero1_optim.demo.text import batches, read_text


def row(output, label):
    """The sharded and the plain run's figure."""
    line = re.search(f"^{label}.*", output, re.MULTILINE)[0]
    return [float(figure) for figure in re.findall(r"\d+\.\d+", line)]


def test_the_demo_starts_two_ranks_learns_and_halves_the_state(tmp_path):
    with Program([*DEMO, "--steps", "12"], tmp_path) as demo:
        assert demo.wait() == 0, demo.output
    output = demo.output
    assert re.search(r"on 2 \w+ ranks", output) and "12/12" in output
    assert output.count("The two runs agree.") == 1
    sharded, plain = row(output, "last loss")
    assert sharded == pytest.approx(plain, abs=1e-3)
    assert sharded < row(output, "first loss")[0] - 1
    sharded, plain = row(output, "optimizer state per rank")
    assert sharded == pytest.approx(plain / 2, rel=0.02)


@ranks(2, backend="gloo")
def test_options_reach_the_sharded_run():
    built, summaries, steps = [], [], ["--steps", "2"]

    def build(*args, **kw):
        built.append(ShardedAdamW(*args, **kw))
        built[-1].register_step_pre_hook(lambda it, *args: summaries.append(it.summary()))
        return built[-1]

    compare.ShardedAdamW = build
    dist.destroy_process_group = lambda: None
    os.environ.update(RANK=os.environ["TEST_RANK"], WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")

    def summary(flags):
        assert main(["demo", *steps, *flags.split()]) == 0
        return summaries[-1]

    assert "in place of DistributedDataParallel" in summary("--ddp --overlap-gather")
    assert built[-1]._engine.overlap._asked
    text = summary("--grad-sync external --partition tensors --bucket-cap-mb 0.5")
    assert all(part in text for part in ("sync: external", "partition: tensors", "up to 0.5 MiB"))
    summary("--master-dtype fp32 --reduce-dtype bf16 --offload-state --shard-size node")
    options = built[-1]._engine.options
    assert options.offload_state and options.shard_size == "node"
    assert options.reduce_dtype == built[-1].param_groups[0]["params"][0].dtype == torch.bfloat16

    compare.ShardedAdamW = summed_gradients  # the wider limit for 16 bits still finds a fault
    assert main(["demo", *steps, "--master-dtype", "fp32"]) == 3


def summed_gradients(params, **options):
    """As if the gradients were summed over two ranks, not averaged."""
    params = list(params)
    for p in params:
        p.register_hook(lambda grad: grad * 2)
    return ShardedAdamW(params, **options)


def scaled_after_clipping(params, **options):
    def scale(optimizer, args, kwargs):
        for p in optimizer.param_groups[0]["params"]:
            p.grad.mul_(1.01)

    optimizer = ShardedAdamW(params, **options)
    optimizer.register_step_pre_hook(scale)
    return optimizer


def nan_on_the_last_rank(params, **options):
    def spoil(optimizer, args, kwargs):
        if dist.get_rank() == 1:
            optimizer.param_groups[0]["params"][0].data[0] = torch.nan

    optimizer = ShardedAdamW(params, **options)
    optimizer.register_step_post_hook(spoil)
    return optimizer


@pytest.mark.parametrize(
    "faulty, caught_by",
    [
        (summed_gradients, "relative gradient norm"),
        (scaled_after_clipping, "relative momentum"),
        (nan_on_the_last_rank, "largest weight"),
    ],
)
def test_a_fault_fails_the_demo_on_every_rank(faulty, caught_by):
    def rank_main():
        compare.ShardedAdamW = faulty
        os.environ.update(RANK=os.environ["TEST_RANK"], LOCAL_RANK="0", WORLD_SIZE="2")
        os.environ["LOCAL_WORLD_SIZE"] = "2"
        sys.exit(main(["demo", "--steps", "1"]))

    outcomes = launch(2, rank_main)
    assert [outcome.exit_code for outcome in outcomes] == [3, 3], report(outcomes)
    assert "DISAGREE" in outcomes[0].output
    assert re.findall(r"  (.*) difference .* too large", outcomes[0].output) == [caught_by]


class FaultyJob(Job):
    def join(self):
        compare.ShardedAdamW = summed_gradients
        return super().join()


@pytest.mark.slow
def test_disagreement_reaches_the_process_that_started_the_ranks():
    assert FaultyJob(read_text(), 1, "gloo", timedelta(seconds=60)).spawn(2) == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_batches_are_windows_of_the_file_and_differ_between_ranks(tmp_path, encoding):
    path = tmp_path / "my text.txt"
    path.write_bytes("".join(f"Zeile {n} über Bären\r\n" for n in range(99)).encode(encoding))
    first, again, other = (next(batches(read_text(path), rank)) for rank in (0, 0, 1))
    assert all(bytes(window.tolist()) in path.read_bytes() for window in first)
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize(
    "arguments, environ, message",
    [
        ("--text missing.txt", "", "cannot read --text missing.txt: No such file"),
        ("--text .", "", "Is a directory"),
        ("--text short.txt", "", "short.txt has 5 bytes; choose a text of 65 or more"),
        ("--steps 0", "", "'0' is not a whole number from 1 up"),
        ("--shard-size 0", "", "shard_size must be a number of ranks"),
        ("", "RANK=1", "RANK=1 is set without WORLD_SIZE"),
        ("", "RANK=0 LOCAL_RANK=0 WORLD_SIZE=2", "MASTER_ADDR is not set"),
        ("--ranks 4", "RANK=0 WORLD_SIZE=1", "leave out --ranks"),
    ],
)
def test_bad_usage_is_explained(arguments, environ, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("hello")
    for pair in environ.split():
        monkeypatch.setenv(*pair.split("="))
    with pytest.raises(SystemExit, match="2"):
        main(["demo", *arguments.split()])
    assert message in capsys.readouterr().err
