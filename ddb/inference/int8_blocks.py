"""Run a vision transformer's blocks in int8 on the CPU, through ONNX Runtime."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np
import torch
from onnx import GraphProto, helper
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from ddb.inference.int8_graph import OPSET_VERSION, build_block_graph, is_supported_block
from ddb.inference.onnx_session import create_session


class Int8Block(nn.Module):
    """Each sequence is quantized and run alone, on one thread.

    Its result therefore depends on neither the rest of the batch nor the thread count.
    """

    def __init__(self, serialized_model: bytes) -> None:
        super().__init__()
        self.serialized_model = serialized_model
        # Without arenas, all blocks reuse the same memory.
        self.session = create_session(serialized_model, thread_count=1, use_arena=False)
        self.input_name = self.session.get_inputs()[0].name

    @classmethod
    def from_graph(cls, graph: GraphProto) -> Self:
        opsets = [helper.make_opsetid("", OPSET_VERSION)]
        model = helper.make_model_gen_version(graph, opset_imports=opsets)
        return cls(model.SerializeToString())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.serialized_model,)  # a session cannot be pickled

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a session is immutable and thread-safe, so replicas share it

    def forward(self, tokens: Tensor) -> Tensor:
        """Map (N, tokens, channels) float32 to the same shape, on up to torch's thread count."""
        inputs = tokens.numpy(force=True)
        outputs = np.empty(inputs.shape, np.float32)

        def run_sequence(index: int) -> None:
            (outputs[index],) = self.session.run(None, {self.input_name: inputs[index]})

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(run_sequence, range(len(inputs))))
        return torch.from_numpy(outputs)


def generate_block_graphs(network: nn.Module) -> Iterator[GraphProto]:
    """Yield the int8 graph of each supported block. It has the block's name in `network`."""
    for name, module in list(network.named_modules()):
        for index, block in enumerate(module.blocks if type(module) is VisionTransformer else ()):
            if is_supported_block(block):
                yield build_block_graph(block, f"{name}.blocks.{index}", is_first=index == 0)


def convert_blocks_to_int8(network: nn.Module) -> int:
    """Replace the supported blocks of a float32 CPU network, and return their count."""
    block_count = 0
    for graph in generate_block_graphs(network):
        network.set_submodule(graph.name, Int8Block.from_graph(graph))
        block_count += 1
    return block_count
