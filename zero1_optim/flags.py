"""ShardedOptimizer's options as command-line flags, for the commands that train."""

import argparse
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch

from .layout.options import Options

DTYPES = {
    **dict.fromkeys(["fp32", "float32"], torch.float32),
    **dict.fromkeys(["bf16", "bfloat16"], torch.bfloat16),
    **dict.fromkeys(["fp16", "float16"], torch.float16),
}
_DTYPE_FLAGS = ("master_dtype", "reduce_dtype")
_FLAGS = (
    *"grad_sync partition bucket_cap_mb offload_state shard_size timeout".split(),
    *_DTYPE_FLAGS,
)
# "partition" and "timeout" are common words, so they count only before an equals sign.
_KEYWORD = re.compile(
    rf"(?<![\w./-])(?:(?P<name>{'|'.join(name for name in _FLAGS if '_' in name)})\b"
    r'|(?P<word>partition(?==")|timeout(?==(?:\s|$))))(?:="?(?P<value>\w*)"?)?'
)


def add_option_flags(parser: argparse.ArgumentParser, timeout: int | None = None) -> None:
    add = parser.add_argument_group("options of the optimizer").add_argument
    add(
        "--grad-sync",
        choices=["auto", "reduce_scatter", "all_reduce", "external"],
        type=lambda text: text.lower().replace("-", "_"),
        help="how gradients are averaged; external leaves it to DDP or the script (default: auto)",
    )
    add(
        "--partition",
        choices=["auto", "elements", "tensors"],
        type=str.lower,
        help="whether tensors are cut",
    )
    add("--bucket-cap-mb", type=float, metavar="MIB", help="the most that is sent at once")
    add(
        "--master-dtype",
        choices=["fp32", "float32"],
        type=str.lower,
        metavar="fp32",
        help="keep master weights for bf16 or fp16 parameters",
    )
    add(
        "--reduce-dtype",
        choices=DTYPES,
        type=str.lower,
        metavar="DTYPE",
        help="fp32, bf16 or fp16: in which gradients are sent",
    )
    add("--offload-state", action="store_true", default=None, help="keep state in host memory")
    add(
        "--shard-size",
        type=lambda text: int(text) if text.isdecimal() else text.lower(),
        metavar="N|node",
        help="shard within so many ranks, or within each node, and replicate between them",
    )
    add(
        "--timeout",
        type=positive,
        default=timeout,
        metavar="SECONDS",
        help=f"how long to wait for another rank (default: {timeout or 'as the process group'})",
    )


def given_flags(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that were set, as JSON values."""
    return {name: value for name in _FLAGS if (value := getattr(args, name)) is not None}


def read_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords for ShardedOptimizer. Raises ValueError if it would refuse them."""
    options = dict(flags)
    options.update({name: DTYPES[flags[name]] for name in _DTYPE_FLAGS if name in flags})
    if "timeout" in options:
        options["timeout"] = timedelta(seconds=options["timeout"])
    Options(**options)
    return options


def with_flags(text: str) -> str:
    """A message of the optimizer's, for a user who has flags in the place of its keywords."""

    def flag(found: re.Match[str]) -> str:
        name = (found["name"] or found["word"]).replace("_", "-")
        return f"--{name} {found['value'] or ''}".rstrip()

    def reworded(line: str) -> str:
        line = re.sub(r"leave out process_group and ", "leave out ", line)
        line, count = _KEYWORD.subn(flag, line)
        if count:
            line = re.sub(r'"(auto|all_reduce|node)"', r"\1", line)
            line = line.replace(" to ShardedOptimizer", " to zero1-optim")
        return line

    # Indented lines quote source code, in the traceback of a spawned process.
    return "\n".join(line if line[:1] == " " else reworded(line) for line in text.split("\n"))


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)
