import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from ddb.models.cpu_convolution import convert_cpu_convolutions
from ddb.models.winograd import WinogradConvFunction


def compute_output_and_gradients(function, *inputs):
    output = function(*inputs).relu_()  # as a network does, in place
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    leaves = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    if isinstance(function, nn.Module):
        leaves += function.parameters()
    return [output, *torch.autograd.grad((output * weights).sum(), leaves)]


def assert_relative_errors_below(actual, expected, tolerance):
    for values, expected_values in zip(actual, expected, strict=True):
        assert values.shape == expected_values.shape
        assert (values - expected_values).norm() <= tolerance * expected_values.norm()


def build_layers(in_channels, out_channels, kernel_size=3, dilation=1, bias=True):
    padding = dilation * (kernel_size // 2)
    reference = nn.Conv2d(in_channels, out_channels, kernel_size, 1, padding, dilation, bias=bias)
    convert_cpu_convolutions(converted := copy.deepcopy(reference))
    return converted, reference


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.02), (torch.float32, 1e-5)])
@pytest.mark.parametrize("seed", range(12))
def test_matmul_convolution_gradient_matches_torch_conv2d(seed, dtype, tolerance):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    converted, reference = build_layers(
        8, 4, *[(1, 1), (3, 1), (3, 6), (3, 24)][seed % 4], seed > 5
    )
    features = torch.randn(2, 8, rng.integers(1, 7), rng.integers(1, 40), requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        output = converted(features)
    assert output.dtype == dtype and "MatmulGrad" in output.grad_fn.name()
    weights = torch.randn(output.shape)
    actual, expected = (
        torch.autograd.grad((values * weights).sum(), [features, *layer.parameters()])
        for values, layer in ((output, converted), (reference(features), reference))
    )
    assert_relative_errors_below(actual, expected, tolerance)


@pytest.mark.parametrize("seed", range(24))
def test_winograd_convolution_matches_conv2d_in_float64(seed, monkeypatch):
    if seed >= 12:
        monkeypatch.setattr("ddb.models.winograd.MAX_CHUNK_SIZE", 2 ** (seed % 6))
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    dilation = int(rng.choice([1, 2, 3, 6]))
    batch_size, in_channels, out_channels = rng.integers(1, 6, 3).tolist()
    memory_format = [torch.contiguous_format, torch.channels_last][seed % 2]
    maps = torch.randn(batch_size, in_channels, *rng.integers(1, 30, 2).tolist())
    weight = torch.randn(out_channels, in_channels, 3, 3)
    maps, weight = (tensor.to(memory_format=memory_format) for tensor in (maps, weight))
    bias = torch.randn(out_channels, requires_grad=True) if seed % 4 < 2 else None
    inputs = maps.requires_grad_(seed % 3 != 1), weight.requires_grad_(seed % 3 != 2), bias

    def convolve_in_float64(*tensors):
        doubles = (None if tensor is None else tensor.double() for tensor in tensors)
        return F.conv2d(*doubles, padding=dilation, dilation=dilation)

    actual = compute_output_and_gradients(
        lambda *tensors: WinogradConvFunction.apply(*tensors, dilation), *inputs
    )
    expected = compute_output_and_gradients(convolve_in_float64, *inputs)
    assert_relative_errors_below(actual, expected, 1e-5)


class LargestAllocation(TorchDispatchMode):
    byte_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.byte_count = max(self.byte_count, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("dilation", [1, 24])
def test_winograd_allocates_no_tensor_larger_than_the_padded_input(dilation, monkeypatch):
    monkeypatch.setattr("ddb.models.winograd.MAX_CHUNK_SIZE", 2**11)
    maps = torch.randn(1, 8, 192, 192, requires_grad=True)
    weight = torch.randn(8, 8, 3, 3, requires_grad=True)
    with LargestAllocation() as allocation:
        WinogradConvFunction.apply(maps, weight, None, dilation).sum().backward()
    assert allocation.byte_count == 4 * 8 * (192 + 2 * dilation) ** 2


def count_flops(layer, maps):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        layer(maps)
    return counter.get_total_flops()


def test_wide_fp32_layer_takes_fewer_flops_for_the_same_result():
    torch.manual_seed(0)
    converted, reference = build_layers(128, 128, dilation=2)
    maps = torch.randn(1, 128, 32, 32)
    # A quarter of the multiplications, and the transforms.
    assert count_flops(converted, maps) < 0.4 * count_flops(reference, maps)
    assert_relative_errors_below([converted(maps)], [reference(maps)], 1e-5)


@pytest.mark.parametrize(
    ("channels", "side", "dilation", "is_mixed"),
    [(64, 32, 1, False), (128, 16, 1, False), (128, 32, 12, False), (128, 32, 1, True)],
)
def test_narrow_small_padded_or_bf16_layer_is_convolved_directly(
    channels, side, dilation, is_mixed
):
    converted, reference = build_layers(channels, channels, dilation=dilation)
    maps = torch.randn(1, channels, side, side)
    with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed), torch.no_grad():
        assert torch.equal(converted(maps), reference(maps))


def test_export_has_a_plain_convolution_for_any_size():
    converted, _ = build_layers(128, 128)
    shapes = [{2: torch.export.Dim("height", min=2), 3: torch.export.Dim("width", min=2)}]
    program = torch.export.export(converted, (torch.randn(1, 128, 32, 32),), dynamic_shapes=shapes)
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert calls == [torch.ops.aten.conv2d.default]
