"""The channels of a network whose inputs are not photographs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

RGB_CHANNELS = 3


class InputBands(NamedTuple):
    has_rgb: bool  # whether the first three channels are red, green and blue
    mean: Tensor  # (C, 1, 1), of values in [0, 1]
    std: Tensor  # (C, 1, 1)


def count_color_channels(bands: InputBands | None) -> int:
    """The number of leading channels that have a hue and a saturation. None is a photograph."""
    return RGB_CHANNELS if bands is None or bands.has_rgb else 0


def map_color_channels(
    function: Callable[[Tensor], Tensor], images: Tensor, bands: InputBands | None
) -> Tensor:
    """Apply `function` to the (B, 3, H, W) RGB of (B, C, H, W) images, if they have any."""
    if bands is None:
        return function(images)
    if not bands.has_rgb:
        return images
    return torch.cat([function(images[:, :RGB_CHANNELS]), images[:, RGB_CHANNELS:]], 1)


def build_averaging_matrix(input_count: int, output_count: int) -> Tensor:
    """(output_count, input_count): each output is the mean of a range of adjacent inputs."""
    return F.adaptive_avg_pool1d(torch.eye(input_count), output_count).T.contiguous()


def build_rgb_projection(channel_count: int, has_rgb: bool) -> Tensor:
    """(3, channel_count): the combination of bands that filters pretrained on RGB receive.

    Without RGB, each of the three is the mean of a third of the bands, so one band becomes gray.
    """
    if has_rgb:
        return torch.eye(RGB_CHANNELS, channel_count)
    return build_averaging_matrix(channel_count, RGB_CHANNELS)


def mix_channels(matrix: Tensor, maps: Tensor) -> Tensor:
    """Apply a (D, C) matrix to the channels of (B, C, H, W) maps, and return (B, D, H, W)."""
    return F.conv2d(maps, matrix[:, :, None, None])
