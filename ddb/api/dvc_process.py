"""Run `dvc repro` in a child process, so that no stage changes the state of the caller's."""

import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from ddb.core.errors import UserError

RETAINED_LINE_COUNT = 200
# Set if the caller is itself a stage of another DVC project.
DVC_STAGE_VARIABLES = ("DVC_ROOT", "DVC_STAGE", "DVC_EXP_NAME", "DVC_EXP_BASELINE_REV")


def run_pipeline(root: Path) -> None:
    """Copy the output to `sys.stdout`, which in a notebook has no file descriptor.

    Raises UserError with the failed stage's message.
    """
    (parent := root / ".dvc/tmp").mkdir(exist_ok=True)
    with TemporaryDirectory(dir=parent) as launcher_directory:
        # dvc.yaml calls `python`, which need not exist beside sys.executable.
        launcher = Path(launcher_directory, "python")
        launcher.write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n'))
        launcher.chmod(0o700)
        with subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=root,
            env=_build_environment(launcher.parent.relative_to(root)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # so that a stage receives each interrupt exactly once
        ) as process:
            assert process.stdout
            try:
                lines = _forward_output(process.stdout)
            except BaseException:
                _interrupt_pipeline(process)
                raise
            process.wait()  # before stdin is closed
    if process.returncode:
        raise UserError(_describe_failure(lines, process.returncode))


def _build_environment(launcher_directory: Path) -> dict[str, str]:
    path = os.environ.get("PATH", os.defpath)
    return {
        name: value for name, value in os.environ.items() if name not in DVC_STAGE_VARIABLES
    } | {
        "PATH": os.pathsep.join([str(launcher_directory), os.path.dirname(sys.executable), path]),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONIOENCODING": "utf-8",
        "PYTHONUNBUFFERED": "1",
        "SHELL": "/bin/sh",  # another shell's startup files could reset PATH
    }


def _forward_output(stream: Iterable[str]) -> list[str]:
    """Print `stream`, and return the last lines of the last stage."""
    lines: deque[str] = deque(maxlen=RETAINED_LINE_COUNT)
    for line in stream:
        if line.startswith("Running stage "):
            lines.clear()
        lines.append(line)
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(line.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    return list(lines)


def _interrupt_pipeline(process: subprocess.Popen[str]) -> None:
    """Wait for the stage to save its checkpoint. A second interrupt kills it."""
    assert process.stdout
    try:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGINT)
        _forward_output(process.stdout)
    except BaseException:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        raise
    finally:
        process.wait()


def _describe_failure(lines: list[str], return_code: int) -> str:
    output = "".join(lines).strip()
    pattern = r"^Error: (.*?)\s*^ERROR: failed to reproduce '(.+?)'"
    if match := re.search(pattern, output, re.MULTILINE | re.DOTALL):
        return f"the stage {match[2]} failed: {match[1]}"
    return f"`dvc repro` exited with status {return_code}:\n{output}"


def _interrupt_after_parent_exits() -> None:
    """Only the parent holds the write end of stdin, so the read returns when it is killed."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGINT)


if __name__ == "__main__":
    from dvc.cli import main

    signal.signal(signal.SIGINT, signal.default_int_handler)  # SIG_IGN would be inherited
    threading.Thread(target=_interrupt_after_parent_exits, daemon=True).start()
    sys.exit(main(["repro"]))
