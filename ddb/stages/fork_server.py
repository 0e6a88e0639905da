"""Import the stages' libraries once for each `dvc repro`, and fork a process for each stage.

Importing torch and MLflow takes far longer than a short stage's work. fork_client.py starts this.
"""

import gc
import importlib
import os
import pkgutil
import runpy
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from functools import cache
from multiprocessing import active_children
from multiprocessing.connection import Connection
from multiprocessing.context import ForkProcess
from pathlib import Path

import psutil

from ddb.config.registry import STAGES, StageSpec
from ddb.core.paths import ProjectPaths
from ddb.engine.interrupts import STOP_SIGNALS
from ddb.stages.fork_client import OPT_OUT_VARIABLE, is_own_user
from ddb.stages.parent import is_alive
from ddb.startup import collect_garbage_rarely
from ddb.tracking.backend import DATABASE_FILE, preload_local_store

IDLE_TIMEOUT_SECONDS = 60  # DVC may be a library of a process that lives on
POLL_SECONDS = 0.02
# The modules that a stage imports on first use, by a module that it imports at its start.
LAZY_IMPORTS = {
    "ddb.core.visualization": ["PIL.JpegImagePlugin", "PIL.PngImagePlugin"],
    "ddb.engine.optimizer": ["torch._dynamo"],
    "ddb.ingestion.prepare": ["imagehash", "scipy.fftpack"],
    "ddb.project.dvc_cache": ["dvc.repo.datasets", "dvc.repo.plots", "dvc.scm"],
    "ddb.tracking.upload_worker": ["ddb.tracking.warm_up"],
}
# Nearly every pipeline runs these after `check`, so they are preloaded while DVC is busy.
EXPECTED_STAGES = ("prepare", "source_only", "report")


def preload_stage(spec: StageSpec) -> None:
    """Import its modules, and fill the caches that are keyed by a file's content."""
    from ddb.core.params_file import read_yaml

    _import_stage(spec.name)
    read_yaml((paths := ProjectPaths.from_environment()).params)
    if "ddb.tracking.warm_up" in sys.modules and (paths.root / DATABASE_FILE).is_file():
        _preload_store(paths.root)


@cache
def _preload_store(root: Path) -> None:
    preload_local_store(root)


@cache
def _import_stage(name: str) -> None:
    from ddb.stages.entry import compute_stage_fingerprint

    pkgutil.resolve_name(STAGES[name].entry_point)
    for importer, modules in LAZY_IMPORTS.items():
        for module in modules if importer in sys.modules else []:
            importlib.import_module(module)
    for spec in STAGES.values() if name == "check" else [STAGES[name]]:
        compute_stage_fingerprint(spec, ProjectPaths.from_environment())


def serve_stages(listener: socket.socket, dvc: psutil.Process) -> None:
    # Ctrl-C reaches the whole process group, and the server has to outlive the stage.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    expected_stages: list[str] = []
    while connection := _accept_client(listener, dvc, expected_stages):
        with connection, suppress(EOFError, ConnectionError):
            name, arguments, os.environ["DVC_STAGE"] = connection.recv()
            with suppress(Exception):  # The stage meets the same error, and reports it.
                preload_stage(STAGES[name])
            gc.freeze()  # A collection in the stage would copy every shared page.
            process = ForkProcess(target=_run_script, args=(name, arguments, listener), name=name)
            connection.send(_run_process(process, connection))
            if name == "check" and process.exitcode == 0:
                expected_stages = list(EXPECTED_STAGES)


def _accept_client(
    listener: socket.socket, dvc: psutil.Process, expected_stages: list[str]
) -> Connection | None:
    """While no client waits, preload `expected_stages` and remove them from the list."""
    deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
    while is_alive(dvc) and time.monotonic() < deadline:
        if select.select([listener], [], [], POLL_SECONDS)[0]:
            with listener.accept()[0] as client:
                if is_own_user(client):
                    return Connection(client.detach())
        elif expected_stages:
            with suppress(Exception):
                _import_stage(expected_stages.pop(0))
    return None


def _run_process(process: ForkProcess, connection: Connection) -> int | None:
    """Return its exit code. Kill it if the client is killed, which closes `connection`."""
    process.start()
    try:
        connection.send(process.pid)
        while process.is_alive() and not connection.poll(POLL_SECONDS):
            pass
    finally:
        process.kill()
        process.join()
    return process.exitcode


def _run_script(name: str, arguments: list[str], listener: socket.socket) -> None:
    """Run it from its first line, since a user may have edited it."""
    listener.close()
    gc.enable()
    sys.stdin = open(0, closefd=False)  # noqa: SIM115 (a debugger reads it)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    module = f"pipelines.{name}"
    if (torch := sys.modules.get("torch")) and torch.cuda._is_in_bad_fork():
        # An import has initialized CUDA, which a forked process then cannot use.
        command = [sys.executable, "-m", module, *arguments]
        os.execve(sys.executable, command, {**os.environ, OPT_OUT_VARIABLE: "0"})
    sys.argv[1:] = arguments
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    finally:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler reports a killed worker
        # multiprocessing would wait for the data loader's workers, which defer SIGTERM.
        for worker in active_children():
            worker.kill()


if __name__ == "__main__":
    collect_garbage_rarely()
    gc.disable()  # Imports make little garbage, and the server freezes all objects anyway.
    descriptor, dvc_pid = map(int, sys.argv[1:])
    serve_stages(socket.socket(fileno=descriptor), psutil.Process(dvc_pid))
    os._exit(0)  # Unloading the libraries would keep DVC's output open for a second.
