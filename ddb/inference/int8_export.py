"""Export a model to ONNX with int8 weights and activations."""

import copy
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from onnxscript import ir
from torch import Tensor, nn

from ddb.core.errors import UserError
from ddb.inference.int8_blocks import generate_block_graphs
from ddb.inference.int8_graph import OPSET_VERSION
from ddb.inference.onnx_export import PRODUCER_NAME, convert_to_onnx
from ddb.models.segmenter import Segmenter
from ddb.models.serialization import ModelBundle

PLACEHOLDER_DOMAIN = "ddb"
# A CNN's operators that stay in uint8 between its convolutions.
QUANTIZED_OPERATORS = ["Conv", "Relu", "Clip", "Add", "MaxPool"]


class _BlockPlaceholder(nn.Module):
    """Exports as one node, which names the graph that replaces it."""

    def __init__(self, graph_name: str) -> None:
        super().__init__()
        self.graph_name = graph_name

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.onnx.ops.symbolic(
            f"{PLACEHOLDER_DOMAIN}::Block",
            [tokens],
            {"graph_name": self.graph_name},
            dtype=tokens.dtype,
            shape=tokens.shape,
            version=1,
        )


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterable[Tensor]) -> None:
        self.batches = iter(batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        batch = next(self.batches, None)
        return None if batch is None else {"images": batch.contiguous().numpy()}


def convert_to_int8_onnx(model: ModelBundle, calibration_batches: Iterable[Tensor]) -> ir.Model:
    """Only a CNN uses `calibration_batches`, which are (1, C, H, W) images in [0, 1]."""
    if graphs := {graph.name: graph for graph in generate_block_graphs(model.network)}:
        proto = _export_transformer(model, graphs)
    elif _has_convolutional_encoder(model.network):
        proto = _export_cnn(model, calibration_batches)
    else:
        config = model.metadata.model
        raise UserError(
            f"--int8 needs a CNN or a plain vision transformer, and the model is "
            f"{config.architecture} on {config.encoder}; omit --int8"
        )
    proto.producer_name = PRODUCER_NAME
    return ir.from_proto(proto)


def _export_transformer(model: ModelBundle, graphs: dict[str, onnx.GraphProto]) -> onnx.ModelProto:
    """Each block is a Scan over the windows, so a batch's images share no quantization range."""
    network = copy.deepcopy(model.network)
    for name in graphs:
        network.set_submodule(name, _BlockPlaceholder(name))
    proto = ir.to_proto(convert_to_onnx(model._replace(network=network), OPSET_VERSION))
    for graph in graphs.values():  # all test zooms use the same weights
        proto.graph.initializer.extend(graph.initializer)
        del graph.initializer[:]
    for node in proto.graph.node:
        if node.domain == PLACEHOLDER_DOMAIN:
            body = graphs[onnx.helper.get_node_attr_value(node, "graph_name").decode()]
            node.CopyFrom(
                onnx.helper.make_node(
                    "Scan", node.input, node.output, node.name, body=body, num_scan_inputs=1
                )
            )
    (opset,) = [opset for opset in proto.opset_import if opset.domain == PLACEHOLDER_DOMAIN]
    proto.opset_import.remove(opset)
    return proto


def _has_convolutional_encoder(network: Segmenter) -> bool:
    """Whether convolutions hold most of the encoder's weights."""
    convolutions = [layer for layer in network.encoder.modules() if isinstance(layer, nn.Conv2d)]
    total_count = sum(weights.numel() for weights in network.encoder.parameters())
    return 2 * sum(layer.weight.numel() for layer in convolutions) > total_count


def _export_cnn(model: ModelBundle, batches: Iterable[Tensor]) -> onnx.ModelProto:
    """Static quantization: each activation's range is its extremes over `batches`."""
    proto = ir.to_proto(convert_to_onnx(model))
    with TemporaryDirectory() as directory, _disable_log_warnings():
        path = Path(directory, "int8.onnx")
        quantization.quantize_static(
            proto,
            path,
            _CalibrationReader(batches),
            nodes_to_quantize=_list_quantized_nodes(proto.graph),
            op_types_to_quantize=QUANTIZED_OPERATORS,
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # 7-bit weights, whose products cannot saturate without VNNI
        )
        return onnx.load(path)


@contextmanager
def _disable_log_warnings() -> Iterator[None]:
    """The quantizer gives the root logger advice on its own API, which a user cannot follow."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _list_quantized_nodes(graph: onnx.GraphProto) -> list[str]:
    """The nodes from the first convolution up to the classifier, whose logits stay in float32."""
    names, is_inside = [], False
    for node in graph.node:
        if node.op_type == "Conv":
            is_inside = "classifier" not in node.input[1]
        if is_inside and node.op_type in QUANTIZED_OPERATORS:
            names.append(node.name)
    return names
