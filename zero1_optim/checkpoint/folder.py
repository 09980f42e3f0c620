"""A checkpoint's folder on disk: checksums, the commit, and the removal of what it supersedes.

Each save fills a data folder with a fresh name. One rename of the manifest then makes it the
checkpoint, so there is no moment at which the manifest names data that is incomplete.
"""

import contextlib
import errno
import hashlib
import logging
import os
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from . import data_folders
from .foreign_files import refuse_broken_links, refuse_stranger
from .manifest import COPY_NAME, FILE_NAME, FORMAT, RESTORE, File, Manifest, is_manifest

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_READ_BYTES = 1 << 20
_log = logging.getLogger("zero1_optim")


class CannotRename(RuntimeError):
    pass


def local_path(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path):
        raise ValueError(
            f"{os.fspath(path)} is a URL, but a checkpoint needs a file system with atomic "
            "renames; use a shared folder, and copy the checkpoint to or from there"
        )
    return Path(os.path.expanduser(path)).absolute()  # a background save may outlast a chdir()


def fresh_name() -> str:
    return f"data-{uuid.uuid4().hex}"


def own_folder(data: Path, rank: int) -> Path:
    """Holds what only this rank has."""
    return data / f"rank-{rank}"


def weights_folder(data: Path, rank: int) -> Path:
    """Holds this rank's share of what all have. It is apart, as every rank reads its index."""
    return data / f"weights-{rank}"


def find_manifest(path: Path) -> Manifest | None:
    """None only if no save has ever finished at the path."""
    file = path / FILE_NAME
    if file.is_file():
        return Manifest.read(file)
    if file.is_symlink() and not file.exists():  # as when git-annex or DVC has not fetched it
        found = list(filter(data_folders.may_be_finished, data_folders.listed(path)))
        if len(found) == 1 and (copy := found[0] / COPY_NAME).is_file():
            _log.warning("%s is a link whose target is away, so %s is read instead", file, copy)
            return Manifest.read(copy)
    refuse_stranger(path)
    return None


def nothing_saved(path: Path) -> FileNotFoundError:
    return FileNotFoundError(
        f"{path / FILE_NAME} does not exist, so no save to {path} has been completed; pass the "
        "folder that save_checkpoint() was given, on a file system that all ranks share"
    )


def read_manifest(path: Path) -> Manifest:
    if (manifest := find_manifest(path)) is None:
        raise nothing_saved(path)
    return manifest


def claim(data: Path) -> None:
    """Makes a save's data folder, after freeing the space that interrupted saves took."""
    path = data.parent
    refuse_broken_links(path)
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(
            f"{path} is a file, but a checkpoint is a folder; use another path"
        )
    file = path / FILE_NAME
    if file.exists() and file.stat().st_size and not is_manifest(file):
        raise FileExistsError(
            f"{file} is not the manifest of a {FORMAT}, and a save would replace it; move it away, "
            "or use another folder"
        )
    made = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for folder in made:
        _sync(folder.parent)
    sweep(path)
    data.mkdir()
    try:
        with writing(path):
            check_renames(data / FILE_NAME)
            (data / FILE_NAME).write_bytes(b"")  # the draft, which marks the folder as unfinished
            _sync(data)
    except BaseException:
        sweep(path)
        raise


def check_renames(file: Path) -> None:
    """Finds out before the long write whether one file can replace another. ``file`` is unused."""
    other = file.with_name(f"{file.name}.tmp")
    try:
        for probe in (file, other):
            probe.write_bytes(b"")
        try:
            os.replace(other, file)
        except OSError as error:
            if error.errno in NO_ROOM:
                raise
            raise CannotRename(
                f"the file system of {file.parent} cannot rename files ({error.strerror}), like "
                "many mounts of object stores, so an interrupted write could not be told from a "
                "whole one. Nothing was written; use a local or shared disk, and copy from there"
            ) from None
    finally:
        for probe in (other, file):
            with contextlib.suppress(OSError):
                probe.unlink()


@contextlib.contextmanager
def writing(place: Path) -> Iterator[None]:
    try:
        yield
    except CannotRename:
        raise
    except (OSError, RuntimeError) as error:
        cause = os_error(error)
        full = cause is not None and cause.errno in NO_ROOM
        remedy = "make room for a second one beside it" if full else "check the file system"
        raise RuntimeError(
            f"could not write to {place}: {cause or error}. Any earlier checkpoint there is "
            f"intact; {remedy}, or save somewhere else"
        ) from error


def os_error(error: BaseException | None) -> OSError | None:
    """torch.save hides a full disk behind an error about its position in the file."""
    while error is not None and not isinstance(error, OSError):
        error = error.__context__
    return error


def seal(folder: Path) -> dict[str, File]:
    """Makes a written folder durable, and describes its files."""
    _sync(folder)
    files = sorted(folder.iterdir())
    return {f"{folder.name}/{f.name}": File(f.stat().st_size, _sha256(f)) for f in files}


def verify(data: Path, files: dict[str, File]) -> None:
    for name, saved in files.items():
        file = data / name
        if not file.is_file():
            raise RuntimeError(f"{file} is missing; {RESTORE}")
        if (size := file.stat().st_size) != saved.size_bytes:
            raise RuntimeError(
                f"{file} has {size} bytes, but {saved.size_bytes} were saved; {RESTORE}"
            )
        if _sha256(file) != saved.sha256:
            raise RuntimeError(f"{file} has been altered: its checksum does not match; {RESTORE}")


def unseen(data: Path, files: dict[str, File]) -> Path | None:
    """The first of another rank's files that this one does not see whole."""
    for name, saved in files.items():
        try:
            with open(data / name, "rb") as stream:  # unlike stat, this refreshes NFS's cache
                if stream.seek(0, os.SEEK_END) != saved.size_bytes:
                    return data / name
        except FileNotFoundError:
            return data / name
    return None


def commit(path: Path, manifest: Manifest) -> None:
    earlier = []
    with contextlib.suppress(FileNotFoundError, RuntimeError):  # unknown data stays
        before = Manifest.read(path / FILE_NAME)
        earlier = [n for n in (before.data, *(before.replaces or ())) if (path / n).exists()]
    data, text = path / manifest.data, replace(manifest, replaces=earlier or None).encode()
    for name in (COPY_NAME, FILE_NAME):
        with open(data / name, "wb") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
    _sync(data)
    _sync(path)
    os.replace(data / FILE_NAME, path / FILE_NAME)


def remove_superseded(path: Path, data: str) -> None:
    """Makes the commit of a data folder durable, and removes the checkpoint before it."""
    _sync(path)
    _sync(path / data)  # which no longer has the draft
    for kept in sweep(path):
        _log.warning(
            "%s was kept, as it may hold another checkpoint; delete it if you do not need it", kept
        )


def sweep(path: Path) -> list[Path]:
    """Removes the data of unfinished and replaced saves. What resists is left to the next save.

    Returns the other data folders that the manifest does not name.
    """
    kept = []
    with contextlib.suppress(OSError, RuntimeError):  # with an unreadable manifest, all must stay
        file = path / FILE_NAME
        current = Manifest.read(file) if os.path.lexists(file) else None
        replaced = current.replaces or [] if current else []
        for data in data_folders.listed(path):
            if current and data.name == current.data:
                continue
            if data.name in replaced or not data_folders.may_be_finished(data):
                _sync(path)  # or a power cut could bring back the manifest that names it
                data_folders.remove(data)
            else:
                kept.append(data)
    return kept


def _sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with open(file, "rb") as stream:
        while chunk := stream.read(_READ_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def _sync(folder: Path) -> None:
    if os.name != "posix":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems sync only files
            raise
    finally:
        os.close(descriptor)
