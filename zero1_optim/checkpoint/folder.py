"""A checkpoint's folder on disk: checksums, the commit, and the removal of what it supersedes.

Each save fills a data folder with a fresh name. One rename of the manifest then makes it the
checkpoint, so there is no moment at which the manifest names data that is incomplete.
"""

import contextlib
import errno
import hashlib
import os
import re
import uuid
from pathlib import Path

from .manifest import FORMAT, RESTORE, File, Manifest

_MANIFEST = "manifest.json"
_DATA = re.compile(r"data-[0-9a-f]{32}")
_OURS = re.compile(
    r"manifest\.json|(rank|weights)-\d+(/\.metadata(\.tmp)?|/__\d+_\d+\.distcp)?"
)  # all that a save makes in a data folder
_READ_BYTES = 1 << 20


def local_path(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path):
        raise ValueError(
            f"{os.fspath(path)} is a URL, but a checkpoint needs a file system with atomic "
            "renames; use a shared folder, and copy the checkpoint to or from there"
        )
    return Path(path).expanduser().absolute()  # a background save may outlast a chdir()


def fresh_name() -> str:
    return f"data-{uuid.uuid4().hex}"


def own_folder(data: Path, rank: int) -> Path:
    """Holds what only this rank has."""
    return data / f"rank-{rank}"


def weights_folder(data: Path, rank: int) -> Path:
    """Holds this rank's share of what all have. It is apart, as every rank reads its index."""
    return data / f"weights-{rank}"


def read_manifest(path: Path) -> Manifest:
    if not (path / _MANIFEST).is_file():
        raise FileNotFoundError(
            f"{path / _MANIFEST} does not exist, so no save to {path} has been completed; pass the "
            "folder that save_checkpoint() was given, on a file system that all ranks share"
        )
    return Manifest.read(path / _MANIFEST)


def claim(data: Path) -> None:
    """Makes a save's data folder, after freeing the space that interrupted saves took."""
    path = data.parent
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(
            f"{path} is a file, but a checkpoint is a folder; use another path"
        )
    file = path / _MANIFEST
    if file.exists() and file.stat().st_size and FORMAT.encode() not in file.read_bytes():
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
    draft = path / manifest.data / _MANIFEST
    with open(draft, "wb") as stream:
        stream.write(manifest.encode())
        stream.flush()
        os.fsync(stream.fileno())
    _sync(draft.parent)
    _sync(path)
    os.replace(draft, path / _MANIFEST)


def settle(path: Path) -> None:
    """Makes a commit durable, and removes the checkpoint before it."""
    _sync(path)
    sweep(path)


def sweep(path: Path) -> None:
    """Removes the data that the manifest does not name. What resists is left to the next save."""
    with contextlib.suppress(OSError, RuntimeError):  # with an unreadable manifest, all must stay
        try:
            current = Manifest.read(path / _MANIFEST).data
        except FileNotFoundError:
            current = None
        for data in list(path.iterdir()):
            if _DATA.fullmatch(data.name) and data.name != current and not data.is_symlink():
                _sync(path)  # or a power cut could bring back the manifest that names it
                _remove(data)


def _remove(data: Path) -> None:
    for parent, folders, files in os.walk(data, topdown=False):
        for names, remove in ((files, os.unlink), (folders, os.rmdir)):
            for entry in (Path(parent, name) for name in names):
                if _OURS.fullmatch(entry.relative_to(data).as_posix()):
                    with contextlib.suppress(OSError):
                        remove(entry)
    with contextlib.suppress(OSError):
        data.rmdir()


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
