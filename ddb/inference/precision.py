"""Prepare a network for prediction in the requested precision."""

from dataclasses import replace
from typing import Literal, cast

import torch

from ddb.core.errors import UserError
from ddb.engine.runtime import PRECISIONS, Runtime
from ddb.models.config import ModelConfig
from ddb.models.segmenter import Segmenter
from ddb.models.serialization import ModelBundle

Precision = Literal["auto", "int8", "bf16", "fp16", "fp32"]
# `auto` selects int8 only where its accuracy and speed are known. On Arm, a matrix unit may make
# float32 the faster one.
AUTO_INT8_ENCODER = "tu-vit_small_patch14_dinov2.lvd142m"
AUTO_INT8_CPU_CAPABILITIES = ("AVX2", "AVX512")


def select_precision(requested: Precision, runtime: Runtime, config: ModelConfig) -> Precision:
    """Resolve `auto`, given the `runtime` of the device's own default precision."""
    on_cpu = runtime.device.type == "cpu"
    if requested == "int8" and not on_cpu:
        raise UserError(
            f"precision = 'int8' runs only on a CPU, and the device is {runtime.device}; "
            "set the device to 'cpu', or choose another precision"
        )
    if requested != "auto":
        return requested
    if (
        on_cpu
        and runtime.precision == torch.float32
        and torch.backends.cpu.get_cpu_capability() in AUTO_INT8_CPU_CAPABILITIES
        and (config.architecture, config.encoder) == ("frozen", AUTO_INT8_ENCODER)
    ):
        return "int8"
    return cast(Precision, {dtype: name for name, dtype in PRECISIONS.items()}[runtime.precision])


def prepare_network(model: ModelBundle, runtime: Runtime, precision: Precision) -> Segmenter:
    """Convert the network of `model` in place. In int8, all but its blocks stay in float32."""
    if precision == "int8":
        from ddb.inference.int8_blocks import convert_blocks_to_int8  # imports ONNX Runtime

        if not convert_blocks_to_int8(model.network):
            config = model.metadata.model
            raise UserError(
                f"precision = 'int8' needs a plain vision transformer, such as DINOv2, and the "
                f"model is {config.architecture} on {config.encoder}; choose another precision, "
                "or quantize a CNN with `ddb export --int8`"
            )
    dtype = torch.float32 if precision == "int8" else PRECISIONS[precision]
    return replace(runtime, precision=dtype).prepare_for_inference(model.network)
