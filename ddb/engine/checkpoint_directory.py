"""The checkpoint directories of unfinished stages, and their locks."""

import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from ddb.core.filesystem import ensure_resume_directory, write_atomically

STATE_NAME = "state.safetensors"
RUN_KEY_NAME = "run.txt"
FINISHED_NAME = "finished"
LOCK_SUFFIX = "lock"
# Long enough for a stage that was just interrupted, or a killed stage's workers, to exit.
LOCK_TIMEOUT_SECONDS = 20


def list_checkpoint_directories(root: Path) -> list[Path]:
    return sorted(
        path for path in ensure_resume_directory(root, "checkpoints").iterdir() if path.is_dir()
    )


def read_saved_steps(directory: Path) -> tuple[int, int]:
    """Return (completed steps, total steps), or zeros without a readable checkpoint."""
    try:
        with safe_open(directory / STATE_NAME, "numpy") as file:
            return int(file.metadata()["step"]), int(file.metadata()["steps"])
    except (OSError, SafetensorError):
        return 0, 0


def _create_lock(directory: Path) -> FileLock:
    # The lock file is a sibling, since it must survive the directory's removal.
    return FileLock(directory.with_name(f".{directory.name}.{LOCK_SUFFIX}"))


@contextmanager
def lock_checkpoint_directory(root: Path, name: str) -> Iterator[Path]:
    """Lock the free directory with the most steps. Parallel runs of a stage get numbered ones."""
    parent = ensure_resume_directory(root, "checkpoints")
    # DVC has stored the previous stage's outputs, so its checkpoint only wastes disk space.
    remove_finished_checkpoints(root, time.time(), excluded_stage=name.partition("-")[0])
    existing = sorted(parent.glob(f"{name}*"), key=lambda path: -read_saved_steps(path)[0])
    numbered = (parent / (name + f"-{number}" * (number > 1)) for number in count(1))
    for attempt, directory in enumerate(chain(existing, numbered)):
        with suppress(Timeout):
            (lock := _create_lock(directory)).acquire(
                timeout=0 if attempt else LOCK_TIMEOUT_SECONDS
            )
            break
    try:
        directory.mkdir(exist_ok=True)
        (directory / FINISHED_NAME).unlink(missing_ok=True)
        if not (directory / RUN_KEY_NAME).is_file():
            write_atomically(directory / RUN_KEY_NAME, uuid.uuid4().hex.encode())
        yield directory
    finally:
        lock.release()


def read_run_key(directory: Path) -> str:
    """Return the key of the MLflow run that all attempts at this stage log to."""
    return (directory / RUN_KEY_NAME).read_text()


def is_locked(directory: Path) -> bool:
    try:
        with _create_lock(directory).acquire(timeout=0):
            return False
    except Timeout:
        return True


def remove_checkpoint(directory: Path) -> bool:
    """Return False if a running stage holds the lock."""
    try:
        with _create_lock(directory).acquire(timeout=0):
            shutil.rmtree(directory, ignore_errors=True)
            return True
    except Timeout:
        return False


def mark_finished(directory: Path) -> None:
    """The checkpoint stays, since DVC may crash or fill the disk before it stores the outputs."""
    (directory / FINISHED_NAME).write_text(str(time.time()))


def remove_finished_checkpoints(root: Path, before: float, excluded_stage: str = "") -> None:
    for directory in list_checkpoint_directories(root):
        with suppress(OSError, ValueError):
            is_excluded = directory.name.partition("-")[0] == excluded_stage
            if not is_excluded and float((directory / FINISHED_NAME).read_text()) < before:
                remove_checkpoint(directory)
