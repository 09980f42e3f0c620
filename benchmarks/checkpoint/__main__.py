"""Time and memory per rank of save_checkpoint and load_checkpoint, on CPU ranks.

python -m benchmarks.checkpoint
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.common.local import Figures, print_table, run_job
from benchmarks.common.model import (
    SHAPES,
    Shape,
    Transformer,
    build_model,
    make_batch,
    parameter_bytes,
)
from benchmarks.memory import PeakMeter, can_measure
from zero1_optim import ShardedAdamW, load_checkpoint, save_checkpoint

_CPU = torch.device("cpu")
_TOKENS = 16
_RESUME_RANKS = 4
_LEGEND = """\
Each figure is the worst rank's. MB: the growth of peak memory during the call, which for a load
includes the state that stays. cpu s: processor time, which unlike s does not depend on how many
ranks share a core or the disk. Files are read from the page cache if they fit in it.
background: until save_checkpoint(..., background=True) returns, and training can go on."""


def _build(shape: Shape) -> tuple[Transformer, ShardedAdamW]:
    model = build_model(shape)
    return model, ShardedAdamW(model.parameters(), lr=3e-4, fused=True)


def _train(shape: Shape, model: Transformer, optimizer: ShardedAdamW, steps: int) -> None:
    for step in range(steps):
        model(make_batch(shape, _TOKENS, step * dist.get_world_size() + dist.get_rank())).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def _measure(name: str, action: Callable[[], object]) -> Figures:
    dist.barrier()
    meter, wall, cpu = PeakMeter(_CPU), time.perf_counter(), time.process_time()
    action()
    return {
        f"{name} s": time.perf_counter() - wall,
        f"{name} cpu s": time.process_time() - cpu,
        f"{name} MB": meter.take() / 1e6,
    }


def _save(shape: Shape, path: Path) -> Figures:
    model, optimizer = _build(shape)
    _train(shape, model, optimizer, 1)
    figures = _measure("save", lambda: save_checkpoint(path, model, optimizer))
    state = sum(
        value.nbytes for part in optimizer.local_state().values() for value in part.values()
    )
    written = sum(file.stat().st_size for file in path.glob(f"data-*/*-{dist.get_rank()}/*"))
    futures = []
    figures |= _measure(
        "background",
        lambda: futures.append(save_checkpoint(path, model, optimizer, background=True)),
    )
    del figures["background cpu s"]
    futures[0].result()
    return {"state MB": state / 1e6, "written MB": written / 1e6} | figures


def _load(shape: Shape, path: Path) -> Figures:
    model, optimizer = _build(shape)
    return _measure("load", lambda: load_checkpoint(path, model, optimizer))


def _resume(shape: Shape, path: Path) -> Figures:
    meter = PeakMeter(_CPU)
    model, optimizer = _build(shape)
    peaks = {"build": meter.take()}
    if any(path.iterdir()):
        load_checkpoint(path, model, optimizer)
    peaks["load"] = meter.take()
    _train(shape, model, optimizer, 3)
    peaks["3 steps"] = meter.take()
    if any(path.iterdir()):
        load_checkpoint(path, model, optimizer)
    peaks["load again"] = meter.take()
    save_checkpoint(path, model, optimizer)
    peaks["save"] = meter.take()
    return {phase: peak / parameter_bytes(model) for phase, peak in peaks.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=SHAPES, default="273m", help="for the scaling table")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--resume-model", choices=SHAPES, default="27m", help="for the peak table")
    parser.add_argument("--folder", help="where to write; default: the temporary folder")
    options = parser.parse_args()
    if not can_measure("cpu"):
        sys.exit("peak memory is read through glibc and /proc; run this on Linux")

    shape, rows = SHAPES[options.model], {}
    for size in options.ranks:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            rows[size] = run_job(size, partial(_save, shape, Path(folder)))
            rows[size] |= run_job(size, partial(_load, shape, Path(folder)))
    model_mb = parameter_bytes(build_model(shape, "meta")) / 1e6
    print_table(f"{options.model} ({model_mb:.0f} MB), fused AdamW", "ranks", rows)
    print(f"{_LEGEND}\n")

    shape, rows = SHAPES[options.resume_model], {}
    for size in (_RESUME_RANKS, 1, 0):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            if size:
                run_job(size, partial(_save, shape, Path(folder)))
            rows[size] = run_job(_RESUME_RANKS, partial(_resume, shape, Path(folder)))
    title = (
        f"{options.resume_model} resumed on {_RESUME_RANKS} ranks: growth of the worst rank's peak "
        "memory in model sizes, from before the model is built (saved by 0: a fresh start)"
    )
    print_table(title, "saved by", rows)


if __name__ == "__main__":
    main()
