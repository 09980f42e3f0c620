"""A framework's save and resume never put the whole state where it may not fit."""

import contextlib
import ctypes
import functools
import gc
import os
import re
import sys
import threading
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

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self")
slow = pytest.mark.slow
SIM = simdevice.DEVICE


def file_behind(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(end, 16) for end in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < stop:
            return Path(line.partition(" /")[2]).name


def train(model, optimizer):
    for step in range(2):
        model(batch(step).to(next(model.parameters()).device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def private_bytes():
    """What this process has in the host's memory, without mapped files and the simulated device."""
    anonymous = re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return 1024 * int(anonymous) - simdevice.counts()["allocated"]


@contextlib.contextmanager
def measured():
    """Yields a dict that then has the most bytes that were added on the device and on the host."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    simdevice.load().reset()
    device, host, over, result = simdevice.counts()["allocated"], [], threading.Event(), {}

    def sample():
        while not over.wait(0.001):
            host.append(private_bytes())

    host.append(private_bytes())
    (thread := threading.Thread(target=sample, daemon=True)).start()
    yield result
    over.set()
    thread.join()
    counts = simdevice.counts()
    result.update(device=counts["peak"] - device, host=max(host) - host[0])


class Framework:
    """Saves and resumes by a framework's own calls, on the simulated device, which none knows."""

    def __init__(self, cls, way):
        os.environ.update(RANK=str(rank()), LOCAL_RANK=str(rank()), WORLD_SIZE="2")
        os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
        torch.manual_seed(0)
        layers = [nn.Linear(7, 512), *(nn.Linear(512, 512) for _ in range(16))]
        self.module = nn.Sequential(*layers).to(SIM)
        self.optimizer = cls(self.module.parameters(), eps=0.1)
        self.strategy = "zero1" if way == "strategy" else "ddp"
        self.set_up()


class WithAccelerate(Framework):
    def set_up(self):
        from accelerate import Accelerator, PartialState

        self.model = DistributedDataParallel(self.module)
        self.accelerator = Accelerator(cpu=True)
        self.wrapper = self.accelerator.prepare(self.optimizer)
        self.state = PartialState()

    def save(self, folder):
        self.accelerator.save_state(folder)

    def load(self, folder):
        self.state.device = torch.device(SIM)
        self.accelerator.load_state(folder, map_location="on_device")  # the default on GPUs
        self.state.device = torch.device("cpu")


class WithTrainer(Framework):
    def set_up(self):
        from transformers import Trainer, TrainingArguments

        class Arguments(TrainingArguments):
            device = property(lambda self: (self._setup_devices, torch.device(SIM))[1])

        self.model = DistributedDataParallel(self.module)
        scheduler = torch.optim.lr_scheduler.ConstantLR(self.optimizer, 1.0)
        arguments = Arguments("out", use_cpu=True, ddp_backend="gloo", report_to=[])
        self.trainer = Trainer(self.module, arguments, optimizers=(self.optimizer, scheduler))

    def save(self, folder):
        self.trainer._save_optimizer_and_scheduler(folder)

    def load(self, folder):
        self.trainer._load_optimizer_and_scheduler(folder)


def on_the_device(strategy):
    """Makes one of Lightning's strategies for the CPU put everything on the simulated device."""
    strategy.parallel_devices = [torch.device(SIM)] * 2
    strategy.accelerator.setup_device = lambda device: None
    strategy.determine_ddp_device_ids = strategy._determine_ddp_device_ids = lambda: None


class WithFabric(Framework):
    def set_up(self):
        from lightning.fabric import Fabric

        self.fabric = Fabric(accelerator="cpu", devices=2, strategy=self.strategy)
        on_the_device(self.fabric.strategy)
        self.fabric.launch()
        self.model, self.wrapper = self.fabric.setup(self.module, self.optimizer)

    def save(self, folder):
        self.fabric.save(folder / "last.ckpt", {"mine": self.wrapper})

    def load(self, folder):
        self.fabric.load(folder / "last.ckpt", state={"mine": self.wrapper})


class WithLightning(Framework):
    """Only ``fit`` resumes, so each call is a fit that stops before its first batch."""

    def set_up(self):
        import lightning.pytorch as pl

        class Module(pl.LightningModule):
            def configure_optimizers(_):
                return self.optimizer

            def training_step(_, inputs):
                raise AssertionError("it has no batches")

            def forward(_, inputs):
                return self.module(inputs)

            def on_save_checkpoint(_, checkpoint):
                checkpoint["state_dict"] = {}  # so that only the optimizer's state is measured

        self.lightning_module = Module()
        self.lightning_module.net, self.lightning_module.strict_loading = self.module, False
        self.ddp = DistributedDataParallel(self.lightning_module)  # its buckets are not measured

    def fit(self, path=None):
        from tests.lightning_jobs import batches, make_trainer

        self.trainer = make_trainer(self.strategy, epochs=0)
        on_the_device(self.trainer.strategy)
        self.trainer.strategy._setup_model = lambda module: self.ddp
        self.trainer.strategy.teardown = lambda: None  # which moves everything to the CPU
        self.trainer.fit(self.lightning_module, batches(), ckpt_path=path)

    @property
    def model(self):
        if not hasattr(self, "trainer"):
            self.fit()
        return self.ddp

    def save(self, folder):
        self.trainer.save_checkpoint(folder / "last.ckpt")

    def load(self, folder):
        self.fit(folder / "last.ckpt")


@pytest.mark.parametrize(
    "framework, way",
    [
        (WithAccelerate, "run"),
        pytest.param(WithAccelerate, "import", marks=slow),
        pytest.param(WithTrainer, "run", marks=slow),
        pytest.param(WithTrainer, "import", marks=slow),
        pytest.param(WithLightning, "run", marks=slow),
        pytest.param(WithLightning, "strategy", marks=slow),
        pytest.param(WithFabric, "run", marks=slow),
        pytest.param(WithFabric, "strategy", marks=slow),
    ],
)
@ranks(2, backend=SIMULATED, timeout=200)
def test_no_rank_holds_the_whole_state(framework, way, tmp_path):
    """Memory is in units of the whole state. The plain optimizer shows that the measures work."""
    os.chdir(tmp_path)
    torch.set_default_device(None)
    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: freed tensors leave the process

    jobs = []  # so that none is freed during a measurement

    def save_and_resume(cls, way):
        (folder := tmp_path / way).mkdir(exist_ok=True)
        jobs.append(job := framework(cls, way))
        train(job.model, job.optimizer)
        with measured() as saving:
            job.save(folder)
            dist.barrier()
        jobs.append(job := framework(cls, way))
        with measured() as loading:
            job.load(folder)
        size = 2 * sum(param.nbytes for param in job.module.parameters())
        saving, loading = ({key: n / size for key, n in m.items()} for m in (saving, loading))
        print(way, "saving", saving, "loading", loading)
        assert not any(b"zero1_optim" in path.read_bytes() for path in folder.iterdir())
        return saving, loading, [train(job.model, job.optimizer), job.optimizer.state_dict()]

    _, loading, expected = save_and_resume(torch.optim.AdamW, "plain")
    assert loading["device"] > 0.95
    assert loading["host"] > 0.8 or framework in (WithAccelerate, WithTrainer)
    if way == "run":
        watcher.start({"bucket_cap_mb": 0.25})  # connecting takes a bucket's memory
    else:
        __import__(f"zero1_optim.{'frameworks' if way == 'import' else 'lightning'}")
    cls = ShardedAdamW if way == "import" else torch.optim.AdamW
    saving, loading, actual = save_and_resume(cls, way)
    assert_same(actual, expected)
    dist.barrier()
    assert saving["device"] < 0.1 and (saving["host"] < 0.2 or rank() == 0)
    assert loading["device"] < 0.55 and loading["host"] < 0.6


@cpu_only
@slow
@ranks(1, timeout=120)
def test_nothing_that_is_kept_stays_mapped(tmp_path):
    from lightning.fabric import Fabric

    optimizer = torch.optim.AdamW((model := mlp()).parameters(), lr=torch.tensor(0.1))
    train(model, optimizer)
    fabric, path, plain_load = Fabric(accelerator="cpu"), tmp_path / "last.ckpt", torch.load
    fabric.save(path, {"optimizer": optimizer, "best": torch.ones(9)})
    resume.install()
    given = []
    optimizer.register_load_state_dict_pre_hook(
        lambda _, saved: given.append(file_behind(saved["state"][0]["exp_avg"]))
    )
    rest = fabric.load(path, {"optimizer": optimizer})
    assert given == [path.name] and torch.load is plain_load
    kept = [value for entry in optimizer.state.values() for value in entry.values()]
    kept += [optimizer.param_groups[0]["lr"], rest["best"]]
    kept += [fabric.load(path)["optimizer"]["state"][0]["exp_avg"]]
    assert path.name not in map(file_behind, kept)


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


@slow
@launched
def test_accelerate_under_run():
    mock.patch("tests.test_frameworks.LocalPass").start()  # the first pass also connects
    expected = accelerate_loop(None, "plain")[0]
    watcher.start({})
    with only_the_writer_fetches():
        assert_same(accelerate_loop(None, "ours")[0], expected)
    with mapped("optimizer.bin"):
        assert_same(accelerate_loop(None, None, resume="ours")[0], expected)


@slow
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
@slow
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
