"""Tells the data of unfinished saves from data that may be someone's only checkpoint.

A save puts a draft of the manifest into its data folder before any data, and commits by renaming
that draft out of it. So a folder that has the draft was never a checkpoint, and one that has data
but no draft may be, whatever has become of the manifest.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from .manifest import COPY_NAME, DATA_FOLDER, FILE_NAME

_MANIFESTS = rf"{re.escape(FILE_NAME)}(\.tmp)?|{re.escape(COPY_NAME)}"
_OURS = re.compile(
    r"slice-\d+(/data-\w+)?|(slice-\d+/(data-\w+/)?)?"
    rf"({_MANIFESTS}|(rank|weights)-\d+(/\.metadata(\.tmp)?|/__\d+_\d+\.distcp)?)"
)  # all that a save makes in a data folder


def listed(path: Path) -> list[Path]:
    return [path / name for name in sorted(os.listdir(path)) if DATA_FOLDER.fullmatch(name)]


def may_be_finished(data: Path) -> bool:
    if data.is_symlink():  # which no save makes
        return True
    try:
        return FILE_NAME not in os.listdir(data) and any(
            entry.is_symlink() or entry.is_file() for entry in _ours(data)
        )
    except OSError:
        return True


def remove(data: Path) -> None:
    """Removes what a save wrote there, and follows no link. What resists is left as it was."""
    if data.is_symlink():
        return
    draft = data / FILE_NAME
    with contextlib.suppress(OSError):
        for entry in _ours(data):
            if entry != draft:
                with contextlib.suppress(OSError):
                    entry.rmdir() if entry.is_dir() and not entry.is_symlink() else entry.unlink()
        if all(entry == draft or entry.is_dir() for entry in _ours(data)):
            draft.unlink(missing_ok=True)  # last, or a kill would leave data that looks finished
            data.rmdir()


def _ours(data: Path) -> Iterator[Path]:
    """Innermost first."""

    def fail(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(data, topdown=False, onerror=fail):
        for entry in (Path(parent, name) for name in files + folders):
            if _OURS.fullmatch(entry.relative_to(data).as_posix()):
                yield entry
