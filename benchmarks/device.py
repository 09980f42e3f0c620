"""What a steady step costs on an accelerator, in counts, beside DDP, torch ZeRO and FSDP2.

python -m benchmarks.device

It runs on the simulated device, whose counts are exact and which says nothing of time. On real
GPUs, benchmarks.race measures time and memory.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.cases import Case
from benchmarks.contenders import CONTENDERS
from benchmarks.local import Figures, print_table, run_job
from benchmarks.model import Shape, build_model, make_batch, parameter_bytes
from benchmarks.training import Setup
from tests import simdevice
from zero1_optim.comm.link import Link

_SHAPE = Shape(layers=25, width=160, heads=2, vocabulary=512)  # 301 tensors, 31 MB
_TOKENS = 4  # so that activations do not count
_SMALL_BUCKET_MB = 0.5
_ROWS = ("ddp", "torch-zero", "fsdp2", "ours", "ours-ddp", "ours-takeover")


def _prepare(
    name: str, masters: bool, bucket_mb: float | None, offload: bool = False
) -> tuple[Callable[[], Any], int]:
    """A contender's step after three that warm it up, and the model's size."""
    device = torch.device(simdevice.DEVICE, 0)
    case = Case("device", ranks=dist.get_world_size(), fused=True)
    model = build_model(_SHAPE).to(device, torch.bfloat16 if masters else torch.float32)
    model_bytes = parameter_bytes(model)
    setup = Setup(case, device, bucket_mb, torch.float32 if masters else None, offload)
    trainer = CONTENDERS[name].build(model, setup)
    step = partial(trainer.step, [make_batch(_SHAPE, _TOKENS, dist.get_rank()).to(device)])
    for _ in range(3):
        step()
    return step, model_bytes


def _host_cost(name: str, masters: bool = False) -> Figures:
    step, _ = _prepare(name, masters, None)
    simdevice.load().reset()
    step()
    counts = simdevice.counts()
    figures: Figures = {key: counts[key] for key in ("kernels", "syncs", "polls")}
    return figures | {"Python calls": _calls(step), "host exchanges": _exchanges(step)}


def _calls(step: Callable[[], Any]) -> int:
    """Calls of functions written in Python, on the training thread."""
    calls = 0

    def count(frame: FrameType, event: str, argument: Any) -> None:
        nonlocal calls
        calls += event == "call"

    with torch.autograd.set_multithreading_enabled(False):  # so that backward's hooks count
        sys.setprofile(count)
        step()
        sys.setprofile(None)
    return calls


def _exchanges(step: Callable[[], Any]) -> int:
    """On two ranks an exchange between the hosts is one post of a send and a receive."""
    posts, post = [], Link.post

    def counted(link: Link, tag: int, sends: Any = (), receives: Any = ()) -> Any:
        posts.append(bool(sends and receives))
        return post(link, tag, sends, receives)

    Link.post = counted
    step()
    Link.post = post
    return sum(posts)


def _peak(name: str, offload: bool = False) -> Figures:
    step, model_bytes = _prepare(name, False, _SMALL_BUCKET_MB, offload)
    simdevice.load().reset()
    step()
    counts = simdevice.counts()
    names = {"peak": "peak", "to host": "bytes_to_host", "to device": "bytes_to_device"}
    return {label: counts[key] / model_bytes for label, key in names.items()}


def main() -> None:
    simdevice.build()
    job = partial(run_job, simulated=True)
    costs = {CONTENDERS[name].label: job(2, partial(_host_cost, name)) for name in _ROWS}
    costs["DDP taken over, bf16 with masters"] = job(2, partial(_host_cost, _ROWS[-1], True))
    print_table("Simulated: 2 ranks, 301 tensors, fused AdamW, clipping", "a step of", costs)
    peaks = {CONTENDERS[name].label: job(4, partial(_peak, name)) for name in _ROWS}
    peaks["DDP taken over, offload"] = job(4, partial(_peak, _ROWS[-1], True))
    peaks["one process, plain AdamW"] = job(1, partial(_peak, "plain"))
    peaks["one process, offload"] = job(1, partial(_peak, "ours", True))
    title = f"Simulated, in model sizes: 4 ranks, buckets of {_SMALL_BUCKET_MB} MiB"
    print_table(title, "a step of", peaks)


if __name__ == "__main__":
    main()
