"""File writes that survive a crash, a power failure or a full disk."""

import hashlib
import os
import threading
from pathlib import Path


def ensure_resume_directory(root: Path, name: str) -> Path:
    """A directory that neither git nor DVC tracks. DVC deletes a stage's outputs before a run."""
    directory = root / ".resume" / name
    if not directory.is_dir():
        directory.mkdir(parents=True, exist_ok=True)
        (directory / ".gitignore").write_text("*\n")
    return directory


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fsync_path(path: Path) -> None:
    """Block until a file's content, or a directory's entries, are on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def get_temporary_path(path: Path, suffix: str = "") -> Path:
    """A hidden sibling of `path`, of fixed length. A rerun reuses what a killed process left."""
    digest = hashlib.sha256(os.fsencode(path.name)).hexdigest()
    return path.with_name(f".{digest[:16]}{suffix}.draft")


def write_atomically(path: Path, content: bytes, concurrent: bool = False) -> None:
    """Replace `path` with `content`. After any failure, it still has its previous content.

    Set `concurrent` if other processes or threads may write `path` at the same time.
    """
    # A native thread ID is unique across processes.
    temporary_path = get_temporary_path(path, f".{threading.get_native_id()}" if concurrent else "")
    try:
        temporary_path.write_bytes(content)
        fsync_path(temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)
    fsync_path(path.parent)
