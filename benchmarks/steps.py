"""The training steps of both papers' networks: time, memory, and agreement with fp32."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from benchmarks import ddb_steps, diga_steps
from benchmarks.config import BenchmarkConfig, Workload
from benchmarks.paired_timing import compare_timings, summarize_timings

STEP_MODULES = {
    "dpdb": ddb_steps,
    "ckd": ddb_steps,
    "diga_warm_up": diga_steps,
    "diga_self_training": diga_steps,
    **dict.fromkeys(diga_steps.ENCODERS, diga_steps),
}
MAX_LOSS_ERROR, MIN_GRADIENT_COSINE = 0.02, 0.95
GRADIENT_STRIDE = 97  # gradients are compared at every 97th element


def build_workload(method: str, is_optimized: bool, config: BenchmarkConfig) -> Workload:
    """Step 0 returns its losses, and a sample of its gradient."""
    module = STEP_MODULES[method]
    build_step = module.build_optimized_step if is_optimized else module.build_reference_step
    network, step = build_step(method, config)

    def run_workload(index: int) -> object:
        if index:
            step(index)
            return None
        samples: list[np.ndarray] = []

        def sample_gradients(*_: object) -> None:
            gradients = (weight.grad for weight in network.parameters() if weight.grad is not None)
            samples.extend(
                gradient.flatten()[::GRADIENT_STRIDE].cpu().numpy().copy() for gradient in gradients
            )

        with register_optimizer_step_pre_hook(sample_gradients):
            losses = step(0)
        return [float(loss) for loss in losses], np.concatenate(samples)

    return run_workload


def _compute_agreement(reference: Any, optimized: Any) -> tuple[float, float]:
    """The largest relative error of a loss, and the cosine between the gradients."""
    error = np.abs(np.divide(optimized[0], reference[0]) - 1).max()
    cosine = torch.cosine_similarity(torch.tensor(reference[1]), torch.tensor(optimized[1]), dim=0)
    return round(float(error), 4), round(float(cosine), 4)


def measure_step(method: str, config: BenchmarkConfig) -> dict[str, object]:
    reference, optimized = compare_timings(
        partial(build_workload, method, False), partial(build_workload, method, True), config
    )
    error, cosine = _compute_agreement(reference.first_output, optimized.first_output)
    return summarize_timings(f"{method}_step", reference, optimized) | {
        f"{method}_tuned_peak_gb": round(optimized.peak_bytes / 1e9, 2),
        f"{method}_memory_ratio": round(optimized.peak_bytes / reference.peak_bytes, 2),
        f"{method}_loss_error": error,
        f"{method}_gradient_cosine": cosine,
        f"{method}_agrees_with_fp32": error <= MAX_LOSS_ERROR and cosine >= MIN_GRADIENT_COSINE,
    }
