"""What one rank does: train on the dry device until the steps repeat, and keep the last two."""

from datetime import timedelta

import torch
import torch.distributed as dist

from benchmarks.dryrun.cells import Cell
from benchmarks.dryrun.contenders import Trainer
from benchmarks.dryrun.handshakes import Handshakes
from benchmarks.dryrun.trace import STEP, Op, Recording, Trace, repeats
from tests import simdevice

_MOST_TRIES = 5  # steps after the warm-up in which to find one that repeats the one before
_KEPT: list[Trainer] = []  # the process ends without tearing anything down, which saves time


def record(cell: Cell, rank: int, store: dist.Store, timeout: timedelta) -> Recording | None:
    sim = simdevice.load()
    sim.start_dry_run()
    handshakes = Handshakes(sim.mark)
    dist.init_process_group(
        simdevice.BACKEND, store=store, rank=rank, world_size=cell.ranks, timeout=timeout
    )
    trainer = Trainer(cell.case, cell.contender)
    _KEPT.append(trainer)
    if cell.quick:
        if rank:
            return None
        handshakes.alone = True
        sim.skip_collectives()
    last: Trace = []
    startup_peak = 0
    for steps in range(1, cell.warm_up + _MOST_TRIES + 1):
        startup_peak = max(startup_peak, simdevice.counts()["peak"])
        sim.reset()
        sim.take_trace()
        sim.mark(STEP)
        trainer.step(sim.mark)
        if steps < cell.warm_up:
            continue
        before, last = last, simdevice.take_trace()
        # Had the step before left less under way than this one, the rest would go uncharged.
        steady = repeats(before, last)
        if before and not cell.quick:
            steady = _on_all_ranks(steady)
        if steady:
            break
    trace = [*handshakes.resolve(before + last), tuple(Op("mark", name=STEP))]
    peak = simdevice.counts()["peak"]
    return Recording(trace, trainer.parameters, peak, startup_peak, steps, steady)


def _on_all_ranks(holds: bool) -> bool:
    answer = torch.tensor(int(holds))
    dist.all_reduce(answer, dist.ReduceOp.MIN)
    return bool(answer)
