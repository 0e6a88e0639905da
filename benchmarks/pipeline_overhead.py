"""Time a pipeline's fixed costs: python -m benchmarks.pipeline_overhead [--baseline CHECKOUT]

With one training step of a tiny network on tiny data, `dvc repro` spends its time on DVC,
start-up, MLflow and the report.
"""

import argparse
import os
import shutil
import statistics
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.process_usage import ProcessUsage, measure_python
from benchmarks.results import record_results
from ddb.core.paths import PACKAGE_DIRECTORY
from ddb.studies.subprocesses import build_stage_environment
from ddb.tracking.backend import TELEMETRY_OPT_OUT

# Every release has these keys.
SETTINGS = [
    "model={architecture: fpn, encoder: tu-test_resnet, pretrained: false, test_zooms: [1], "
    "options: {decoder_pyramid_channels: 32, decoder_segmentation_channels: 32}}",
    "generate.day={look: day, train: 6, val: 0, seed: 1}",
    "generate.dusk={look: dusk, train: 4, val: 2, seed: 2}",
    "data.scale.short=48",
    "sampling.crop=64",
    "train.steps=1",
    "ckd.start=pretrained",
    "ckd.length=1",
    "train.batch_size=2",
    "runtime.device=cpu",
]
DISABLED_STAGE, DISABLED_RUN_COUNT = "oracle", 5


def measure_overhead(checkout: Path) -> dict[str, float]:
    """The wall and CPU seconds of a new project that runs the `ddb` of `checkout`."""
    # Without the MLFLOW_ variables, the project logs to its own store and not to a user's server.
    environment = {
        k: v for k, v in build_stage_environment().items() if not k.startswith("MLFLOW_")
    }
    environment |= TELEMETRY_OPT_OUT | {"PYTHONPATH": os.fspath(checkout.resolve())}
    with TemporaryDirectory() as temporary:
        root = Path(temporary, "project")

        def measure(directory: Path, *arguments: object) -> ProcessUsage:
            return measure_python(
                directory, "-m", *arguments, env=environment, stdout=subprocess.DEVNULL
            )

        measure(root.parent, "ddb", "init", root, *(f"--set={setting}" for setting in SETTINGS))
        usages = {
            "repro": [measure(root, "dvc", "repro")],
            "up_to_date_repro": [measure(root, "dvc", "repro")],
            "disabled_stage": [],
        }
        for _ in range(DISABLED_RUN_COUNT):
            shutil.rmtree(root / "outputs" / DISABLED_STAGE)  # as DVC does
            usages["disabled_stage"].append(measure(root, f"pipelines.{DISABLED_STAGE}"))
    return {
        f"{name}_{field}": round(statistics.median(getattr(run, field) for run in runs), 2)
        for name, runs in usages.items()
        for field in ("wall_seconds", "cpu_seconds")
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="another checkout of ddb to compare with")
    baseline_checkout = parser.parse_args().baseline
    seconds = measure_overhead(PACKAGE_DIRECTORY.parent)
    record_results({"pipeline_overhead": seconds})
    if baseline_checkout:
        baseline = measure_overhead(baseline_checkout)
        ratios = {name: round(seconds[name] / baseline[name], 2) for name in seconds}
        record_results({"pipeline_overhead_baseline": baseline, "pipeline_overhead_ratio": ratios})
