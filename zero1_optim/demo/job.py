"""Gets the demo its ranks: joins the launcher's job, or starts local processes."""

import os
import sys
import tempfile
import time
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from ..world import init_distributed
from .compare import Setup, compare

_DISAGREEMENT = 3  # an exit status apart from Python's for a crash (1) and for bad usage (2)
_LOOPBACK = {"linux": "lo", "darwin": "lo0"}


@dataclass(frozen=True)
class Job:
    """One run of the demo. Both ways to run it return an exit status."""

    text: bytes
    steps: int
    backend: str | None
    timeout: timedelta
    setup: Setup = field(default_factory=Setup)

    def join(self) -> int:
        """Runs as one rank of the job that a launcher started."""
        torch.set_num_threads(1)  # the model is too small for more, and ranks share the cores
        world = init_distributed(self.backend, self.timeout)
        agree = compare(world, self.text, self.steps, self.setup)
        # torch 2.6 destroys a group with the GIL held, and deadlocks if gloo's thread still needs
        # it to free the last collective's tensors. Nothing tells when that thread is done.
        time.sleep(0.2)
        dist.destroy_process_group()
        return 0 if agree else _DISAGREEMENT

    def spawn(self, size: int) -> int:
        """Starts ``size`` ranks on this machine, and waits for them."""
        with tempfile.TemporaryDirectory() as folder:
            try:
                mp.spawn(self._run_local_rank, (size, Path(folder, "store")), nprocs=size)
            except mp.ProcessExitedException as error:
                if error.exit_code != _DISAGREEMENT:
                    raise
                return _DISAGREEMENT
        return 0

    def _run_local_rank(self, rank: int, size: int, store: Path) -> None:
        os.environ["LOCAL_RANK"] = str(rank)
        if sys.platform in _LOOPBACK:  # a laptop's own host name often does not resolve
            os.environ.setdefault("GLOO_SOCKET_IFNAME", _LOOPBACK[sys.platform])
        dist.init_process_group(
            self.backend or _local_backend(size),
            store=dist.FileStore(str(store), size),
            rank=rank,
            world_size=size,
            timeout=self.timeout,
        )
        sys.exit(self.join())


def _local_backend(size: int) -> str:
    gpus = torch.cuda.device_count()
    if gpus >= size and dist.is_nccl_available():
        return "nccl"
    return "cpu:gloo,cuda:gloo" if gpus else "gloo"  # NCCL refuses two ranks on one GPU
