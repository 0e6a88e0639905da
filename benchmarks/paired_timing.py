"""Time the reference and ddb in alternation, so that background load affects both equally."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.config import BenchmarkConfig, Workload
from ddb.engine.runtime import disable_malloc_trim

WorkloadFactory = Callable[[BenchmarkConfig], Workload]


class TimingResult(NamedTuple):
    seconds: float  # median per call
    peak_bytes: int  # on a CPU: resident memory above the level after imports
    first_output: object
    last_output: object


class BenchmarkWorker:
    """Runs in its own process, so that it has its own allocator and caches."""

    instance: "BenchmarkWorker"

    def __init__(self, build: WorkloadFactory, config: BenchmarkConfig, is_optimized: bool) -> None:
        multiprocessing.set_start_method("fork", force=True)  # the same for both data loaders
        self.on_gpu, self.idle_bytes = torch.cuda.is_available(), 0
        self.idle_bytes = self.read_peak_bytes()
        if is_optimized:
            disable_malloc_trim()
        else:
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
        torch.manual_seed(0)
        self.workload, self.warmup, self.call_count = build(config), config.warmup_calls, 0

    def read_peak_bytes(self) -> int:
        if self.on_gpu:
            return torch.cuda.max_memory_reserved()  # which includes the pools of CUDA graphs
        # Not getrusage, whose peak a process inherits from its parent.
        peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        return int(peak) * 1024 - self.idle_bytes

    def time_calls(self, calls: int) -> tuple[float, int, object]:
        if self.on_gpu and self.call_count == self.warmup:  # cuDNN autotuning uses all free memory
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        results = [self.workload(self.call_count + index) for index in range(calls)]
        self.call_count += calls
        if self.on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls, self.read_peak_bytes(), results[-1]


def _start_worker(build: WorkloadFactory, config: BenchmarkConfig, is_optimized: bool) -> None:
    BenchmarkWorker.instance = BenchmarkWorker(build, config, is_optimized)


def _time_calls(calls: int) -> tuple[float, int, object]:
    return BenchmarkWorker.instance.time_calls(calls)


def _stop_worker() -> None:
    del BenchmarkWorker.instance  # stops its data loader workers


def compare_timings(
    reference: WorkloadFactory, optimized: WorkloadFactory, config: BenchmarkConfig
) -> tuple[TimingResult, TimingResult]:
    context = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, context) as reference_pool,
        ProcessPoolExecutor(1, context) as optimized_pool,
    ):
        futures = (
            reference_pool.submit(_start_worker, reference, config, False),
            optimized_pool.submit(_start_worker, optimized, config, True),
        )
        for future in futures:
            future.result()
        schedule = [1] * config.warmup_calls + [config.calls_per_round] * config.round_count
        rounds = [
            [pool.submit(_time_calls, calls).result() for pool in (reference_pool, optimized_pool)]
            for calls in schedule
        ]
        for pool in (reference_pool, optimized_pool):
            pool.submit(_stop_worker).result()
    first, second = (
        TimingResult(
            statistics.median(timing[0] for timing in timings[config.warmup_calls :]),
            timings[-1][1],
            timings[0][2],
            timings[-1][2],
        )
        for timings in zip(*rounds, strict=True)
    )
    return first, second


def summarize_timings(
    name: str, reference: TimingResult, optimized: TimingResult
) -> dict[str, object]:
    return {
        f"{name}_plain_seconds": round(reference.seconds, 4),
        f"{name}_tuned_seconds": round(optimized.seconds, 4),
        f"{name}_speedup": round(reference.seconds / optimized.seconds, 2),
    }
