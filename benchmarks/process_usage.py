"""The time and memory of a Python command with all its descendants."""

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

# A child inherits its parent's peak memory, so a small intermediate process measures it.
# That adopts orphans, as the stages' fork server is one.
MEASURE_SCRIPT = """
import contextlib, ctypes, json, os, resource, signal, subprocess, sys
if sys.platform == "linux":
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
child = subprocess.Popen([sys.executable, *sys.argv[2:]])
signal.signal(signal.SIGINT, signal.SIG_IGN)
status = child.wait()
with contextlib.suppress(ChildProcessError):
    while not status and os.wait():
        pass
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
with open(sys.argv[1], "w") as file:
    json.dump([usage.ru_utime + usage.ru_stime, usage.ru_maxrss], file)
sys.exit(status)
"""


class ProcessUsage(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_gb: float  # of the largest process


def measure_python(directory: Path, *arguments: object, **options: Any) -> ProcessUsage:
    """Run `python ARGUMENTS` in `directory`. Raises CalledProcessError if it fails."""
    with TemporaryDirectory() as temporary:
        path, start = Path(temporary, "usage.json"), time.perf_counter()
        command = [sys.executable, "-c", MEASURE_SCRIPT, str(path), *map(str, arguments)]
        subprocess.run(command, cwd=directory, check=True, **options)
        cpu_seconds, peak = json.loads(path.read_text())
    peak_gb = peak * (1 if sys.platform == "darwin" else 1024) / 1e9
    return ProcessUsage(time.perf_counter() - start, cpu_seconds, peak_gb)
