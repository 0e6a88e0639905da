"""A preset's DPDB step: its time, its share of the peak matmul rate, and its costliest kernels."""

import time
from dataclasses import replace

import torch
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.config import BenchmarkConfig, StepRunner, build_step_runner
from benchmarks.ddb_steps import MASK_GENERATOR
from benchmarks.peak_flops import measure_gflops
from ddb.core.batch import LabeledBatch, SampleContext, UnlabeledBatch
from ddb.engine.config import TrainConfig
from ddb.engine.data_loader import build_data_loader
from ddb.engine.runtime import Runtime, build_runtime
from ddb.methods.dpdb import Bridge, Dpdb, DpdbConfig, DpdbSampler
from ddb.models.config import ModelConfig
from ddb.project.template import load_preset

PROFILE_ROW_COUNT = 40


class _FixedCropSampler[Crops: (LabeledBatch, UnlabeledBatch)]:
    def __init__(self, crops: Crops) -> None:
        self.crops: Crops = crops
        self.crop_size = crops.images.shape[1], crops.images.shape[2]

    def __call__(self, context: SampleContext) -> Crops:
        return type(self.crops)(*(field[context.sample_index] for field in self.crops))


def _build_step(preset: str, config: BenchmarkConfig, runtime: Runtime) -> StepRunner:
    values = load_preset(preset)
    dpdb_config, source = DpdbConfig(**values["dpdb"]), config.generate_crops()
    target = UnlabeledBatch(config.generate_crops().images, torch.ones_like(source.labels).bool())
    sampler = DpdbSampler(
        _FixedCropSampler(source), _FixedCropSampler(target), MASK_GENERATOR, dpdb_config
    )
    (batch,) = build_data_loader(sampler, 0, range(1), config.batch_size, runtime)
    network = config.build_network(ModelConfig(**values["model"]))
    method = Dpdb(network, Bridge(MASK_GENERATOR), dpdb_config, runtime)
    return build_step_runner(method, batch, TrainConfig(**values["train"]), runtime)


def _time_steps(runner: StepRunner, steps: range) -> float:
    start = time.perf_counter()
    for step in steps:
        runner.run_step(step)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def profile_step(name: str, preset: str, config: BenchmarkConfig) -> dict[str, object]:
    """Print the profile. The names of the results start with `name`."""
    runtime = build_runtime(config.runtime_config, load_preset(preset)["train"]["steps"])
    on_gpu = runtime.device.type == "cuda"
    eager_runtime = replace(runtime, compiled=False, compiled_blocks=False)
    with FlopCounterMode(display=False) as counter:
        _build_step(preset, config, eager_runtime).run_step(0)
    runner = _build_step(preset, config, runtime)
    warmup_seconds = _time_steps(runner, range(config.warmup_calls))
    if on_gpu:  # cuDNN autotuning uses all free memory
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    steps = range(config.warmup_calls, config.warmup_calls + config.calls_per_round)
    seconds = _time_steps(runner, steps) / len(steps)
    with profile() as profiler:
        _time_steps(runner, range(steps.stop, steps.stop + 1))
    sort_key = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    print(profiler.key_averages().table(sort_key, PROFILE_ROW_COUNT, max_name_column_width=90))
    peak_gb = torch.cuda.max_memory_reserved() / 1e9
    peak_flops = 1e9 * measure_gflops(config, runtime.precision)
    return {
        f"{name}_is_compiled": runtime.compiled,
        f"{name}_has_compiled_blocks": runtime.compiled_blocks,
        f"{name}_warmup_seconds": round(warmup_seconds, 1),
        f"{name}_step_seconds": round(seconds, 4),
        f"{name}_share_of_peak_flops": round(counter.get_total_flops() / seconds / peak_flops, 3),
        f"{name}_peak_gpu_gb": round(peak_gb, 2),
    }
