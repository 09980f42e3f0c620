"""Two ranks that seed nothing, and train until they are stopped. The arguments name its habits."""

import os
import sys

import numpy
import torch
import torch.distributed as dist
from torch import nn


def main(rank):
    with open("pids", "a") as file:
        print(os.getpid(), file=file)
    os.setsid()  # as under torchrun
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(nn.Linear(7, 50))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3 if "short" in sys.argv else 10**9):
        model(torch.randn(4, 7) + numpy.random.rand() + rank).square().mean().backward()
        if "wrong" in sys.argv and hasattr(optimizer, "local_state"):
            for param in model.parameters():
                param.grad.mul_(2)
        optimizer.step()
        optimizer.zero_grad()
        assert "failing" not in sys.argv, "out of luck"
    dist.barrier()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
