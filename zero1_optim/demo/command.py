"""The options of ``python -m zero1_optim demo``."""

import argparse
import os
from pathlib import Path

from ..comm.launch import read_launch, rendezvous_url
from ..flags import add_option_flags, given_flags, positive, read_options
from .compare import CHECKED_STEPS, Setup
from .job import Job
from .text import MAX_BYTES, read_text

SUMMARY = "train a small transformer with ShardedAdamW and with DDP plus AdamW, and compare"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 0 if the two runs agree, and 3 if they do not."
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help=f"train on this file's first {MAX_BYTES >> 20} MiB, in any encoding "
        "(default: the language reference that comes with Python)",
    )
    parser.add_argument(
        "--steps",
        type=positive,
        default=CHECKED_STEPS,
        metavar="N",
        help=f"steps to train; the runs are compared after at most {CHECKED_STEPS} "
        "(default: %(default)s)",
    )
    parser.add_argument(
        "--ranks",
        type=positive,
        metavar="N",
        help="local ranks to start when there is no launcher (default: 2)",
    )
    parser.add_argument(
        "--backend",
        choices=["gloo", "nccl"],
        help="gloo runs on the CPU (default: on GPUs where there are some)",
    )
    parser.add_argument(
        "--ddp", action="store_true", help="wrap the sharded run's model in DDP as well"
    )
    parser.add_argument(
        "--overlap-gather", action="store_true", help="gather weights during the next forward pass"
    )
    add_option_flags(parser, timeout=120)


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    try:
        text, options = read_text(args.text), read_options(given_flags(args))
        launch = read_launch(os.environ)
        if launch.size > 1:
            rendezvous_url(launch, os.environ)  # so that a missing address gets no traceback
    except OSError as error:
        parser.error(f"cannot read --text {args.text}: {error.strerror}")
    except ValueError as error:
        parser.error(str(error))

    timeout = options.pop("timeout")
    setup = Setup(options, args.ddp or args.grad_sync == "external", args.overlap_gather)
    job = Job(text, args.steps, args.backend, timeout, setup)
    if launch.launcher is None:
        return job.spawn(args.ranks or 2)
    if args.ranks not in (None, launch.size):
        parser.error(f"{launch.launcher.name} started {launch.size} ranks; leave out --ranks")
    return job.join()
