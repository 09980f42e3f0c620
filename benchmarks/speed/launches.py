"""What a steady step costs on an accelerator, in counts, beside DDP, torch ZeRO and FSDP2.

python -m benchmarks.speed.launches

It runs on the simulated device, whose counts are exact and which says nothing of time. On real
GPUs, benchmarks.speed.race measures time and memory.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch

from benchmarks.common.contenders import CONTENDERS
from benchmarks.common.local import Figures, print_table, run_job, wants_tiny
from benchmarks.common.simulated import ROWS, steady_step
from tests import simdevice
from zero1_optim.comm.link import Link


def _host_cost(name: str, model: str, **options: Any) -> Figures:
    step, _ = steady_step(name, model, **options)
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


def main() -> None:
    model = "tiny" if wants_tiny(__doc__) else "8m"
    simdevice.build()

    def cost(name: str, **options: Any) -> Figures:
        return run_job(2, partial(_host_cost, name, model, **options), simulated=True)

    rows = {CONTENDERS[name].label: cost(name) for name in ROWS}
    rows["DDP taken over, bf16 with masters"] = cost("ours-takeover", master_dtype=torch.float32)
    print_table(f"Simulated: 2 ranks, {model} model, fused AdamW, clipping", "a step of", rows)


if __name__ == "__main__":
    main()
