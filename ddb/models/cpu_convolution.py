"""A convolution layer that selects its algorithm by shape, for CPUs.

oneDNN's weight gradient also multiplies the zero padding. With the large dilations of segmentation
heads, or the small feature maps of small crops, that is most of its work. There, this layer runs
one matmul per kernel position instead. Wide fp32 layers use Winograd's algorithm.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ddb.models.winograd import WinogradConvFunction, is_winograd_faster

MAX_SIDE = 8  # in units of the dilation; on larger maps the copies cost more than they save


def _compute_valid_slices(side: int, shift: int) -> tuple[slice, slice]:
    """Return slices of the outputs whose input at `shift` is not padding, and of those inputs."""
    length, before, after = max(side - abs(shift), 0), max(-shift, 0), max(shift, 0)
    return slice(before, before + length), slice(after, after + length)


def _compute_weight_gradient(gradient: Tensor, maps: Tensor, shifts: range) -> Tensor:
    """Return (O, I, k, k), from the (B, O, H, W) output gradient and the (B, I, H, W) input."""
    grad_weight = maps.new_empty(gradient.shape[1], len(shifts), len(shifts), maps.shape[1])
    # With rows outermost, one copy serves a whole kernel column. A 1x1 kernel needs no copy.
    order = (2, 0, 3, 1) if len(shifts) > 1 else (0, 2, 3, 1)
    for column, x_shift in enumerate(shifts):
        outputs, inputs = (
            values[..., columns].permute(order).contiguous()
            for values, columns in zip(
                (gradient, maps), _compute_valid_slices(maps.shape[3], x_shift), strict=True
            )
        )
        for row, y_shift in enumerate(shifts):
            output_rows, input_rows = _compute_valid_slices(len(inputs), y_shift)
            torch.mm(
                outputs[output_rows].flatten(0, 2).T,
                inputs[input_rows].flatten(0, 2),
                out=grad_weight[:, row, column],
            )
    return grad_weight.permute(0, 3, 1, 2)


class _MatmulGradConvFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor | None, dilation: int
    ) -> Tensor:
        ctx.save_for_backward(maps, weight)
        ctx.dilation, ctx.padding = dilation, dilation * (weight.shape[-1] // 2)
        return F.conv2d(maps, weight, bias, 1, ctx.padding, dilation)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (maps, weight), (needs_input, _, needs_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        geometry = [1, 1], [ctx.padding] * 2, [ctx.dilation] * 2, False, [0, 0], 1
        grad_input = None
        if needs_input:
            backward = torch.ops.aten.convolution_backward
            grad_input, _, _ = backward(
                gradient, maps, weight, None, *geometry, [True, False, False]
            )
        grad_weight = _compute_weight_gradient(
            gradient, maps, range(-ctx.padding, ctx.padding + 1, ctx.dilation)
        )
        return grad_input, grad_weight, gradient.sum((0, 2, 3)) if needs_bias else None, None


class CpuConv2d(nn.Conv2d):
    def forward(self, maps: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # also in an export, where sizes are symbolic
            return super().forward(maps)
        dilation, is_mixed = self.dilation[0], torch.is_autocast_enabled("cpu")
        dtype = torch.get_autocast_dtype("cpu") if is_mixed else maps.dtype
        function: type[torch.autograd.Function]
        needs_grad = torch.is_grad_enabled() and self.weight.requires_grad
        is_large = self.kernel_size[0] > 1 and min(maps.shape[-2:]) > MAX_SIDE * dilation
        # In 16 bits, Winograd's transforms would lose too much precision.
        if dtype == torch.float32 and is_winograd_faster(maps, self.weight, dilation):
            function = WinogradConvFunction
        elif needs_grad and not is_large:
            function = _MatmulGradConvFunction
        else:
            return super().forward(maps)
        bias = None if self.bias is None else self.bias.to(dtype)
        return function.apply(maps.to(dtype), self.weight.to(dtype), bias, dilation)


def convert_cpu_convolutions(network: nn.Module) -> None:
    for layer in network.modules():
        if type(layer) is nn.Conv2d and layer.groups == 1 and layer.padding_mode == "zeros":
            geometry, dilation = (layer.kernel_size, layer.padding), layer.dilation[0]
            keeps_size = geometry in (((1, 1), (0, 0)), ((3, 3), (dilation, dilation)))
            if keeps_size and layer.stride == (1, 1) and layer.dilation == (dilation, dilation):
                layer.__class__ = CpuConv2d
