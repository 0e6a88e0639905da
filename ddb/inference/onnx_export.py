"""Export a model to ONNX, and verify the export against torch."""

import contextlib
import io
import json
import logging
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxscript import ir
from torch import Tensor, nn

from ddb.core.errors import UserError
from ddb.core.filesystem import compute_sha256
from ddb.core.upsampling import upsample
from ddb.inference.onnx_session import create_session
from ddb.models.segmenter import Segmenter
from ddb.models.serialization import ModelBundle

PRODUCER_NAME = "ddb"
DYNAMIC_AXES = {0: "batch", 2: "height", 3: "width"}
MIN_AGREEMENT = 0.999
# Protobuf's limit is 2 GiB. The rest is for the graph.
MAX_EMBEDDED_WEIGHT_BYTES = 2**31 - 2**26


class OnnxExportWrapper(nn.Module):
    def __init__(self, network: Segmenter) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """(B, C, H, W) in [0, 1], to (B, K, H, W) logits and a (B, H, W) uint8 mask."""
        logits = self.network.compute_logits(images, images.shape[-2:])
        # TensorRT casts to uint8 only from float32 and float16.
        return logits, logits.argmax(1).float().to(torch.uint8)


def _build_input_shape(
    network: Segmenter, batch_size: int, height: int, width: int
) -> tuple[int, ...]:
    """An input shape above the network's minimum size, so a windowed one has several windows."""
    return batch_size, len(network.mean), network.min_size + height, network.min_size + width


def convert_to_onnx(model: ModelBundle, opset_version: int | None = None) -> ir.Model:
    network, metadata = model
    dynamic_shapes = dict.fromkeys(DYNAMIC_AXES, torch.export.Dim.DYNAMIC)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            program = torch.onnx.export(
                OnnxExportWrapper(network).eval(),
                (torch.rand(_build_input_shape(network, 2, 269, 357)),),
                input_names=["images"],
                output_names=["logits", "mask"],
                dynamic_shapes=(dynamic_shapes,),
                opset_version=opset_version,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise _build_export_error(model, str(error.__cause__ or error)) from None
    assert program is not None
    graph = program.model.graph
    sizes = list(graph.inputs[0].shape or ())
    program.rename_axes({str(sizes[axis]): name for axis, name in DYNAMIC_AXES.items()})
    program.model.producer_name = PRODUCER_NAME
    program.model.metadata_props.update(
        classes=json.dumps(metadata.classes.names),
        colors=json.dumps(metadata.classes.colors),
        original_size=json.dumps(metadata.original_size),
        target_intensities=json.dumps(
            {name: target.dump_intensity() for name, target in metadata.target_intensities.items()}
        ),
        test_zooms=json.dumps(metadata.model.test_zooms),
        scale=metadata.scale.model_dump_json(),
        **{key: json.dumps(value) for key, value in metadata.dump_intensity().items()},
    )
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program.model


def save_onnx(exported: ir.Model, path: Path) -> Path | None:
    """Write `exported` to `path`. Returns the external data file, if its weights need one.

    That file is named after its checksum, so no graph ever loads another export's weights.
    """
    tensors = [value.const_value for value in exported.graph.initializers.values()]
    if sum(tensor.nbytes for tensor in tensors if tensor is not None) <= MAX_EMBEDDED_WEIGHT_BYTES:
        ir.save(exported, path, "protobuf")
        return None
    unnamed_path = path.with_name(f"{path.name}.data")
    ir.save(exported, path, "protobuf", external_data=unnamed_path.name)
    data_path = unnamed_path.rename(
        path.with_name(f"{path.name}.{compute_sha256(unnamed_path)[:16]}.data")
    )
    proto = onnx.load(path, "protobuf", load_external_data=False)
    for tensor in proto.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = data_path.name
    path.write_bytes(proto.SerializeToString())
    return data_path


def generate_probe_batches(network: Segmenter) -> Iterator[Tensor]:
    """Yield seeded (B, C, H, W) noise in [0, 1], in three shapes, the cheapest first."""
    generator = torch.Generator().manual_seed(0)
    large_shape = _build_input_shape(network, 1, 186, 326)
    for shape in ((1, large_shape[1], 64, 96), (3, large_shape[1], 101, 77), large_shape):
        smooth_noise = upsample(torch.rand(*shape[:2], 7, 9, generator=generator), shape[2:])
        yield torch.lerp(smooth_noise, torch.rand(shape, generator=generator), 0.2)


def run_export_on_batches(
    model: ModelBundle, exported: Path | bytes, batches: Iterable[Tensor]
) -> Iterator[tuple[Tensor, np.ndarray, np.ndarray]]:
    """Yield each of `batches` with the export's (B, K, H, W) logits and (B, H, W) mask."""
    session = None
    for images in batches:
        try:
            session = session or create_session(exported, torch.get_num_threads())
            logits, mask = session.run(None, {"images": images.numpy()})
        except Exception as error:  # its errors have no common base
            raise _build_export_error(model, str(error)) from None
        if logits.shape != (len(images), len(model.metadata.classes.names), *images.shape[2:]):
            raise _build_export_error(
                model, f"its logits have shape {logits.shape} for images of {tuple(images.shape)}"
            )
        yield images, logits, mask


def measure_onnx_agreement(model: ModelBundle, exported: Path | bytes) -> float:
    """The minimum, over several input sizes, of the pixel agreement of ONNX Runtime and torch."""
    agreements, batches = [], generate_probe_batches(model.network)
    for images, logits, mask in run_export_on_batches(model, exported, batches):
        height, width = images.shape[2:]
        expected = model.network.compute_logits(images, (height, width)).numpy(force=True)
        # Compare logits too: a model may predict one class everywhere, whatever its layers compute.
        if np.abs(logits - expected).max() > 0.01 * np.ptp(expected):
            raise _build_export_error(
                model, f"its logits differ from torch's at {width}x{height} pixels"
            )
        agreements.append((mask == expected.argmax(1)).mean())
    if min(agreements) < MIN_AGREEMENT:
        raise _build_export_error(
            model, f"its masks equal torch's on only {min(agreements):.2%} of the pixels"
        )
    return min(agreements)


def _build_export_error(model: ModelBundle, reason: str) -> UserError:
    config = model.metadata.model
    return UserError(
        f"{config.architecture} on {config.encoder} does not export with free image sizes "
        f"({reason.strip().splitlines()[0][:200]}); use `ddb predict` or MLflow's server, or train "
        "another network"
    )
