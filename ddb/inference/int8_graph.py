"""The ONNX graph of one transformer block, with int8 matrix products.

It is built from the weights directly, in milliseconds; `torch.onnx.export` takes seconds a block.
"""

from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from timm.layers import Attention, DropPath, LayerNorm, LayerScale, Mlp
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional as F

OPSET_VERSION = 20  # the first with Gelu
MAX_INT8, MAX_UINT8 = 127, 255
GELU_ZERO_POINT, GELU_MINIMUM = 32, -0.171
# The layers of a block, by name, that the graph computes or may omit in eval mode.
SUPPORTED_LAYERS: dict[str, tuple[type[nn.Module], ...]] = {
    "": (Block,),
    "attn": (Attention,),
    "mlp": (Mlp,),
    "mlp.act": (nn.GELU,),
    **dict.fromkeys(["norm1", "norm2"], (LayerNorm, nn.LayerNorm)),
    **dict.fromkeys(["attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"], (nn.Linear,)),
    **dict.fromkeys(["ls1", "ls2"], (LayerScale, nn.Identity)),
}


def is_supported_block(module: nn.Module) -> bool:
    """Whether `module` is timm's plain pre-norm block, as in ViT and DINOv2."""
    return all(
        type(layer) in SUPPORTED_LAYERS.get(name, (nn.Identity, nn.Dropout, DropPath))
        for name, layer in module.named_modules()
    )


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Map (outputs, inputs) weights to int8 values, and each output's (outputs,) float32 scale.

    Without VNNI, x86 adds the uint8 x int8 products of inputs 2i and 2i + 1 in saturating int16.
    The sum of such a pair is therefore at most 128 after rounding, and 255 * 128 fits.
    """
    pair_sums = F.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2)).sum(2)
    scale = torch.maximum(weight.abs().amax(1), pair_sums.abs().amax(1)) / MAX_INT8
    scale = torch.where(scale > 0, scale, 1)
    return (weight / scale[:, None]).round_().to(torch.int8), scale


class _GraphBuilder:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def add_node(
        self, operator: str, *inputs: Any, output_count: int = 1, **attributes: Any
    ) -> Any:
        """Return the output's name, or a list of several. An input is a name or a constant."""
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        outputs = [f"{self.prefix}.value{len(self.nodes)}.{i}" for i in range(output_count)]
        self.nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return outputs if output_count > 1 else outputs[0]

    def _add_constant(self, value: Tensor | float | list[int]) -> str:
        name = f"{self.prefix}.constant{len(self.initializers)}"
        array = torch.as_tensor(value).numpy(force=True)
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def add_layer_norm(self, tokens: str, norm: nn.LayerNorm) -> str:
        parameters = norm.parameters()  # the weight, and the bias if there is one
        return self.add_node("LayerNormalization", tokens, *parameters, epsilon=norm.eps)

    def add_linear(self, tokens: str, linear: nn.Linear, gain: Tensor | float = 1) -> str:
        """`gain * linear(tokens)`. ONNX Runtime fuses these nodes into one kernel."""
        values, scale, zero_point = self.add_node("DynamicQuantizeLinear", tokens, output_count=3)
        products, weight_scale = self._add_integer_product(values, zero_point, linear)
        output = self.add_node("Mul", products, self.add_node("Mul", scale, gain * weight_scale))
        return self._add_bias(output, linear, gain)

    def add_linear_after_gelu(self, tokens: str, linear: nn.Linear, gain: Tensor | float) -> str:
        """`gain * linear(tokens)`, with a scale for each token, since a few have huge values."""
        maxima = self.add_node("ReduceMax", tokens, [1], keepdims=0)
        scales = self.add_node("Div", maxima, float(MAX_UINT8 - GELU_ZERO_POINT))
        scales = self.add_node("Max", scales, -GELU_MINIMUM / GELU_ZERO_POINT)
        zero_point = torch.tensor(GELU_ZERO_POINT, dtype=torch.uint8)
        zero_points = self.add_node("Expand", zero_point, self.add_node("Shape", scales))
        values = self.add_node("QuantizeLinear", tokens, scales, zero_points, axis=0)
        products, weight_scale = self._add_integer_product(values, zero_point, linear)
        output = self.add_node("Mul", products, gain * weight_scale)
        output = self.add_node("Mul", output, self.add_node("Unsqueeze", scales, [1]))
        return self._add_bias(output, linear, gain)

    def add_float_linear(self, tokens: str, linear: nn.Linear, gain: Tensor | float = 1) -> str:
        return self._add_bias(self.add_node("MatMul", tokens, gain * linear.weight.T), linear, gain)

    def _add_integer_product(
        self, values: str, zero_point: str | Tensor, linear: nn.Linear
    ) -> tuple[str, Tensor]:
        """The product with the quantized weights, cast to float32, and the weights' scale."""
        weight, weight_scale = quantize_weight(linear.weight)
        products = self.add_node("MatMulInteger", values, weight.T, zero_point)
        return self.add_node("Cast", products, to=onnx.TensorProto.FLOAT), weight_scale

    def _add_bias(self, output: str, linear: nn.Linear, gain: Tensor | float) -> str:
        return output if linear.bias is None else self.add_node("Add", output, gain * linear.bias)

    def add_attention(self, tokens: str, attention: Attention) -> str:
        """The concatenated heads, before the output projection."""
        head_count, head_size = attention.num_heads, attention.head_dim
        gain = torch.ones(3, head_count * head_size)
        gain[0] = attention.scale  # of the queries
        projected = self.add_linear(tokens, attention.qkv, gain.flatten())
        parts = self.add_node(
            "Split", projected, output_count=3 * head_count, axis=1, num_outputs=3 * head_count
        )
        heads = []
        for head in range(head_count):  # one head's scores fit the CPU's cache
            queries, keys, values = parts[head::head_count]
            scores = self.add_node("Gemm", queries, keys, transB=1)
            heads.append(self.add_node("MatMul", self.add_node("Softmax", scores), values))
        return self.add_node("Concat", *heads, axis=1)


@torch.no_grad()
def build_block_graph(block: Any, name: str, is_first: bool) -> onnx.GraphProto:
    """A graph from one sequence's (tokens, channels) float32 to the same shape.

    Activations are quantized by their range in that sequence, so it needs no calibration.
    All value names start with `name`.
    """
    graph, input_name = _GraphBuilder(name), f"{name}.input"
    attention_gain, mlp_gain = (getattr(scale, "gamma", 1) for scale in (block.ls1, block.ls2))
    # In DINOv2's first block, these two inputs have outliers that cause a third of the error.
    add_linear = graph.add_float_linear if is_first else graph.add_linear
    heads = graph.add_attention(graph.add_layer_norm(input_name, block.norm1), block.attn)
    tokens = graph.add_node("Add", input_name, add_linear(heads, block.attn.proj, attention_gain))
    hidden = add_linear(graph.add_layer_norm(tokens, block.norm2), block.mlp.fc1)
    hidden = graph.add_node("Gelu", hidden, approximate=block.mlp.act.approximate)
    update = graph.add_linear_after_gelu(hidden, block.mlp.fc2, mlp_gain)
    output_name = graph.add_node("Add", tokens, update)
    shape = [None, block.attn.qkv.in_features]
    inputs, outputs = (
        [helper.make_tensor_value_info(value_name, onnx.TensorProto.FLOAT, shape)]
        for value_name in (input_name, output_name)
    )
    return helper.make_graph(graph.nodes, name, inputs, outputs, graph.initializers)
