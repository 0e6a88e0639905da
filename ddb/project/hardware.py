"""The choice between the presets `cpu` and `gpu`, and the settings that fit a GPU's memory."""

from typing import NamedTuple

import torch

from ddb.core.errors import UserError
from ddb.engine.gpu_diagnostics import find_gpu_problem

GIB = 2**30
MIN_GPU_MEMORY = 5.5 * GIB  # cards of 6 GB report a little less
# Estimates for a ViT-B in mixed precision, from tensor sizes: weights, optimizer state, teachers
# and the CUDA context; then activations per crop pixel, without and with recomputation.
STATIC_BYTES, PIXEL_BYTES, RECOMPUTED_PIXEL_BYTES, LOGIT_BYTES = 3.5 * GIB, 2400, 800, 16
USABLE_MEMORY_FRACTION = 0.85


class MemorySettings(NamedTuple):
    recompute: bool
    accumulation: int


def get_gpu_memory(device: str = "auto") -> int:
    """In bytes, for a value of `runtime.device`. 0 if it names no available GPU."""
    index = _get_gpu_index(device)
    if device == "cpu" or not torch.cuda.is_available() or index >= torch.cuda.device_count():
        return 0
    return int(torch.cuda.get_device_properties(index).total_memory)


def select_hardware_preset(device: str = "auto") -> tuple[str, str]:
    """`cpu` or `gpu`, and the reason."""
    if device == "cpu":
        return "cpu", "runtime.device is cpu"
    try:
        if problem := find_gpu_problem(_get_gpu_index(device)):
            return "cpu", f"the GPU is not usable: {problem}"
        memory = get_gpu_memory(device)
    except RuntimeError as error:  # a busy GPU must not change the recipe
        raise UserError(
            f"the GPU does not respond ({str(error).splitlines()[0]}); name the preset, cpu or gpu"
        ) from None
    if not memory:
        return "cpu", "there is no CUDA GPU"
    if memory < MIN_GPU_MEMORY:
        return "cpu", f"the GPU has {memory / GIB:.1f} GiB, and gpu needs {MIN_GPU_MEMORY / GIB}"
    return "gpu", f"there is a usable GPU with {memory / GIB:.0f} GiB"


def select_memory_settings(
    memory: int, batch_size: int, crop_area: int, class_count: int
) -> MemorySettings:
    """The first settings that fit `memory` bytes, or else those that need the least."""
    candidates = [MemorySettings(False, 1)] + [
        MemorySettings(True, count)
        for count in range(1, batch_size // 2 + 1)
        if batch_size % count == 0
    ]
    for recompute, accumulation in candidates:
        pixel_bytes = RECOMPUTED_PIXEL_BYTES if recompute else PIXEL_BYTES
        crop_bytes = crop_area * (pixel_bytes + LOGIT_BYTES * class_count)
        if STATIC_BYTES + crop_bytes * batch_size / accumulation <= USABLE_MEMORY_FRACTION * memory:
            return MemorySettings(recompute, accumulation)
    return candidates[-1]


def _get_gpu_index(device: str) -> int:
    index = device.partition(":")[2]
    return int(index) if index.isdecimal() else 0
