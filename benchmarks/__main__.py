"""Time ddb against the reference implementation: python -m benchmarks [PART...]

It needs neither MLflow, DVC nor any download.
"""

import argparse
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch

from benchmarks import passes, peak_flops, stage, steps
from benchmarks.config import CPU_CONFIG, GPU_CONFIG, BenchmarkConfig
from benchmarks.results import record_results
from ddb.engine.config import RuntimeConfig

BENCHMARKS: dict[str, Callable[[BenchmarkConfig], dict[str, object]]] = {
    "ceiling": peak_flops.measure_peak_flops,
    **{name: partial(steps.measure_step, name) for name in steps.STEP_MODULES},
    "stage": stage.measure_stage,
    **{name: partial(passes.measure_pass, name) for name in passes.PASSES},
}


def run_benchmarks(parts: Iterable[str], config: BenchmarkConfig, prefix: str = "") -> bool:
    """Return whether every optimized step agreed with the fp32 reference."""
    all_agree = True
    for part in parts:
        results = BENCHMARKS[part](config)
        record_results({prefix + name: value for name, value in results.items()})
        all_agree &= bool(results.get(f"{part}_agrees_with_fp32", True))
    return all_agree


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(BENCHMARKS)}; default: all")
    parser.add_argument(
        "--compile", choices=["auto", "true", "false", "blocks", "cuda_graphs"], default="auto"
    )
    parser.add_argument("--recompute", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.parts) - BENCHMARKS.keys():
        parser.error(f"there is no part {unknown.pop()}")
    runtime_config = RuntimeConfig(compile=options.compile, recompute=options.recompute)
    config = replace(
        GPU_CONFIG if torch.cuda.is_available() else CPU_CONFIG, runtime_config=runtime_config
    )
    sys.exit(
        None if run_benchmarks(options.parts or BENCHMARKS, config) else "A step differs from fp32."
    )
