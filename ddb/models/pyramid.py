"""What the heads on an encoder's maps of strides 4, 8, 16 and 32 have in common."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

LEVEL_COUNT, OUTPUT_STRIDE = 4, 4

ChannelCount = Annotated[int, Field(ge=2, le=4096)]
DropoutProbability = Annotated[float, Field(ge=0, lt=1)]


def build_pyramid_encoder(get_encoder: Callable[..., Any], name: str) -> tuple[Any, list[int]]:
    """Return the encoder `name`, and the channel counts of its four deepest maps."""
    if name.startswith("tu-hrnet"):  # timm's default appends the classifier's bottleneck blocks
        get_encoder = partial(get_encoder, feature_location="")
    elif name.startswith("tu-swin"):  # by default it accepts only one input size
        get_encoder = partial(get_encoder, strict_img_size=False)
    encoder = get_encoder()
    return encoder, list(encoder.out_channels[-LEVEL_COUNT:])


def concatenate_levels(maps: Sequence[Tensor]) -> Tensor:
    """Resize (B, C_i, h_i, w_i) maps to the first one's size, and concatenate their channels."""
    finest, *coarser = maps
    resized = (F.interpolate(level, finest.shape[-2:], mode="bilinear") for level in coarser)
    return torch.cat([finest, *resized], 1)


class _DepthwiseConv2d(nn.Conv2d):
    """On a CPU, dilated depthwise kernels are several times slower in channels-last format."""

    def forward(self, maps: Tensor) -> Tensor:
        if maps.device.type != "cpu" or torch.compiler.is_compiling():
            return super().forward(maps)
        # Unlike `contiguous`, `to` also resets the strides of a weight with one input channel.
        weight = self.weight.to(memory_format=torch.contiguous_format)
        return self._conv_forward(maps.contiguous(), weight, self.bias)


def build_conv_bn_relu(
    in_channels: int,
    out_channels: int,
    kernel_size: int = 1,
    dilation: int = 1,
    depthwise: bool = False,
    bias: bool = False,
) -> nn.Sequential:
    padding = dilation * (kernel_size // 2)
    layer_type, groups = (_DepthwiseConv2d, in_channels) if depthwise else (nn.Conv2d, 1)
    convolution = layer_type(
        in_channels, out_channels, kernel_size, 1, padding, dilation, groups, bias
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))
