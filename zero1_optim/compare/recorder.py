"""Inside a rank: records each optimizer step, and holds the rank after the last.

Whole weights would not fit on disk for every step of a large model. So a record has the norm of
each gradient, and the same 256 elements of each tensor in every run. Taking it waits for the
device; that time is left out of the step's.
"""

import functools
import itertools
import math
import os
import resource
import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .. import _torch
from ..flags import DTYPES
from ..layout.dtensors import locals_of
from ..layout.parameters import listed
from ..optimizer import ShardedOptimizer
from ..run.report import class_name
from .records import Step

PLAIN, SHARDED, NUDGED = "plain", "sharded", "nudged"
_SAMPLES = 256  # of each tensor


@dataclass
class _Progress:
    name: str
    steps: int = 0
    began: float | None = None  # its last step, on a clock that stands during the recording


class Recorder:
    """When NUDGED it changes the last bit of the gradients, as another order of sums would."""

    def __init__(
        self, mode: str, folder: str, steps: int, parent: int, reduce_dtype: str | None
    ) -> None:
        self.shards, self._nudges = mode == SHARDED, mode == NUDGED
        self._folder, self._steps, self._parent = Path(folder), steps, parent
        self._least_epsilon = torch.finfo(DTYPES[reduce_dtype or "fp32"]).eps
        self._progress: weakref.WeakKeyDictionary[Optimizer, _Progress]
        self._progress = weakref.WeakKeyDictionary()
        self._optimizers, self._records = itertools.count(1), itertools.count()
        self._clipped: list[Tensor] = []
        self._unfinished: Callable[[], None] | None = None  # writes the last step's record
        self._spent = 0.0  # on recording
        self._watch_clipping()

    def _watch_clipping(self) -> None:
        """Clipping would hide gradients of the wrong scale."""
        plain_clip = torch.nn.utils.clip_grad_norm_

        @functools.wraps(plain_clip)
        def clip_grad_norm_(*args: Any, **kw: Any) -> Tensor:
            norm = plain_clip(*args, **kw)
            self._clipped.append(locals_of([norm])[0].detach().clone())
            return norm

        torch.nn.utils.clip_grad_norm_ = torch.nn.utils.clip_grad.clip_grad_norm_ = clip_grad_norm_

    @_torch.compiler.never_compile
    def step(self, optimizer: Optimizer, step: Callable[..., Any], args: Any, kw: Any) -> Any:
        if isinstance(optimizer, ShardedOptimizer) and not self.shards:
            raise SystemExit(
                f"zero1_optim: the script shards its {class_name(optimizer)} itself, so there is "
                "no plain run to compare with; give compare the script with a plain optimizer"
            )
        params = listed(optimizer.param_groups)
        if optimizer not in self._progress:
            name = f"{next(self._optimizers)} {class_name(optimizer)}"
            self._progress[optimizer] = _Progress(name)
        progress, norms, times = self._progress[optimizer], [], []
        start = None if progress.steps else _sample(params)

        def look() -> None:
            """Reading the weights right after a step would end its overlap with the next pass."""
            began = _synchronized(params)
            times.append(began - self._spent)
            self._finish()
            norms.append(self._norms(params, vars(optimizer).get("grad_scale")))
            if self._nudges:
                self._nudge(params, progress.steps)
            self._spent += _synchronized(params) - began

        def looking(closure: Any) -> Any:
            def wrapped(*args: Any, **kw: Any) -> Any:
                loss = closure(*args, **kw)
                look()
                return loss

            return wrapped if callable(closure) else closure

        if not any(map(callable, [*args, *kw.values()])):
            look()
        result = step(*map(looking, args), **{name: looking(v) for name, v in kw.items()})
        if not norms:  # it has not called its closure
            look()
        last, progress.began = progress.began, times[0]
        seconds = None if last is None else times[0] - last
        progress.steps += 1
        self._unfinished = functools.partial(
            self._record, progress.name, progress.steps, params, torch.cat(norms), start, seconds
        )
        if progress.steps in (1, self._steps):
            self._finish()
        if progress.steps == self._steps:
            self._wait_to_be_ended()
        return result

    @torch.no_grad()
    def _norms(self, params: list[Tensor], scale: Tensor | None) -> Tensor:
        """A sharded gradient knows its norm. GradScaler leaves some optimizers a ``scale``."""
        grads = locals_of([param.grad for param in params if param.grad is not None])
        grads = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
        norms = _on_host(_torch.kernels.foreach_norm(grads) if grads else [])
        clipped, self._clipped = _on_host(self._clipped), []
        return torch.cat([norms / (1 if scale is None else float(scale)), clipped])

    @torch.no_grad()
    def _nudge(self, params: list[Tensor], seed: int) -> None:
        generator = torch.Generator("cpu").manual_seed(seed)
        for grad in locals_of([param.grad for param in params if param.grad is not None]):
            if not grad.is_sparse:
                shape, options = grad.shape, {"dtype": torch.int8, "device": "cpu"}
                signs = torch.randint(-1, 2, shape, generator=generator, **options)  # type: ignore[call-overload]
                grad.addcmul_(grad.clone(), signs.to(grad), value=self._epsilon([grad]))

    def _epsilon(self, tensors: list[Tensor]) -> float:
        dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
        return max([self._least_epsilon, *(torch.finfo(dtype).eps for dtype in dtypes)])

    def _finish(self) -> None:
        record, self._unfinished = self._unfinished, None
        if record is not None:
            record()

    def _record(
        self,
        name: str,
        number: int,
        params: list[Tensor],
        norms: Tensor,
        start: Tensor | None,
        seconds: float | None,
    ) -> None:
        ranked = dist.is_initialized()
        peak_bytes, memory = _peak(params)
        Step(
            rank=dist.get_rank() if ranked else 0,
            ranks=dist.get_world_size() if ranked else 1,
            optimizer=name,
            number=number,
            norms=norms,
            epsilon=self._epsilon(params),
            weights=_sample(params),
            start=start,
            seconds=seconds,
            peak_bytes=peak_bytes,
            memory=memory,
            store_file=_store_file() if ranked else None,
        ).write(self._folder, next(self._records))

    def _wait_to_be_ended(self) -> NoReturn:
        """An exit would run the script's handlers, which save, and its launcher would go on."""
        while psutil.pid_exists(self._parent):
            time.sleep(0.2)
        os._exit(1)


def _on_host(values: list[Tensor]) -> Tensor:
    return torch.tensor(list(map(float, values)), dtype=torch.float64, device="cpu")


@torch.no_grad()
def _sample(params: list[Tensor]) -> Tensor:
    generator, samples = torch.Generator("cpu").manual_seed(0), []
    for tensor in locals_of(params):
        values, count = tensor.detach().reshape(-1), tensor.numel()
        if count > _SAMPLES:
            places = torch.randint(count, [_SAMPLES], generator=generator, device="cpu")
            values = values[places.to(values.device)]
        samples.append(values.real.cpu().double() * math.sqrt(max(1, count / _SAMPLES)))
    return torch.cat(samples or [_on_host([])])


def _synchronized(params: list[Tensor]) -> float:
    """The time, once the devices have caught up."""
    for device in {param.device for param in params if not param.is_cpu}:
        torch.get_device_module(device).synchronize(device)
    return time.perf_counter()


def _peak(params: list[Tensor]) -> tuple[int, str]:
    for device in {param.device for param in params if not param.is_cpu}:
        if peak := getattr(torch.get_device_module(device), "max_memory_allocated", None):
            return peak(device), device.type
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit, "host"


def _store_file() -> str | None:
    assert dist.group.WORLD is not None
    store: Any = _torch.groups.group_store(dist.group.WORLD)
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return os.path.abspath(store.path) if type(store).__name__ == "FileStore" else None
