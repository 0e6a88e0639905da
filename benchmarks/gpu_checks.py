"""The tests and benchmarks that need a GPU, in order of value: python -m benchmarks.gpu_checks

Each result goes to reports/benchmarks.json as it arrives, and each check's output to
reports/benchmarks/. A check that fails or times out does not stop the others.
"""

import argparse
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.__main__ import run_benchmarks
from benchmarks.check_runner import Check, run_checks
from benchmarks.config import GPU_CONFIG, NO_DROPOUT, BenchmarkConfig
from benchmarks.gpu_targets import format_targets
from benchmarks.pipeline_check import RECIPES, check_pipeline
from benchmarks.results import read_results, record_results
from benchmarks.step_profile import profile_step
from benchmarks.steps import build_workload
from benchmarks.whole_run import measure_whole_run
from ddb.engine.config import RuntimeConfig
from ddb.models.config import ModelConfig
from ddb.models.cyclegan import TranslatorNetworkConfig

REPOSITORY = Path(__file__).parents[1]
TIERS = ("correctness", "speed", "accuracy")
TEST_DIRECTORIES = ("tests/engine", "tests/methods", "tests/models")
TEST_MARKERS = {"cuda_tests": "gpu and not slow", "slow_cuda_tests": "gpu and slow"}
COMPILED_STEPS = ("dpdb", "ckd", "diga_warm_up", "diga_self_training")
BYTES_PER_STEP = 14e9
CHECK_TIMEOUT, TRAINING_TIMEOUT = 600, 3 * 3600  # seconds
TINY_CONFIG = BenchmarkConfig(
    batch_size=2,
    crop_side=64,
    warmup_calls=1,
    round_count=1,
    model=ModelConfig(architecture="fpn", encoder="tu-test_resnet", options=NO_DROPOUT),
    translator=TranslatorNetworkConfig(width=4, blocks=1),
)
Measurement = Callable[[BenchmarkConfig], dict[str, object]]


def _compile_step(method: str, config: BenchmarkConfig) -> dict[str, object]:
    """Fill torch's compile cache. That leaves the GPU idle, so several steps do it at once."""
    if torch.cuda.is_available():
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, BYTES_PER_STEP / total))
    build_workload(method, True, config)(0)
    return {}


def _run_benchmark(name: str, config: BenchmarkConfig) -> dict[str, object]:
    if not run_benchmarks([name], config):
        raise RuntimeError(f"the optimized {name} step differs from fp32")
    return {}


def _profile_step(name: str, preset: str, mode: str, config: BenchmarkConfig) -> dict[str, object]:
    runtime_config = RuntimeConfig(compile=mode if torch.cuda.is_available() else False)
    return profile_step(name, preset, replace(config, runtime_config=runtime_config))


def _measure_prediction(config: BenchmarkConfig) -> dict[str, object]:
    from benchmarks.predict import measure_prediction  # so that a missing decoder fails one check

    return measure_prediction("tiny" if config is TINY_CONFIG else "gpu")


def _check_pipeline(preset: str, config: BenchmarkConfig) -> dict[str, object]:
    return check_pipeline(preset, config.device.type)


def _measure_whole_run(config: BenchmarkConfig) -> dict[str, object]:
    return measure_whole_run(is_tiny=config is TINY_CONFIG)


PIPELINES = {f"pipeline_{preset}": partial(_check_pipeline, preset) for preset in RECIPES}
COMPILATIONS = {f"compile_{method}": partial(_compile_step, method) for method in COMPILED_STEPS}
PROFILES = {
    name: partial(_profile_step, name, preset, mode)
    for name, preset, mode in (
        ("profile_gpu_preset", "gpu", "auto"),
        ("profile_paper", "gta5-cityscapes", "auto"),
        ("profile_gpu_preset_eager", "gpu", "false"),
        ("profile_gpu_preset_compiled", "gpu", "true"),
        ("profile_paper_cuda_graphs", "gta5-cityscapes", "cuda_graphs"),
    )
}
TIMINGS: dict[str, Measurement] = {
    name: partial(_run_benchmark, name)
    for name in ("ceiling", *COMPILED_STEPS, "stage", "prototypes", "evaluation")
} | {"predict": _measure_prediction, **PROFILES}
MEASUREMENTS: dict[str, Measurement] = {**PIPELINES, **COMPILATIONS, **TIMINGS}
MEASUREMENTS["whole_run"] = _measure_whole_run


def plan_checks(options: argparse.Namespace) -> list[tuple[list[Check], int]]:
    """The groups of checks in order, each with the number that run at a time."""

    def build_checks(*names: str, timeout: float = CHECK_TIMEOUT) -> list[Check]:
        arguments = ["-m", "benchmarks.gpu_checks", *["--tiny"] * options.tiny, "--measure"]
        return [Check(name, [*arguments, name], timeout) for name in names]

    test_paths = [str(REPOSITORY / directory) for directory in TEST_DIRECTORIES]
    tests = [
        Check(name, ["-m", "pytest", "-q", "-m", markers, *test_paths], CHECK_TIMEOUT)
        for name, markers in TEST_MARKERS.items()
    ]
    accuracy = ["-m", "benchmarks.accuracy", f"--data={options.data}", "--preset=gpu", "--seeds=0"]
    memory = 0 if options.tiny else torch.cuda.get_device_properties(0).total_memory
    job_count = max(1, int(memory / BYTES_PER_STEP))
    groups = [
        ("correctness", [*tests, *build_checks(*PIPELINES)], 1 if options.tiny else 4),
        ("speed", build_checks(*COMPILATIONS), job_count),
        ("speed", build_checks(*TIMINGS), 1),
        ("speed", build_checks("whole_run", timeout=TRAINING_TIMEOUT), 1),
        ("accuracy", [Check("accuracy", accuracy, TRAINING_TIMEOUT)], 1),
    ]
    known_names = [*TIERS, *(check.name for _, checks, _ in groups for check in checks)]
    if unknown := [name for name in options.names if name not in known_names]:
        sys.exit(f"There is no tier or check {unknown[0]}; allowed: {', '.join(known_names)}")
    if "accuracy" in options.names and not options.data:
        sys.exit("The accuracy tier needs --data, the directory of benchmarks/shifts.yaml's data.")
    names = set(options.names or (TIERS if options.data else TIERS[:-1]))
    return [
        ([check for check in checks if names & {tier, check.name}], group_job_count)
        for tier, checks, group_job_count in groups
    ]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"{', '.join(TIERS)}, or a check; default: all")
    add("--data", type=Path, help="the datasets of the accuracy tier, which is skipped without")
    add("--tiny", action="store_true", help="tiny networks, to test this driver on a CPU")
    add("--measure", choices=MEASUREMENTS, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.measure:
        record_results(MEASUREMENTS[options.measure](TINY_CONFIG if options.tiny else GPU_CONFIG))
        return
    if not options.tiny and not torch.cuda.is_available():
        sys.exit("torch sees no CUDA GPU; `make bench` times a CPU.")
    groups = plan_checks(options)
    failed_names = [name for group in groups for name in run_checks(*group)]
    if not options.tiny:
        print(format_targets(read_results()))
    if failed_names:
        sys.exit(f"These checks did not pass: {', '.join(failed_names)}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the checks are killed too
    main()
