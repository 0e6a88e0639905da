"""The JSON file that collects all benchmark results."""

import json
from pathlib import Path

from filelock import FileLock

from ddb.core.filesystem import write_atomically

RESULTS_PATH = Path("reports/benchmarks.json")
LOG_DIRECTORY = Path("reports/benchmarks")


def read_results() -> dict[str, object]:
    return json.loads(RESULTS_PATH.read_text()) if RESULTS_PATH.is_file() else {}


def print_results(results: dict[str, object]) -> None:
    for name, value in results.items():
        print(f"{name}: {value}", flush=True)


def record_results(results: dict[str, object]) -> None:
    LOG_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with FileLock(LOG_DIRECTORY / "results.lock"):
        text = json.dumps(read_results() | results, indent=2) + "\n"
        write_atomically(RESULTS_PATH, text.encode())
    print_results(results)
