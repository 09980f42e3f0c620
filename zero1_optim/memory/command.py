"""The options of ``python -m zero1_optim estimate``."""

import argparse
import functools
from typing import Any

import torch

from ..flags import DTYPES
from .count import parse_count
from .estimate import estimate_memory

SUMMARY = "show the memory that each rank will need, activations apart"

_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "adamw": {"base_cls": torch.optim.AdamW},
    "adam": {"base_cls": torch.optim.Adam},
    "sgd": {"base_cls": torch.optim.SGD},
    "sgd-momentum": {"base_cls": torch.optim.SGD, "momentum": 0.9},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "For other optimizers, or a real model's shapes, call estimate_memory()."
    add = parser.add_argument
    add("--params", required=True, metavar="COUNT", help="such as 7.5B, 7.5e9, 125m or 1,300,000")
    add("--world-size", required=True, type=int, metavar="N", help="the number of ranks")
    add_dtype = functools.partial(add, type=str.lower, choices=DTYPES, metavar="DTYPE")
    add_dtype("--dtype", default="fp32", help="of the parameters: fp32 (default), bf16 or fp16")
    add_dtype("--master-dtype", help="fp32 keeps master weights for bf16 or fp16 parameters")
    add_dtype("--reduce-dtype", help="in which gradients travel (default: their own)")
    add("--optimizer", type=str.lower, choices=_OPTIMIZERS, default="adamw", help="default: adamw")
    add(
        "--grad-sync",
        choices=["reduce_scatter", "all_reduce", "external"],
        default="reduce_scatter",
        help="default: reduce_scatter",
    )
    add(
        "--bucket-cap-mb", type=float, metavar="MIB", help="default: 25 to 256, by the model's size"
    )
    add("--offload-state", action="store_true", help="keep the state in host memory")
    add("--weight-averages", type=int, default=0, metavar="N", help="so many EMAs (default: 0)")
    add("--shard-size", type=int, metavar="N", help="shard within so many ranks (default: all)")


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    try:
        count = parse_count(args.params)
        estimate = estimate_memory(
            count,
            world_size=args.world_size,
            dtype=DTYPES[args.dtype],
            grad_sync=args.grad_sync,
            bucket_cap_mb=args.bucket_cap_mb,
            master_dtype=DTYPES.get(args.master_dtype),
            reduce_dtype=DTYPES.get(args.reduce_dtype),
            offload_state=args.offload_state,
            shard_size=args.shard_size,
            weight_averages=args.weight_averages,
            **_OPTIMIZERS[args.optimizer],
        )
    except ValueError as error:
        parser.error(str(error))
    masters = f" with {args.master_dtype} masters" if args.master_dtype else ""
    hybrid = f", shard size {args.shard_size:,}" if args.shard_size else ""
    print(
        f"{count:,} {args.dtype} parameters{masters}, {args.optimizer}, {args.grad_sync}, "
        f"world size {args.world_size:,}{hybrid}\n\n{estimate}"
    )
    if args.world_size > 1 and args.grad_sync == "reduce_scatter":
        print("Add twice the largest tensor to staging: gradients are whole for a moment.")
    return 0
