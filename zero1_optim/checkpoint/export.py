"""``python -m zero1_optim export``: a checkpoint's weights as one file, without the model."""

import argparse
import contextlib
import os
import signal
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from tqdm import tqdm

from .. import _torch
from ..update.masters import take_up_edits
from . import folder, safetensors_file
from .safetensors_file import DTYPES, Form
from .saved import Saved
from .weights import is_outside

SUMMARY = "write the weights of a checkpoint as a .safetensors or .pt file"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="the folder that save_checkpoint() was given")
    add("out", metavar="OUT", help="the file to write, ending in .safetensors or .pt")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--master-weights", action="store_true", help="write these, in their wider dtype")
    instead("--average", action="store_const", const=0, help="write the WeightAverage as weights")
    instead("--average-number", dest="average", type=int, metavar="N", help="of several, from 0")
    add("--overwrite", action="store_true", help="replace OUT if it exists")


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    usual = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # cleans up
    try:
        root, out = folder.local_path(args.checkpoint), folder.local_path(args.out)
        print("\n".join(export(root, out, args.master_weights, args.overwrite, args.average)))
    except (OSError, RuntimeError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")
    finally:
        signal.signal(signal.SIGTERM, usual)
    return 0


def export(
    root: Path, out: Path, masters: bool, overwrite: bool, average: int | None = None
) -> list[str]:
    """Writes the file, and returns what the user should know of it."""
    suffix = out.suffix.lower()
    if suffix not in (".safetensors", ".pt") or out.is_dir():
        raise ValueError(f"{out} must be a file whose name ends in .safetensors or .pt")
    _check_free(out, overwrite)
    model = _Model(root, masters, average)
    once = suffix == ".safetensors"  # which cannot share memory between names
    tied = {name: first for name, first in model.stored_as.items() if name != first}
    forms = {name: form for name, form in model.forms.items() if form and form.dtype in DTYPES}
    if once and (others := [name for name in model.forms if name not in forms]):
        raise ValueError(
            f"{others[0]} is not a dense tensor of a dtype that safetensors has; export to .pt"
        )
    total = sum(form.nbytes for form in forms.values())
    with (
        _whole_file(out, overwrite) as stream,
        tqdm(desc="exporting", total=total, unit="B", unit_scale=True) as progress,
    ):

        def read(name: str) -> Any:
            value = model.read(name)
            progress.update(forms[name].nbytes if name in forms else 0)
            return value

        if once:
            safetensors_file.write(stream, forms, read, tied | {"format": "pt"})
        else:
            values = {name: read(name) for name in model.forms}
            progress.set_description("writing")
            values = {name: values[first] for name, first in model.stored_as.items()}
            if model.saved.modules is not None:
                values = _torch.modules.with_module_metadata(values, model.saved.modules)
            torch.save(values, stream)
    weights = model.saved.manifest.weights
    notes = {
        "Tied, so stored under another name": list(tied) if once else [],
        "Not the same on all ranks, so taken from rank 0": [
            name for name in model.forms if weights[name].rank is None
        ],
        "Not in the model, so left out": list(filter(is_outside, weights)),
    }
    return [f"Wrote {out} ({out.stat().st_size / 1e6:,.1f} MB)."] + [
        f"{label}: {', '.join(names[:3])}" + (f" and {len(names) - 3} more" * (len(names) > 3))
        for label, names in notes.items()
        if names
    ]


class _Model:
    """The saved model's values, each read when it is asked for."""

    def __init__(self, root: Path, masters: bool, average: int | None) -> None:
        manifest = folder.read_manifest(root)
        self.saved = Saved(root, manifest, home=0)
        self.stored_as = {n: w.stored_as for n, w in manifest.weights.items() if not is_outside(n)}
        stored = tqdm(dict.fromkeys(self.stored_as.values()), desc="verifying", unit=" tensors")
        self.forms: dict[str, Form | None] = {name: self.saved.form(name) for name in stored}
        self._mastered: dict[str, tuple[int, torch.dtype]] = {}
        for number, parameter in enumerate(manifest.parameters if masters else []):
            form = self.forms.get(parameter.name)
            dtype = parameter.dtype()
            if form and form.dtype != dtype:
                self.forms[parameter.name] = form._replace(dtype=dtype)
                self._mastered[parameter.name] = number, dtype
        if masters and not self._mastered:
            raise ValueError(
                f"{root} has no master weights, as its optimizer updated the weights themselves; "
                "leave out --master-weights"
            )
        self._averaged: dict[str, tuple[int, int]] = {}
        if average is not None:
            averages = manifest.averages or []
            if average not in range(len(averages)):
                remedy = (
                    f"choose from 0 to {len(averages) - 1}" if averages else "leave out --average"
                )
                raise ValueError(f"{root} has {len(averages)} weight averages; {remedy}")
            numbers = averages[average].parameters
            self._averaged = {manifest.parameters[n].name: (average, n) for n in numbers}

    def read(self, name: str) -> Any:
        if name in self._averaged and (form := self.forms[name]) is not None:
            return self.saved.whole_average(*self._averaged[name]).to(form.dtype)
        weights = self.saved.weight(name)
        if name not in self._mastered:
            return weights
        number, dtype = self._mastered[name]
        master = self.saved.master(number)
        if master is None:  # the parameter has not been stepped
            return weights.to(dtype)
        take_up_edits([(master, weights)])  # as the next step would have
        return master


def _check_free(out: Path, overwrite: bool) -> None:
    if os.path.lexists(out) and not overwrite:
        raise FileExistsError(f"{out} exists; choose another name, or pass --overwrite")


@contextlib.contextmanager
def _whole_file(out: Path, overwrite: bool) -> Iterator[BinaryIO]:
    """The file gets its name only when it is complete."""
    draft = out.with_name(f".export-{uuid.uuid4().hex[:8]}.part")
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        folder.check_renames(draft)
        with open(draft, "xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        _check_free(out, overwrite)
        os.replace(draft, out)
    except (OSError, RuntimeError) as error:
        if (cause := folder.os_error(error)) and cause.errno in folder.NO_ROOM:
            raise RuntimeError(f"could not write {out}: {cause}; make room for it") from error
        raise
    finally:
        draft.unlink(missing_ok=True)
