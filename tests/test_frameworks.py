"""Accelerate, the Transformers Trainer and Lightning, each against the plain optimizer.

The frameworks are imported inside the jobs, so that a rank pays only for the one that it uses.
"""

import copy
import functools
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from tests.accumulation import LocalPass
from tests.harness import ranks, run
from tests.reference import (
    ADAMW,
    SGD,
    TINY_BUCKETS,
    assert_replicated,
    assert_same,
    compare,
    mlp,
    rank,
    train,
)
from tests.test_docs import ROOT, examples
from zero1_optim import ShardedAdamW, ShardedOptimizer, sharded

# For each grad_sync that is tested, who must then do the averaging.
MODES = {
    "external": "external",
    "reduce_scatter": "reduce_scatter, in place of DistributedDataParallel",
}


def make_optimizer(mode, params, cls, **kw):
    """The plain optimizer if ``mode`` is None."""
    if mode is None:
        return cls(params, **kw)
    return ShardedOptimizer(cls, params, grad_sync=mode, bucket_cap_mb=TINY_BUCKETS, **kw)


def assert_mode(optimizer, mode):
    while hasattr(optimizer, "optimizer"):  # the framework's wrappers
        optimizer = optimizer.optimizer
    if mode is not None:
        assert f"grad_sync: {MODES[mode]}" in optimizer.summary()


def launched(body):
    """Runs a test on two ranks that have torchrun's variables, and no process group yet."""

    def on_rank(port, folder):
        number = os.environ["TEST_RANK"]
        os.environ.update(RANK=number, LOCAL_RANK=number, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), OMP_NUM_THREADS="1")
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT="0")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.chdir(folder)
        body()
        dist.barrier()

    def test(tmp_path):
        # Like torchrun, we host the store: a port that is only picked here may be gone by then.
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        run(2, functools.partial(on_rank, store.port, tmp_path), backend=None, timeout=280)

    return test


def accelerate_loop(mode, folder, resume=None, precision="no"):
    """Three epochs, with a save after the first. Each ends in an incomplete accumulation."""
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    torch.manual_seed(1 if resume else 0)
    model = mlp()
    optimizer = make_optimizer(mode, model.parameters(), **ADAMW())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=30)
    data = torch.randn(40, 7, generator=torch.Generator().manual_seed(0))
    AcceleratorState._reset_state()  # else the first precision holds for the whole process
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, mixed_precision=precision)
    model, optimizer, loader, scheduler = accelerator.prepare(
        model, optimizer, DataLoader(data, batch_size=4), scheduler
    )
    assert isinstance(model, DistributedDataParallel)
    if resume:
        accelerator.load_state(resume)
    norms, local = [], []
    for epoch in range(1 if resume else 0, 3):
        for inputs in loader:
            with accelerator.accumulate(model):
                watch = LocalPass(model)
                accelerator.backward(model(inputs).square().mean())
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.05))
                else:
                    local.append(watch.gradients())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        if epoch == 0:
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()
    assert min(norms) > 0.05 and len(local) >= 4
    assert_mode(optimizer, mode)
    assert_replicated(model)
    return model.state_dict(), optimizer.state_dict(), norms[-6:], local[-4:]


@launched
def test_accelerate():
    # A sharded run goes first, so that its optimizer is older than the process group.
    results = {mode: accelerate_loop(mode, f"{mode}") for mode in [*reversed(MODES), None]}
    expected = results.pop(None)
    for mode, actual in results.items():
        assert_same(actual, expected)
        assert_same(*(torch.load(f"{m}/optimizer.bin", weights_only=True) for m in (mode, None)))
        for reader, writer in ((mode, mode), (mode, None), (None, mode)):
            assert_same(accelerate_loop(reader, None, resume=f"{writer}"), expected)
    mixed = [accelerate_loop(mode, "mixed", precision="bf16") for mode in ("reduce_scatter", None)]
    assert_same(*mixed, tol=2e-4)


def tiny_gpt2(seed):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(seed)
    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def run_trainer(model, tokens, folder, given, resume=None, **arguments):
    """Returns the Trainer, and the gradient norm that it logged at each step."""
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        logging_steps=1,
        disable_tqdm=True,
        report_to=[],
        **arguments,
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = Trainer(model, arguments, train_dataset=data, **given)
    trainer.train(resume_from_checkpoint=resume)
    assert isinstance(trainer.model_wrapped, DistributedDataParallel)
    assert_replicated(model)
    return trainer, [log["grad_norm"] for log in trainer.state.log_history if "grad_norm" in log]


def trainer_run(way, mode, resume=None):
    """Six steps, with a save after the third."""
    from transformers import TrainerCallback

    class Watch(TrainerCallback):
        def on_step_begin(self, *args, **kw):
            self.watch = LocalPass(model)

        def on_substep_end(self, *args, **kw):
            local.append(self.watch.gradients())

    local = []
    model = tiny_gpt2(1 if resume else 0)
    if way == "optimizers":
        optimizer = make_optimizer(mode, model.parameters(), **SGD())
        given = (optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8))
    else:
        cls, kw = torch.optim.AdamW, {"lr": 0.05, "eps": 0.1}
        given = (cls, kw) if mode is None else (sharded(cls), kw | {"grad_sync": mode})
    tokens = torch.randint(50, (32, 8), generator=torch.Generator().manual_seed(0))
    trainer, norms = run_trainer(
        model,
        tokens,
        "resumed" if resume else f"{way}-{mode}",
        {way: given, "callbacks": [Watch()]},
        resume and f"{way}-{resume}/checkpoint-3",
        max_steps=6,
        save_steps=3,
        warmup_steps=2,
        weight_decay=0.1,
        max_grad_norm=0.3,
    )
    assert len(norms) == 6 and min(norms) > 0.3 and len(local) == (3 if resume else 6)
    assert_mode(trainer.optimizer, mode)
    return model.state_dict(), trainer.optimizer.state_dict(), norms, local[-3:]


@launched
def test_transformers_trainer():
    for way in ("optimizers", "optimizer_cls_and_kwargs"):
        # A sharded run goes first, so that its optimizer is older than the process group.
        results = {mode: trainer_run(way, mode) for mode in [*reversed(MODES), None]}
        expected = results.pop(None)
        for mode, actual in results.items():
            assert_same(actual, expected)
            assert_same(trainer_run(way, mode, resume=mode), expected)
        assert_same(trainer_run(way, None, resume="reduce_scatter"), expected)
        assert_same(trainer_run(way, "reduce_scatter", resume="None"), expected)


@launched
def test_no_rank_runs_ahead_of_a_save():
    """On a GPU it might block where it cannot serve its part. See engine/framework_saves.py."""
    from transformers import TrainerCallback

    class Look(TrainerCallback):
        def on_save(self, args, state, control, **kw):
            seen.append(os.path.exists(f"out/checkpoint-{state.global_step}/optimizer.pt"))

    seen, model = [], tiny_gpt2(0)
    optimizer = ShardedOptimizer(torch.optim.AdamW, model.parameters())
    optimizer.register_state_dict_pre_hook(lambda _: time.sleep(0.7 * (dist.get_rank() == 0)))
    given = {"optimizers": (optimizer, None), "callbacks": [Look()]}
    tokens = torch.randint(50, (8, 8), generator=torch.Generator().manual_seed(0))
    trainer, _ = run_trainer(model, tokens, "out", given, max_steps=2, save_steps=1)
    assert seen == [True, True]
    trainer.accelerator.save_state("all")
    assert os.path.exists("all/optimizer.bin")
    if dist.get_rank() == 0:  # as diffusers' examples do
        trainer.accelerator.save_state("alone")
    dist.monitored_barrier()  # a wait that we cannot see
    assert os.path.exists("alone/optimizer.bin")


@pytest.mark.slow
@launched
def test_fine_tuning_distilgpt2():
    """Downloads the model."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    text = "Each rank keeps one shard of the state, and all ranks end with the same weights. " * 40
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    tokens = tokens[0, :512].view(32, 16)
    results = []
    for cls, options in ((torch.optim.AdamW, {}), (ShardedAdamW, {"grad_sync": "reduce_scatter"})):
        model = AutoModelForCausalLM.from_pretrained(name)
        given = {"optimizer_cls_and_kwargs": (cls, {"lr": 1e-3, "eps": 1e-3, **options})}
        trainer, norms = run_trainer(model, tokens, "out", given, max_steps=4, save_strategy="no")
        assert_mode(trainer.optimizer, options.get("grad_sync"))
        losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
        assert losses[-1] < 0.9 * losses[0]
        results.append((model.state_dict(), losses, norms))
        del trainer
    assert_same(results[1], results[0], tol=1e-5)


@ranks(2, timeout=120)
def test_lightning_with_a_sharded_optimizer(tmp_path):
    from lightning.pytorch.callbacks import LambdaCallback

    from tests.lightning_jobs import CLIPPED, Accumulating, assert_same_fit, fit

    def fit_with(mode, **options):
        check = LambdaCallback(on_train_end=lambda t, _: assert_mode(t.optimizers[0], mode))
        make_module = functools.partial(Accumulating, functools.partial(make_optimizer, mode))
        return fit("ddp", make_module, callbacks=check, **CLIPPED, **options)

    expected = fit_with(None)
    for mode in MODES:
        assert_same_fit(fit_with(mode), expected)
        path = tmp_path / f"{mode}.ckpt"
        fit_with(mode, epochs=1).save_checkpoint(path)
        for reader in (mode, None):
            assert_same_fit(fit_with(reader, resume=path), expected)


class Tied(nn.Module):
    """Has a weight under two names, and a buffer."""

    def __init__(self):
        super().__init__()
        self.body, self.left, self.right = mlp(), nn.Linear(3, 3), nn.Linear(3, 3)
        self.right.weight = self.left.weight
        self.register_buffer("gain", torch.full([3], 2.0))

    def forward(self, inputs):
        return self.right(self.left(self.body(inputs))) * self.gain


def model_files(model, folder):
    from accelerate import Accelerator
    from safetensors.torch import save_file, save_model

    folder.mkdir()
    torch.save(model.state_dict(), folder / "state_dict.pt")
    torch.save(model.body[0].bias, folder / "bias.pt")
    torch.save(model.body, folder / "module.pt")
    save_file(model.body.state_dict(), folder / "file.safetensors")
    save_model(model, folder / "tied.safetensors")
    accelerator = Accelerator(cpu=True)
    accelerator.save_model(model, folder / "accelerate")
    accelerator.save_model(model, folder / "pickled", safe_serialization=False)
    accelerator.save_model(model, folder / "split", max_shard_size="2KB")
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


@ranks(2, timeout=120)
def test_model_files_are_those_of_an_unsharded_model(tmp_path):
    for partition in ("elements", "tensors"):
        job = compare(train, Tied, partition=partition)
        # A model that no optimizer has touched, with the very same values.
        plain = Tied()
        plain.load_state_dict(copy.deepcopy(job.module.state_dict()))
        actual = model_files(job.module, tmp_path / f"{partition}-sharded-{rank()}")
        expected = model_files(plain, tmp_path / f"{partition}-plain-{rank()}")
        assert actual.keys() == expected.keys() and len(expected) > 9
        assert [name for name in expected if actual[name] != expected[name]] == []


@launched
def test_the_recipes_in_the_docs_run():
    blocks = examples(ROOT / "docs" / "frameworks.rst")
    assert blocks
    namespace = {"__name__": "__main__"}
    for block in blocks:
        exec(block, namespace)
