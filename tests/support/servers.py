"""Real servers, each started by a test on a free port of 127.0.0.1."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.faults import wait_until


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _is_reachable(address):
    with suppress(OSError), urllib.request.urlopen(f"{address}/health", timeout=2):
        return True


@contextmanager
def run_server(command, directory, port=None):
    """Start `python -m COMMAND` and yield the server's URL."""
    port = port or find_free_port()
    environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    command = [sys.executable, "-m", *command, "--port", str(port)]
    server = subprocess.Popen(command, cwd=directory, env=environment, start_new_session=True)
    try:
        wait_until(lambda: _is_reachable(f"http://127.0.0.1:{port}") or server.poll() is not None)
        assert server.poll() is None
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@contextmanager
def run_postgres():
    """Start a temporary PostgreSQL server and yield its database URI."""
    initdb_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not initdb_paths:
        pytest.skip("needs Debian's package postgresql")
    bin_directory, directory, port = initdb_paths[-1].parent, tempfile.mkdtemp(), find_free_port()
    # PostgreSQL refuses to run as root.
    user = "postgres" if os.geteuid() == 0 else None
    if user:
        shutil.chown(directory, user)

    def run_tool(tool, *arguments):
        subprocess.run(
            [bin_directory / tool, "-D", directory, *arguments],
            user=user,
            cwd=directory,
            check=True,
        )

    run_tool("initdb", "--username=mlflow", "--auth=trust", "--no-sync", "--encoding=UTF8")
    run_tool(
        "pg_ctl", "start", "--wait", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {directory}"
    )
    try:
        yield f"postgresql+psycopg2://mlflow@127.0.0.1:{port}/postgres"
    finally:
        run_tool("pg_ctl", "stop", "--mode=immediate")
        shutil.rmtree(directory)
