"""A framework's save and resume never put the whole state where it may not fit."""

import contextlib
import functools
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests import simdevice
from tests.harness import SIMULATED, cpu_only, ranks
from tests.reference import assert_same, batch, mlp, rank
from tests.test_frameworks import accelerate_loop, launched, trainer_run
from zero1_optim import ShardedAdamW, ShardedOptimizer, resume
from zero1_optim.engine.engine import Engine
from zero1_optim.run import watcher
from zero1_optim.state.shard import Shard

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")


def file_behind(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(end, 16) for end in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < stop:
            return Path(line.partition(" /")[2]).name


def train(model, optimizer):
    for step in range(3):
        model(batch(step)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("way", ["run", pytest.param("import", marks=pytest.mark.slow)])
@ranks(2, backend=SIMULATED, timeout=120)
def test_the_device_gets_only_the_ranks_share(way, tmp_path):
    from accelerate.utils import load  # as in load_state, which knows no simulated device

    def resumed(cls):
        torch.manual_seed(0)
        layers = [nn.Linear(7, 256), *(nn.Linear(256, 256) for _ in range(8))]
        model = DistributedDataParallel(nn.Sequential(*layers))
        optimizer = cls(model.parameters(), eps=0.1)
        if not path.exists():
            train(model, optimizer)
            return torch.save(optimizer.state_dict(), path)
        simdevice.load().reset()
        before = simdevice.counts()["allocated"]
        optimizer.load_state_dict(load(path, map_location=simdevice.DEVICE))
        share = (simdevice.counts()["peak"] - before) / path.stat().st_size
        return share, train(model, optimizer)

    (path := tmp_path / str(rank()) / "optimizer.bin").parent.mkdir()
    resumed(torch.optim.AdamW)
    whole, expected = resumed(torch.optim.AdamW)
    if way == "run":
        watcher.start({"bucket_cap_mb": 0.05})  # connecting takes a bucket's memory
    else:
        import zero1_optim.frameworks  # noqa: F401
    share, actual = resumed(torch.optim.AdamW if way == "run" else ShardedAdamW)
    print("device peak over the file's size", whole, share)
    assert whole > 0.95 and share < 0.55
    assert_same(actual, expected)


@cpu_only
@pytest.mark.slow
@ranks(1, timeout=120)
def test_nothing_that_is_kept_stays_mapped(tmp_path):
    from accelerate.utils import load

    optimizer = torch.optim.AdamW((model := mlp()).parameters(), lr=torch.tensor(0.1))
    train(model, optimizer)
    torch.save(optimizer.state_dict(), path := tmp_path / "optimizer.bin")
    resume.install()
    assert file_behind(torch.load(path)["state"][0]["exp_avg"]) != path.name
    loaded = load(path)
    assert file_behind(loaded["state"][0]["exp_avg"]) == path.name
    optimizer.load_state_dict(loaded)
    kept = [value for entry in optimizer.state.values() for value in entry.values()]
    assert path.name not in map(file_behind, [*kept, optimizer.param_groups[0]["lr"]])


@contextlib.contextmanager
def mapped(name):
    """The state must reach a sharded optimizer as the file's pages."""
    files, load = [], Engine.load_state_dict

    def spy(engine, state_dict):
        files.extend(file_behind(entry["exp_avg"]) for entry in state_dict["state"].values())
        load(engine, state_dict)

    with mock.patch.object(Engine, "load_state_dict", spy):
        yield
    assert set(files) == {name}


@contextlib.contextmanager
def only_the_writer_fetches():
    """In the save, and in the steps that follow it."""
    with mock.patch.object(Shard, "_fetch", autospec=True, side_effect=Shard._fetch) as fetch:
        yield
    assert fetch.called == (rank() == 0)


@pytest.mark.slow
@launched
def test_accelerate_under_run():
    mock.patch("tests.test_frameworks.LocalPass").start()  # the first pass also connects
    expected = accelerate_loop(None, "plain")[0]
    watcher.start({})
    with only_the_writer_fetches():
        assert_same(accelerate_loop(None, "ours")[0], expected)
    with mapped("optimizer.bin"):
        assert_same(accelerate_loop(None, None, resume="ours")[0], expected)


@pytest.mark.slow
@launched
def test_trainer_under_run():
    train = functools.partial(trainer_run, "optimizer_cls_and_kwargs", None)
    expected = train()[0]
    watcher.start({})
    with only_the_writer_fetches():
        assert_same(train()[0], expected)
    with mapped("optimizer.pt"):
        assert_same(train(resume="None")[0], expected)


@cpu_only
@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "zero1"])
@ranks(2, timeout=200)
def test_lightning(strategy, tmp_path):
    import zero1_optim.lightning  # noqa: F401
    from tests.lightning_jobs import assert_same_fit, fit

    expected = fit("ddp")
    if strategy == "ddp":
        watcher.start({})
    with only_the_writer_fetches():
        fit(strategy, epochs=1).save_checkpoint(path := tmp_path / "last.ckpt")
    with mapped(path.name):
        actual = fit(strategy, resume=path)
    assert isinstance(actual.optimizers[0], ShardedOptimizer)
    assert_same_fit(actual, expected)
    dist.barrier()
