"""One `dvc repro` of the preset `gpu` on generated images: time, compilation and data wait.

The weights are random, which changes no step's cost. `register` is omitted: it needs packages
that a GPU image may lack.
"""

import json
import os
import statistics
import time
from pathlib import Path

from benchmarks.pipeline_check import REPRO_ARGUMENTS, TINY_SETTINGS, create_project, run_module
from ddb.tracking.backend import configure_mlflow, open_experiment

FULL_SETTINGS = [
    "generate={day: {look: day, train: 500, val: 0, seed: 1}, "
    "dusk: {look: dusk, train: 500, val: 100, seed: 2}}"
]
TINY_NETWORK_SETTINGS = [
    "model.encoder=tu-test_vit",
    "model.options={window: 64, patch_size: 8, decoder_channels: 8}",
]
DATA_WAIT_METRIC = "throughput/data_wait_share"
COMPILATION_RECORDS = ("compilation_metrics", "bwd_compilation_metrics")


def read_compile_seconds(trace_directory: Path) -> float:
    """The total of the forward and backward compilations in the logs of TORCH_TRACE."""
    microseconds = 0
    for path in trace_directory.glob("*.log"):
        for line in path.read_text().splitlines():
            # A record is a log prefix and a JSON object. Its payload lines start with a tab.
            if not line.startswith("\t"):
                record = json.loads(line.partition("] ")[2])
                microseconds += sum(
                    record[name]["duration_us"] for name in COMPILATION_RECORDS if name in record
                )
    return microseconds / 1e6


def _read_max_data_wait(root: Path) -> float:
    """The largest mean fraction of a training stage's time that is spent waiting for data."""
    configure_mlflow()
    client, experiment_id, _ = open_experiment(root)
    histories = (
        client.get_metric_history(run.info.run_id, DATA_WAIT_METRIC)
        for run in client.search_runs([experiment_id])
    )
    return max(
        statistics.mean(point.value for point in history) for history in histories if history
    )


def measure_whole_run(is_tiny: bool) -> dict[str, object]:
    settings = [*TINY_SETTINGS, *TINY_NETWORK_SETTINGS] if is_tiny else FULL_SETTINGS
    with create_project("gpu", settings) as root:
        trace_directory = root.with_name("traces")
        os.environ["TORCH_TRACE"] = str(trace_directory)
        # Empty caches, as in a user's first run.
        for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[name] = str(root.with_name(name.lower()))
        run_module(root, "dvc", "repro", "generate")
        start = time.perf_counter()
        run_module(root, *REPRO_ARGUMENTS)
        return {
            "whole_run_minutes": round((time.perf_counter() - start) / 60, 2),
            "whole_run_compile_seconds": round(read_compile_seconds(trace_directory), 1),
            "whole_run_data_wait_percent": round(100 * _read_max_data_wait(root), 2),
        }
