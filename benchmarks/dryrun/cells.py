"""What can be run, and how the command line spells it. A cell is one contender in one case."""

import ast
import dataclasses
import re
from dataclasses import dataclass
from typing import Any

from benchmarks.common.errors import BenchmarkError


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    hidden: int  # the width of the feed-forward layers
    vocabulary: int
    tied: bool


SHAPES = {
    "124m": Shape(layers=12, width=768, hidden=2048, vocabulary=50304, tied=True),
    "1b": Shape(layers=16, width=2048, hidden=8192, vocabulary=128256, tied=True),
    "3b": Shape(layers=28, width=3072, hidden=8192, vocabulary=128256, tied=True),
    "8b": Shape(layers=32, width=4096, hidden=14336, vocabulary=128256, tied=False),
}
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}
KINDS = {"ddp": "DDP", "zero": "torch ZeRO", "fsdp2": "FSDP2", "ours": "zero1_optim"}
DEFAULT_CASES = (
    "124m-fp32-32768",
    "1b-fp32-8192",
    "1b-bf16-4096",
    "8b-bf16-8192",
    "1b-fp32-8192-muon",
    "1b-fp32-8192-muonadam",
)
DEFAULT_RANKS, DEFAULT_WARM_UP = 8, 4

_CASE = re.compile(r"([^-]+)-(\w+)-([1-9]\d*)(?:-(muon|muonadam))?(?:-accum([1-9]\d*))?")


@dataclass(frozen=True)
class Case:
    name: str
    shape: Shape
    dtype: str  # torch's name
    tokens: int  # of each rank in each micro-batch
    muon: str | None  # "muon" beside AdamW, or "muonadam" for both in one class
    micro_batches: int

    @classmethod
    def parse(cls, text: str) -> "Case":
        match = _CASE.fullmatch(text)
        if match is None or match[2] not in DTYPES:
            raise BenchmarkError(
                f"{text!r} is not a case; write SHAPE-DTYPE-TOKENS[-muon|-muonadam][-accumN], "
                f"as in 1b-bf16-4096-accum4, with a DTYPE of {', '.join(DTYPES)}"
            )
        shape, dtype, tokens, muon, count = match.groups()
        return cls(text, _shape(shape), DTYPES[dtype], int(tokens), muon, int(count or 1))


@dataclass(frozen=True)
class Contender:
    name: str
    kind: str
    options: dict[str, Any]  # for ShardedOptimizer, with dtypes by name
    overlap: bool  # whether to call overlap_gather
    average: bool  # whether to keep a WeightAverage
    always_sync: bool  # whether to accumulate without no_sync()

    @classmethod
    def parse(cls, text: str) -> "Contender":
        kind, _, rest = text.partition(":")
        if kind not in KINDS:
            raise BenchmarkError(f"{kind!r} is not a contender; choose from {', '.join(KINDS)}")
        options = _settings(rest)
        always_sync = bool(options.pop("always_sync", False))
        if options and kind != "ours":
            raise BenchmarkError(f"{kind} takes only always_sync, and not {', '.join(options)}")
        overlap = bool(options.pop("overlap", False))
        average = bool(options.pop("average", False))
        return cls(text, kind, options, overlap, average, always_sync)


@dataclass(frozen=True)
class Cell:
    case: Case
    contender: Contender
    ranks: int
    warm_up: int
    quick: bool = False  # whether rank 0 alone takes the steps, and stands for all

    def __post_init__(self) -> None:
        if self.ranks < 1 or self.warm_up < 1:
            raise BenchmarkError("the ranks and the warm-up steps must each be 1 or more")

    @property
    def file_stem(self) -> str:
        name = f"{self.case.name}_{self.ranks}_{self.contender.name}{'_quick' * self.quick}"
        return re.sub(r"[^\w.=,-]", "_", name)


def _shape(text: str) -> Shape:
    """As in ``1b``, ``1b:layers=8,tied=false`` or ``layers=8,width=512,vocabulary=32000``."""
    base, _, rest = text.partition(":") if ":" in text or "=" not in text else ("", "", text)
    given, fields = _settings(rest), [field.name for field in dataclasses.fields(Shape)]
    if base in SHAPES:
        given = dataclasses.asdict(SHAPES[base]) | given
    elif not base and isinstance(given.get("width"), int):
        given = {"hidden": 4 * given["width"], "tied": True} | given
    if sorted(given) != sorted(fields) or (base and base not in SHAPES):
        raise BenchmarkError(
            f"{text!r} is not a shape; write one of {', '.join(SHAPES)}, or change one, as in "
            "1b:layers=8,tied=false, or give layers, width and vocabulary, and optionally hidden "
            "and tied, as in layers=8,width=512,vocabulary=32000"
        )
    sizes = [value for name, value in given.items() if name != "tied"]
    whole = all(type(size) is int and size > 0 for size in sizes)
    if not whole or given["width"] % 4 or not isinstance(given["tied"], bool):
        raise BenchmarkError(
            f"in {text!r}, the sizes must be whole numbers above 0, the width a multiple of 4, "
            "and tied true or false"
        )
    return Shape(**given)


def _settings(text: str) -> dict[str, Any]:
    """Reads ``a=1,b=word,c``. A name alone stands for True."""
    pairs = (item.partition("=") for item in text.split(",") if item)
    return {name: _value(value) if equals else True for name, equals, value in pairs}


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text.capitalize())
    except (ValueError, SyntaxError):
        return text
