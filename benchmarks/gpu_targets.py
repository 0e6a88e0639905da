"""The performance targets on an H100, by the name of the result that measures each."""

import operator
from collections.abc import Mapping

COMPARISONS = {">=": operator.ge, "<=": operator.le}
TARGETS = {
    "dpdb_step_speedup": (">=", 4),
    "ckd_step_speedup": (">=", 5),
    "diga_warm_up_step_speedup": (">=", 3),
    "diga_self_training_step_speedup": (">=", 3),
    "stage_data_wait_percent": ("<=", 3),
    "dpdb_tuned_peak_gb": ("<=", 12),
    "ckd_tuned_peak_gb": ("<=", 12),
    "whole_run_minutes": ("<=", 10),
    "whole_run_compile_seconds": ("<=", 60),
    "whole_run_data_wait_percent": ("<=", 3),
    "profile_gpu_preset_share_of_peak_flops": (">=", 0.35),
    "predict_gpu_speedup": (">=", 3),
}


def format_targets(results: Mapping[str, object]) -> str:
    """One line for each target, with its result."""
    lines = ["Targets on an H100:"]
    for name, (symbol, bound) in TARGETS.items():
        outcome = "not measured"
        if isinstance(value := results.get(name), int | float):
            outcome = f"{value}, {'met' if COMPARISONS[symbol](value, bound) else 'missed'}"
        lines.append(f"  {name} {symbol} {bound}: {outcome}")
    return "\n".join(lines)
