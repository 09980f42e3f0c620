"""A job in which rank 1 ends in a chosen way: ``python -m tests.exiting LAUNCHER ENDING``."""

import os
import signal
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from zero1_optim import ShardedAdamW

SIZE = 2


def work(rank, ending, rendezvous):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=SIZE)
    model = torch.nn.Linear(8, 8)
    optimizer = ShardedAdamW(model.parameters())
    loader = torch.utils.data.DataLoader(
        torch.ones(6, 8), num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    )
    for step, x in enumerate(loader):
        model(x).sum().backward()
        optimizer.step()
        if (rank, step) == (1, 2):
            if ending == "raise":
                raise ValueError("the first error")
            if ending.startswith("exit"):
                sys.exit(1)
            if ending == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if ending == "interrupt":
                os.killpg(0, signal.SIGINT)  # as a terminal does
                time.sleep(60)
        if ending == "exit-at-barrier":
            dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        print("saved step", int(optimizer.state_dict()["state"][0]["step"]), flush=True)


if __name__ == "__main__":
    launcher, ending = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    if launcher == "torchrun":
        work(int(os.environ["RANK"]), ending, "env://")
    else:
        with tempfile.TemporaryDirectory() as folder:
            mp.start_processes(
                work, (ending, f"file://{folder}/store"), SIZE, start_method=launcher
            )
