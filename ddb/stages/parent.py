"""Stop a stage when the DVC or torchrun that started it has died. DVC forwards no signal."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from ddb.core.errors import is_under_torchrun

SHELLS = ("sh", "dash", "bash", "zsh", "fish")
POLL_SECONDS = 0.2


def find_parent_process() -> psutil.Process | None:
    """The DVC, fork server or torchrun that runs this stage. None for a script run by hand."""
    has_parent = "DVC_STAGE" in os.environ or is_under_torchrun()
    ancestors = psutil.Process().parents() if has_parent else []
    return next((process for process in ancestors if process.name() not in SHELLS), None)


@contextmanager
def terminate_with_parent() -> Iterator[None]:
    """Send this process SIGTERM if its parent dies, as nothing would then store its outputs."""
    parent, finished = find_parent_process(), threading.Event()

    def poll_parent(parent: psutil.Process) -> None:
        while not finished.wait(POLL_SECONDS):
            if not is_alive(parent):
                os.kill(os.getpid(), signal.SIGTERM)
                return

    if parent:
        threading.Thread(target=poll_parent, args=[parent], daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
