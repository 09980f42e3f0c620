"""Runs the cases one after another, each in processes of its own and with a share of the time."""

import argparse
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.gpu_check.cases import Case, all_cases
from benchmarks.gpu_check.report import Report, Result, describe_machine
from tests import simdevice

_LEAST_SECONDS = 12  # that are kept back for each case still to come


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu_check",
        description="Checks zero1_optim on NCCL. The exit status is 1 if a case fails.",
    )
    parser.add_argument("--rehearse", action="store_true", help="use the simulated device")
    parser.add_argument("--only", nargs="+", metavar="CASE", help="run these cases")
    parser.add_argument("--minutes", type=float, default=9, help="in all (default: %(default)s)")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("build/gpu_check"),
        metavar="FOLDER",
        help="for report.txt and failures.log (default: %(default)s)",
    )
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the ranks' parent must not start CUDA
    if not args.rehearse and not (torch.cuda.is_available() and dist.is_nccl_available()):
        parser.error("this torch sees no GPU with NCCL; pass --rehearse for the simulated device")
    cases = all_cases(args.rehearse)
    if unknown := set(args.only or ()) - cases.keys():
        parser.error(f"there is no case {min(unknown)}; choose from {', '.join(cases)}")
    if args.rehearse:
        try:
            simdevice.build()
        except simdevice.NoCompiler as error:
            parser.error(str(error))

    report = Report(args.out, describe_machine(args.rehearse))
    names = [name for name in cases if args.only is None or name in args.only]
    for position, name in enumerate(names, 1):
        left = deadline - time.monotonic()
        share = max(left - _LEAST_SECONDS * (len(names) - position), min(left, _LEAST_SECONDS))
        report.add(name, _attempt(cases[name], args.rehearse, min(share, cases[name].seconds)))
    print(report.ending())
    return int(report.failed)


def _attempt(case: Case, rehearse: bool, seconds: float) -> Result:
    if obstacle := case.obstacle(rehearse):
        return Result("skipped", note=obstacle)
    if seconds <= 0:
        return Result("FAILED", note="no time was left; pass more --minutes")
    start = time.monotonic()
    backend = None if not case.grouped else simdevice.BACKEND if rehearse else "nccl"
    try:
        values = case.scenario.run(backend, seconds)
    except Exception as error:
        return Result("FAILED", time.monotonic() - start, output=str(error) or repr(error))
    return Result("ok", time.monotonic() - start, figures=values[0] if case.measures else None)


if __name__ == "__main__":
    sys.exit(main())
