"""The environment and the log files of the DVC processes that run a series of experiments."""

import os
import re
import sys
from pathlib import Path

LOG_TAIL_LINES = 12


def slugify(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", text.lower()))[:40]


def build_stage_environment() -> dict[str, str]:
    """DVC's stages call `python`, which must be this one."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return {**os.environ, "PATH": path}


def format_log_tail(problem: str, path: Path) -> str:
    last_lines = path.read_text("utf-8", "replace").strip().splitlines()[-LOG_TAIL_LINES:]
    return "\n  ".join([f"{problem}; {path} ends:", *last_lines])
