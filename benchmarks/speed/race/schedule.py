"""Decides what can run here, given the options, the launcher and the installed packages."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

import torch

from benchmarks.common.contenders import CONTENDERS
from benchmarks.speed.race.cases import CASES, DEFAULT_CASES, Case
from benchmarks.speed.race.jobs import launcher_size


def schedule(options: argparse.Namespace, note: Callable[[str], None]) -> list[Case]:
    """The cases to run, with the options applied. Whatever is left out gets a note."""
    chosen = [CASES[name] for name in options.cases] if options.cases else DEFAULT_CASES
    cases: list[Case] = []
    for case in chosen:
        case = _adapt(case, options, note)
        if reason := _obstacle(case, options, cases):
            note(f"skipped case {case.name}: {reason}")
        else:
            cases.append(case)
    return cases


def _adapt(case: Case, options: argparse.Namespace, note: Callable[[str], None]) -> Case:
    ranks = 1 if case.ranks == 1 else launcher_size() or options.ranks or case.ranks
    rounds = case.rounds and (options.rounds or case.rounds)
    wanted = options.contenders or case.contenders
    names = []
    for name, contender in CONTENDERS.items():  # peers come first, so one is the reference
        if name not in wanted:
            continue
        if contender.package and not find_spec(contender.package):
            note(f"skipped {name}: it is not installed; run pip install -e '.[peers]'")
        elif name == "plain" and ranks > 1:
            note("skipped plain on several ranks: it shares no gradients; use ddp there")
        elif rounds or contender.kind != "floor":
            names.append(name)
    return replace(
        case,
        ranks=ranks,
        rounds=rounds,
        steps=options.steps or case.steps,
        model=options.model or case.model,
        tokens=options.tokens or case.tokens,
        contenders=tuple(names),
    )


def _obstacle(case: Case, options: argparse.Namespace, earlier: list[Case]) -> str | None:
    launched, on_gpu = launcher_size(), options.device == "cuda"
    if not case.contenders:
        return "none of the chosen contenders can run it"
    if not case.rounds and not options.memory:
        return "it measures memory only, and the memory pass is off"
    if launched and case.ranks != launched:
        return "it needs a single process; run it without torchrun"
    if case.link_mbit and (launched or on_gpu):
        return "the slow link joins local CPU ranks; run it without torchrun, with --device cpu"
    if on_gpu and not launched and case.ranks > (gpus := torch.cuda.device_count()):
        return f"it needs {case.ranks} GPUs and there are {gpus}; use --ranks or --device cpu"
    for other in earlier:
        if other.describe() == case.describe() and other.contenders == case.contenders:
            return f"here it is the same as {other.name}"
    return None
