"""What is at a path that has no manifest, if it is more than nothing.

Programs take FileNotFoundError to mean "start from step 0". It must never hide a saved run.
"""

import os
import re
from pathlib import Path

from . import data_folders
from .manifest import COPY_NAME, DATA_FOLDER, FILE_NAME, RESTORE, is_manifest

_RECIPE = "as docs/migration.rst shows, and give save_checkpoint() a folder of its own"
# The name of a file that gives a folder away, what the folder is, and how it is read.
_TOOLS = [
    (
        r"trainer_state\.json",
        "a checkpoint of transformers' Trainer",
        "resume it with trainer.train(resume_from_checkpoint=...)",
    ),
    (
        r".*_(model|optim)_states\.pt",
        "a checkpoint of DeepSpeed",
        f"carry its state over in a DeepSpeed job, {_RECIPE}",
    ),
    (
        r"\.metadata|.*\.distcp",
        "a checkpoint of torch.distributed.checkpoint",
        f"load it with torch.distributed.checkpoint and carry its state over, {_RECIPE}",
    ),
    (
        r"random_states_\d+\.pkl",
        "a checkpoint of Accelerate",
        "load it with accelerator.load_state()",
    ),
]
# Only in the folder itself: a pretrained model one level down says nothing of this run.
_SAVED_FILE = re.compile(
    r".*\.(ckpt|safetensors)"
    r"|.*(ckpt|checkpoint|model|optim|weights|snapshot|last|latest|best|epoch|step|iter)"
    r".*\.(pt|pth|bin|pth\.tar)",
    re.IGNORECASE,
)


def refuse_stranger(path: Path) -> None:
    """Raises unless the path is missing, or holds only interrupted saves and unrelated files."""
    for folder in (path, *path.parents[:2]):
        if DATA_FOLDER.fullmatch(folder.name) and path.exists():
            raise ValueError(
                f"{path} is part of the data of a checkpoint; pass {folder.parent}, the folder "
                "that save_checkpoint() was given"
            )
    if path.name == FILE_NAME and is_manifest(path):
        raise NotADirectoryError(
            f"{path} is a checkpoint's manifest; pass its folder, {path.parent}"
        )
    if path.is_file():
        raise NotADirectoryError(
            f"{path} is a file, but save_checkpoint() writes a folder; read what torch.save wrote "
            "with torch.load and load_state_dict(), or unpack it if it is an archive"
        )
    refuse_broken_links(path / FILE_NAME)
    try:
        names = sorted(os.listdir(path))  # raises if the path is under a file, or unreadable
    except FileNotFoundError:
        return
    if FILE_NAME in names:
        raise RuntimeError(f"{path / FILE_NAME} is not a file that can be read; {RESTORE}")
    if found := data_folders.listed(path):
        _refuse_finished(path, found)  # else a first save to this very path was interrupted
    else:
        _refuse_contents(path, names)


def refuse_broken_links(path: Path) -> None:
    """What is behind a link to an unmounted disk is unknown, and not nothing."""
    for link in (*reversed(path.parents), path):
        if link.is_symlink() and not link.exists():
            raise ValueError(
                f"{link} is a link to {link.readlink()}, which does not exist; mount, fetch or "
                "make that, or remove the link"
            )


def _refuse_finished(path: Path, found: list[Path]) -> None:
    if finished := list(filter(data_folders.may_be_finished, found)):
        copies = [str(data / COPY_NAME) for data in finished if os.path.isfile(data / COPY_NAME)]
        source = " or ".join(copies) or "a backup"
        raise RuntimeError(
            f"{path / FILE_NAME} is missing, but {finished[0].name} beside it may hold a finished "
            f"save. To resume, restore the manifest from {source}; to start anew, delete "
            f"{' and '.join(map(str, finished))} or use another path"
        )


def _refuse_contents(path: Path, names: list[str]) -> None:
    below = [
        path / n
        for n in names
        if os.path.isdir(path / n) and os.access(path / n, os.R_OK | os.X_OK)
    ]
    if ours := [folder for folder in below if is_manifest(folder / FILE_NAME)]:
        newest = max(ours, key=lambda folder: (folder / FILE_NAME).stat().st_mtime)
        raise ValueError(
            f"{path} is not a checkpoint but the parent of {len(ours)}; pass one of them, such as "
            f"the newest, {newest}"
        )
    for folder in (path, *below):
        listed = os.listdir(folder)
        for pattern, kind, remedy in _TOOLS:
            if any(map(re.compile(pattern).fullmatch, listed)):
                subject = f"{path} is" if folder == path else f"{path} holds {folder.name},"
                raise ValueError(f"{subject} {kind}, not of save_checkpoint(); {remedy}")
    if files := list(filter(_SAVED_FILE.fullmatch, names)):
        raise ValueError(
            f"{path} holds {files[0]}, which save_checkpoint() did not write; read it with the "
            "library that did and load_state_dict(), and give save_checkpoint() a folder of its own"
        )
