"""Runs one case: interleaved timing rounds, then the memory pass."""

from contextlib import ExitStack, nullcontext

from tqdm import tqdm

from benchmarks.common.model import SHAPES, build_model, parameter_bytes
from benchmarks.speed.race.cases import CaseSetup
from benchmarks.speed.race.jobs import Launcher
from benchmarks.speed.race.link import slow_link
from benchmarks.speed.race.rank import Rank
from benchmarks.speed.race.results import Entry, Result


def measure(launcher: Launcher, setup: CaseSetup, *, memory: bool, progress: bool) -> Result:
    case = setup.case
    model_bytes = parameter_bytes(build_model(SHAPES[case.model], "meta"))
    result = Result(case, setup.device.type, model_bytes, {n: Entry() for n in case.contenders})
    timed = list(case.contenders) if case.rounds else []
    weighed = result.learners() if memory else []
    with (
        slow_link(case.link_mbit) if case.link_mbit else nullcontext() as link_pid,
        tqdm(
            desc=case.name,
            total=len(timed) * (1 + case.rounds) + len(weighed),
            leave=False,
            disable=None if progress else True,
        ) as bar,
    ):
        with ExitStack() as stack:
            jobs = {}
            for name in timed:
                jobs[name] = stack.enter_context(launcher.job(name, setup, link_pid))
                result.entries[name].add_losses("timing", jobs[name].ask(Rank.start))
                bar.update()
            for number in range(case.rounds):
                # The order turns, so that a drift in the machine's speed favours nobody.
                first = number * len(timed) // case.rounds
                for name in timed[first:] + timed[:first]:
                    result.entries[name].add_round(jobs[name].ask(Rank.time_round))
                    bar.update()
        for name in weighed:
            with launcher.job(name, setup, link_pid) as job:
                result.entries[name].add_memory(job.ask(Rank.measure_memory), model_bytes)
            bar.update()
    return result
