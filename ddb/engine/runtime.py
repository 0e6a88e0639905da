"""Selection of the device, precision and compilation mode."""

import ctypes
import os
import platform
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ddb.core.distributed import SINGLE_PROCESS, ProcessGroup
from ddb.core.errors import UserError
from ddb.engine.config import RuntimeConfig
from ddb.engine.gpu_diagnostics import find_gpu_problem
from ddb.models.activation_checkpointing import enable_activation_checkpointing
from ddb.models.block_compilation import compile_transformer_blocks
from ddb.models.conv_bn_fusion import fuse_batch_norms
from ddb.models.cpu_convolution import convert_cpu_convolutions
from ddb.models.mixed_precision import MixedPrecisionModule
from ddb.models.segmenter import Segmenter
from ddb.models.sync_batch_norm import convert_sync_batch_norm

PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# The step counts that amortize compiling a whole step, and compiling one transformer block.
MIN_STEPS_TO_COMPILE, MIN_STEPS_TO_COMPILE_BLOCKS = 5000, 1000


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: torch.dtype = torch.float32
    compiled: bool = False
    worker_count: int = 0
    cuda_graphs: bool = False
    recompute: bool = False
    process_group: ProcessGroup = SINGLE_PROCESS
    compiled_blocks: bool = False  # only the transformer blocks of a trained encoder

    def move_to_device[Module: MixedPrecisionModule](self, network: Module) -> Module:
        network.precision = self.precision
        return network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def prepare_for_training(self, network: Segmenter) -> Segmenter:
        if self.process_group.world_size > 1:
            convert_sync_batch_norm(network, self.process_group)
        if self.recompute:
            enable_activation_checkpointing(network.encoder)
        if self.compiled_blocks:
            compile_transformer_blocks(network.encoder)
        self._select_convolutions(network)
        return self.move_to_device(network).train()

    def prepare_for_inference(self, network: Segmenter) -> Segmenter:
        """Fuse, cast and move a CPU network. Afterward it can only predict, and cannot be saved."""
        fuse_batch_norms(network)
        for layer in network.modules():
            if type(layer) in (nn.Conv2d, nn.Linear):  # autocast would cast them in every pass
                layer.to(self.precision)
        self._select_convolutions(network)
        return self.move_to_device(network).requires_grad_(False)

    def _select_convolutions(self, network: Segmenter) -> None:
        if self.device.type == "cpu" and self.precision != torch.float16:
            convert_cpu_convolutions(network)

    def upload_tensors[Tensors](self, tensors: Tensors) -> Tensors:
        return tree_map_only(Tensor, lambda item: item.to(self.device, non_blocking=True), tensors)

    def compile[Function: Callable[..., Any]](self, function: Function) -> Function:
        if not self.compiled:
            return function
        mode = "reduce-overhead" if self.cuda_graphs else None
        return cast(Function, torch.compile(function, dynamic=False, mode=mode))


def build_runtime(
    config: RuntimeConfig, steps: int = 0, process_group: ProcessGroup = SINGLE_PROCESS
) -> Runtime:
    """`steps` is the number of training steps to run; 0 for inference."""
    device = select_device(config, is_distributed=process_group.world_size > 1)
    on_gpu = device.type == "cuda"
    if on_gpu:
        set_cudnn_benchmark(steps > 0)
    mode = _select_compile_mode(device, steps) if config.compile == "auto" else config.compile
    # Blocks hold no collectives. In a whole step, one process's fallback could reorder them.
    is_independent = mode == "blocks" or process_group.world_size == 1
    if config.compile == "auto" and mode and is_independent:
        enable_eager_fallback()
    precision = PRECISIONS.get(config.precision) or _select_precision(device)
    if len(set(process_group.all_gather_object(precision))) > 1:
        raise UserError("runtime.precision = 'auto' differs by device; set bf16, fp16 or fp32")
    return Runtime(
        device,
        precision,
        # Compilation may reorder collectives, so all processes compile or none does.
        compiled=all(process_group.all_gather_object(mode in (True, "cuda_graphs"))),
        # On a CPU, data loader workers would compete with the step for cores.
        worker_count=config.workers if on_gpu else 0,
        cuda_graphs=on_gpu and mode == "cuda_graphs",
        recompute=config.recompute,
        process_group=process_group,
        compiled_blocks=mode == "blocks",
    )


def _select_compile_mode(device: torch.device, steps: int) -> Literal["blocks"] | bool:
    """The value of `runtime.compile` that `auto` stands for."""
    has_triton_support = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 7
    if not (has_triton_support and steps >= MIN_STEPS_TO_COMPILE_BLOCKS and can_compile(device)):
        return False
    return steps >= MIN_STEPS_TO_COMPILE or "blocks"


def enable_eager_fallback() -> None:
    """From now on, a function whose compilation fails logs a warning and runs eagerly."""
    from torch._dynamo import config as dynamo_config
    from torch._functorch import config as functorch_config

    dynamo_config.suppress_errors = True
    # By default a backward graph is compiled in the backward pass, which has no fallback.
    functorch_config.force_non_lazy_backward_lowering = True


def set_cudnn_benchmark(is_enabled: bool) -> None:
    """cuDNN autotuning helps with fixed training shapes, not with images of varying size."""
    torch.backends.cudnn.benchmark = is_enabled


def can_compile(device: torch.device) -> bool:
    """Many GPU machines lack the C compiler that torch.compile needs."""
    try:
        torch.compile(lambda values: values.sin() + 1)(torch.zeros(8, device=device))
    except Exception as error:
        warnings.warn(f"training without torch.compile, which fails here: {error}", stacklevel=1)
        return False
    return True


def select_device(config: RuntimeConfig, is_distributed: bool = False) -> torch.device:
    """Select a device and make it current. If `is_distributed`, LOCAL_RANK offsets its index."""
    name = config.device
    if name == "cpu":
        return torch.device("cpu")
    first_index, device_count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    index = first_index + (int(os.environ["LOCAL_RANK"]) if is_distributed else 0)
    problem = find_gpu_problem(index if index < device_count else 0)
    if name == "auto" and (problem or not torch.cuda.is_available()):
        return torch.device("cpu")
    if problem:
        raise UserError(f"runtime.device = {name!r}: {problem}")
    if max(index, first_index + config.processes - 1) >= device_count:
        raise UserError(
            f"runtime.device = {name!r}: torch sees {device_count} CUDA devices; "
            + ("use 'auto' or 'cpu'" if first_index >= device_count else "lower runtime.processes")
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _select_precision(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    major = torch.cuda.get_device_capability(device)[0]
    return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32


def disable_malloc_trim() -> None:
    """Stop glibc from unmapping large tensors, which would cause page faults in every step.

    This affects the whole process, so stages and commands call it and the library does not.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
