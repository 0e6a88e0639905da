"""Hand a stage to the fork server of this `dvc repro`, which has imported its libraries already.

The stage's process is then a child of the server. This process stands in for it: DVC waits for
it, and it forwards signals and the exit status.
"""

import hashlib
import os
import signal
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

from ddb.core.errors import UserError, is_under_torchrun
from ddb.core.paths import PACKAGE_DIRECTORY
from ddb.engine.interrupts import STOP_SIGNALS
from ddb.stages.parent import find_parent_process, terminate_with_parent

OPT_OUT_VARIABLE = "DDB_FORK_SERVER"  # "0" runs each stage in the process that DVC starts


def connect_to_server(name: str) -> Connection | None:
    """Start the server if need be. None unless DVC runs the script `name` in the ordinary way."""
    if (
        sys.platform != "linux"
        or os.environ.get(OPT_OUT_VARIABLE) == "0"
        or is_under_torchrun()
        or sys.orig_argv[1:3] != ["-m", f"pipelines.{name}"]
    ):
        return None
    with suppress(OSError, psutil.Error), socket.socket(socket.AF_UNIX) as client:
        if (dvc := find_parent_process()) and _has_same_streams(dvc):
            address = _compute_address(dvc)
            if client.connect_ex(address):
                _start_server(address, dvc)
                client.connect(address)
            if is_own_user(client):
                return Connection(client.detach())
    return None


def run_on_server(connection: Connection, name: str) -> int:
    """Return the exit status of the stage, as a shell reports it."""
    try:
        with connection, terminate_with_parent():
            connection.send((name, sys.argv[1:], os.environ["DVC_STAGE"]))
            stage_pid = connection.recv()

            def forward_signal(signal_number: int, _: object) -> None:
                with suppress(ProcessLookupError):
                    os.kill(stage_pid, signal_number)

            for signal_number in STOP_SIGNALS:
                signal.signal(signal_number, forward_signal)
            exit_code: int = connection.recv()
    except (EOFError, ConnectionError):
        raise UserError(
            f"the fork server of the stage {name} has ended; run `dvc repro` again, and set "
            f"{OPT_OUT_VARIABLE}=0 if this recurs"
        ) from None
    return exit_code if exit_code >= 0 else 128 - exit_code


def is_own_user(peer: socket.socket) -> bool:
    """An abstract socket has no file permissions."""
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return struct.unpack("iII", credentials)[1] == os.geteuid()


def _has_same_streams(dvc: psutil.Process) -> bool:
    """The server keeps the streams that it inherits, so it cannot serve a redirected command."""
    return all(
        os.path.samestat(os.fstat(descriptor), os.stat(f"/proc/{dvc.pid}/fd/{descriptor}"))
        for descriptor in (0, 1, 2)
    )


def _compute_address(dvc: psutil.Process) -> str:
    """Stages share a server only if it holds what each would inherit and import by itself."""
    identity = (
        (dvc.pid, dvc.create_time(), os.getcwd(), sys.executable),
        (psutil.Process().cpu_affinity(), os.nice(0)),
        sorted(item for item in os.environ.items() if item[0] != "DVC_STAGE"),
        sorted((path, path.stat().st_mtime_ns) for path in PACKAGE_DIRECTORY.rglob("*.py")),
    )
    return f"\0ddb-{hashlib.sha256(ascii(identity).encode()).hexdigest()}"


def _start_server(address: str, dvc: psutil.Process) -> None:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        arguments = ["-m", "ddb.stages.fork_server", str(listener.fileno()), str(dvc.pid)]
        subprocess.Popen([sys.executable, *arguments], pass_fds=[listener.fileno()])
