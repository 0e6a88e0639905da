"""Run each check in its own process, so that a crash or a hang costs only that check."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from benchmarks.results import LOG_DIRECTORY, print_results, read_results, record_results
from ddb.studies.subprocesses import format_log_tail


class Check(NamedTuple):
    name: str
    arguments: Sequence[str]  # of python
    timeout: float  # seconds


class _RunningCheck:
    def __init__(self, check: Check) -> None:
        self.check, self.start_time = check, time.monotonic()
        self.log_path = LOG_DIRECTORY / f"{check.name}.log"
        LOG_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-u", *check.arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def poll_outcome(self) -> str | None:
        if (status := self.process.poll()) is not None:
            return "failed" if status else "passed"
        return "timed out" if time.monotonic() - self.start_time > self.check.timeout else None

    def kill_processes(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def record_outcome(self, outcome: str) -> None:
        seconds = round(time.monotonic() - self.start_time)
        record_results({f"check_{self.check.name}": {"outcome": outcome, "seconds": seconds}})
        if outcome != "passed":
            print(format_log_tail(f"{self.check.name} {outcome}", self.log_path), flush=True)


def run_checks(checks: Sequence[Check], job_count: int) -> list[str]:
    """Start them in order, and record each outcome at once. Return those that did not pass."""
    pending, failed_names, shown = list(checks), [], read_results()
    running: list[_RunningCheck] = []
    try:
        while pending or running:
            if pending and len(running) < job_count:
                running.append(_RunningCheck(pending.pop(0)))
            time.sleep(0.05)
            for item in list(running):
                if outcome := item.poll_outcome():
                    running.remove(item)
                    item.kill_processes()
                    print_results({k: v for k, v in read_results().items() if v != shown.get(k)})
                    item.record_outcome(outcome)
                    shown = read_results()
                    failed_names += [item.check.name] * (outcome != "passed")
    finally:
        for item in running:
            item.kill_processes()
    return failed_names
