"""This machine's peak matmul throughput: an upper bound for any convolution."""

import time

import torch

from benchmarks.config import BenchmarkConfig


def measure_gflops(config: BenchmarkConfig, precision: torch.dtype) -> int:
    on_gpu = config.device.type == "cuda"
    side, durations = 8192 if on_gpu else 2048, []
    matrix = torch.randn(side, side, device=config.device).to(precision)
    for _ in range(12):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        durations.append(time.perf_counter() - start)
    return round(2 * side**3 / min(durations) / 1e9)


def measure_peak_flops(config: BenchmarkConfig) -> dict[str, object]:
    runtime = config.build_runtime()
    on_gpu = runtime.device.type == "cuda"
    torch.backends.cuda.matmul.allow_tf32 = True
    device = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    results: dict[str, object] = {
        "setting": f"{config.batch_size} crops of {config.crop_side} px, {device}, "
        f"{runtime.precision}, "
        f"compiled: {runtime.compiled}, torch {torch.__version__}",
        "fp32_ceiling_gflops": measure_gflops(config, torch.float32),
    }
    if runtime.precision == torch.bfloat16:  # emulated, one product takes over a minute
        results["bf16_ceiling_gflops"] = measure_gflops(config, torch.bfloat16)
    return results
