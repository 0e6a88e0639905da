"""The device and precision of a stage."""

import torch

from ddb.core.batch import Size
from ddb.core.console import log_info
from ddb.core.distributed import SINGLE_PROCESS, ProcessGroup
from ddb.core.errors import UserError
from ddb.engine.config import RuntimeConfig
from ddb.engine.gpu_diagnostics import find_gpu_problem
from ddb.engine.runtime import PRECISIONS, Runtime, build_runtime

# From either, a stage takes hours or days on a CPU. Every GPU preset reaches both.
GPU_CROP_PIXELS, GPU_STEP_COUNT = 384**2, 5000


def select_runtime(
    config: RuntimeConfig, steps: int = 0, process_group: ProcessGroup = SINGLE_PROCESS
) -> Runtime:
    """`build_runtime`, with its result printed."""
    runtime = build_runtime(config, steps, process_group)
    device = str(runtime.device)
    if runtime.device.type == "cuda":
        device += f" ({torch.cuda.get_device_name(runtime.device)})"
    elif config.device == "auto" and (problem := find_gpu_problem()):
        device += f" (the GPU is not used: {problem})"
    precision = next(name for name, dtype in PRECISIONS.items() if dtype == runtime.precision)
    log_info(f"Device: {device}. Precision: {precision}.")
    return runtime


def validate_training_device(
    config: RuntimeConfig, runtime: Runtime, steps: int, crop: Size
) -> None:
    """`auto` may fall back from an unusable GPU to the CPU only for a small recipe."""
    needs_gpu = steps >= GPU_STEP_COUNT or crop[0] * crop[1] >= GPU_CROP_PIXELS
    fell_back = config.device == "auto" and runtime.device.type == "cpu"
    if fell_back and needs_gpu and (problem := find_gpu_problem()):
        raise UserError(
            f"this recipe needs a GPU, and torch cannot use this machine's: {problem}. "
            "To train on the CPU instead, set runtime.device to cpu"
        )
