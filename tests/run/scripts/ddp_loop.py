import os

import record
import torch
import torch.distributed as dist


def main(rank=None):
    if rank is None:
        dist.init_process_group("gloo")
    else:
        store = dist.FileStore(f"{record.OUT}.store", 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    module = record.make_model()
    optimizer = torch.optim.AdamW(module.parameters(), lr=0.05, eps=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model = torch.nn.parallel.DistributedDataParallel(module)
    parts = [module, optimizer, scheduler]
    if record.RESUME:
        for part, state in zip(parts, torch.load(record.RESUME / "half.pt", weights_only=True)):
            part.load_state_dict(state)
    for step in range(3 if record.RESUME else 0, 6):
        model(record.DATA.view(6, 2, 2, 7)[step, dist.get_rank()]).square().mean().backward()
        record.note_norm(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05))
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step == 2 and dist.get_rank() == 0:
            torch.save([part.state_dict() for part in parts], record.OUT / "half.pt")
        record.note_step()
    record.finish(model, optimizer)


if __name__ == "__main__":
    if "RANK" in os.environ:
        main()
    else:
        torch.multiprocessing.spawn(main, nprocs=2)
