"""The manifest: what a checkpoint holds and where, as versioned JSON with its own checksum."""

import dataclasses
import hashlib
import json
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..engine.engine import Engine
from ..layout.parameters import Parameters
from ..layout.plan import Bucket, Plan, Span

FORMAT = "zero1_optim checkpoint"
VERSION = 3  # a manifest is written as the lowest version that has its fields
FILE_NAME = "manifest.json"
COPY_NAME = "manifest-copy.json"  # in the data folder
DATA_FOLDER = re.compile(r"data-[0-9a-f]{32}")
RESTORE = "restore it from a copy, or load an earlier checkpoint"
_LISTED = re.compile(r"(rank|weights)-\d+/(?!\.\.?$)[^/\\:\0]+")


class Weight(NamedTuple):
    shape: list[int] | None
    stored_as: str
    rank: int | None  # who wrote it; None if it differs between ranks, and each wrote its own


class Parameter(NamedTuple):
    name: str
    shape: list[int]
    group: int
    update_dtype: str
    # [start, stop, offset, shard, owner]: element i of the range belongs to the owner or, if that
    # is None, to rank (offset + i - start) // shard.
    ranges: list[list[Any]]

    def dtype(self) -> torch.dtype:
        return vars(torch)[self.update_dtype.removeprefix("torch.")]  # getattr() may import


class Average(NamedTuple):
    updates: int
    parameters: list[int]  # that have one
    per_rank: list[int]  # of which each rank wrote a whole one


class File(NamedTuple):
    size_bytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    data: str  # the folder beside the manifest that holds the files
    world_size: int
    optimizer: str
    parameters: list[Parameter]
    weights: dict[str, Weight]
    files: list[dict[str, File]]  # for each rank, by path within the data folder
    # From version 2 on.
    owners: list[int] | None = None  # the rank that wrote each shard, unless that is its number
    slices: int | None = None  # under tensor parallelism, the data is this many checkpoints
    # From version 3 on.
    per_rank: list[int] | None = None  # parameters of which each rank wrote a whole state
    averages: list[Average] | None = None
    # In any version, as a reader can do without them.
    replaces: list[str] | None = None  # the data folders of earlier checkpoints at this path
    modules: bool | None = None  # whether the first rank's weights include the modules' versions

    def plan(self) -> Plan:
        """A plan that gives each rank the parts that it saved."""
        buckets: list[Bucket] = []
        for number, parameter in enumerate(self.parameters):
            for start, stop, offset, shard, owner in parameter.ranges:
                spans = (Span(number, start, stop, offset),)
                buckets.append(Bucket(len(buckets), spans, offset + stop - start, shard, owner))
        numels = tuple(math.prod(parameter.shape) for parameter in self.parameters)
        return Plan(self.world_size, numels, tuple(buckets), ())

    def encode(self) -> bytes:
        version = 3 if self.per_rank or self.averages else 2 if self.owners or self.slices else 1
        body = {"format": FORMAT, "version": version}
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        body.update({name: _plain(value) for name, value in fields.items() if value is not None})
        return json.dumps(body | {"sha256": _checksum(body)}).encode() + b"\n"

    @classmethod
    def read(cls, file: Path) -> "Manifest":
        try:
            body = json.loads(file.read_bytes())
        except ValueError as error:
            raise RuntimeError(f"{file} is truncated or not JSON ({error}); {RESTORE}") from None
        if not isinstance(body, dict) or body.get("format") != FORMAT:
            raise RuntimeError(
                f"{file} is not the manifest of a {FORMAT}; pass the folder that save_checkpoint() "
                "was given"
            )
        version = body.get("version")
        if isinstance(version, int) and version > VERSION:  # which may be checksummed otherwise
            raise RuntimeError(
                f"{file} has format version {version}, but this release reads up to version "
                f"{VERSION}; upgrade zero1_optim"
            )
        if body.pop("sha256", None) != _checksum(body):
            raise RuntimeError(f"{file} has been altered: its checksum does not match; {RESTORE}")
        try:
            manifest = cls(
                body["data"],
                body["world_size"],
                body["optimizer"],
                [Parameter(**fields) for fields in body["parameters"]],
                {name: Weight(**fields) for name, fields in body["weights"].items()},
                [{name: File(**fields) for name, fields in own.items()} for own in body["files"]],
                body.get("owners"),
                body.get("slices"),
                body.get("per_rank"),
                [Average(**fields) for fields in body.get("averages", ())] or None,
                body.get("replaces"),
                body.get("modules"),
            )
            manifest._check()
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise RuntimeError(
                f"{file} is not as save_checkpoint() writes it ({type(error).__name__}: {error}); "
                f"{RESTORE}"
            ) from error
        return manifest

    def _check(self) -> None:
        """Anyone can compute the checksum, so what becomes a path or a name is not trusted."""
        for name in (self.data, *(self.replaces or ())):
            if not DATA_FOLDER.fullmatch(name):
                raise ValueError(f"{name!r} is not a data folder beside it")
        for name in (name for own in self.files for name in own):
            if not _LISTED.fullmatch(name):
                raise ValueError(f"{name!r} is not a file of its data folder")
        writers = [weight.rank for weight in self.weights.values() if weight.rank is not None]
        for rank in writers + (self.owners or []):
            if type(rank) is not int or not 0 <= rank < self.world_size:
                raise ValueError(f"{rank!r} is not one of its ranks")
        for parameter in self.parameters:
            if not isinstance(parameter.dtype(), torch.dtype):
                raise ValueError(f"{parameter.update_dtype!r} is not a dtype")


def is_manifest(file: Path) -> bool:
    """Whether a file was written as one, however damaged or new it is."""
    return os.path.isfile(file) and FORMAT.encode() in file.read_bytes()


def describe_class(engine: Engine) -> str:
    """Other packages reuse torch's names. Their own modules move too often to be recorded."""
    prefix = "torch.optim." if engine.inner_class.cls.__module__.startswith("torch.optim.") else ""
    return prefix + engine.inner_class.name


def describe_parameters(engine: Engine, params: Parameters, names: list[str]) -> list[Parameter]:
    """``params`` are all of the optimizer's. One that is left out belongs to the first rank."""
    described = []
    for at, (param, name) in enumerate(zip(params.tensors, names)):
        number, numel = engine.params.numbers.get(id(param)), params.shapes[at].numel()
        dtype = param.dtype
        ranges: list[list[Any]] = [[0, numel, 0, numel, 0]]
        if number is not None:
            dtype, spans = engine.local.state_dtype(number), engine.layout.plan.spans[number]
            ranges = [[s.start, s.stop, s.offset, b.shard_numel, b.owner] for b, s in spans]
        shape = list(params.shapes[at])
        described.append(Parameter(name, shape, params.group_of[at], str(dtype), ranges))
    return described


def _plain(value: Any) -> Any:
    if isinstance(value, Weight | Parameter | Average | File):
        return value._asdict()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else value


def _checksum(body: dict[str, Any]) -> str:
    """Covers the content and not its spelling, so that a change of line ends does no harm."""
    text = json.dumps(body, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
