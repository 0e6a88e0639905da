"""DAFormer's head (Hoyer, Dai and Van Gool, 2022): a separable ASPP over four feature levels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ddb.core.base_config import BaseConfig
from ddb.models.config import ENCODER_STRIDE, Normalization
from ddb.models.pyramid import (
    LEVEL_COUNT,
    ChannelCount,
    DropoutProbability,
    build_conv_bn_relu,
    concatenate_levels,
)
from ddb.models.segmenter import Segmenter

DILATIONS = (6, 12, 18)


class DaformerOptions(BaseConfig):
    decoder_channels: ChannelCount = 256
    decoder_dropout: DropoutProbability = 0.1


class LevelEmbedding(nn.Module):
    """Projects each of the four deepest maps to `width` channels, and concatenates them."""

    def __init__(self, level_channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Conv2d(count, width, 1) for count in level_channels)

    def forward(self, maps: list[Tensor]) -> Tensor:
        """Return (B, 4 width, h, w), at stride 4."""
        levels = zip(self.projections, maps[-LEVEL_COUNT:], strict=True)
        return concatenate_levels([project(level) for project, level in levels])


def build_block(
    in_channels: int,
    out_channels: int,
    kernel_size: int = 1,
    dilation: int = 1,
    depthwise: bool = False,
) -> nn.Sequential:
    """Convolution, batch norm and ReLU, with mmcv's initialization."""
    block = build_conv_bn_relu(in_channels, out_channels, kernel_size, dilation, depthwise)
    nn.init.kaiming_normal_(block.get_parameter("0.weight"), mode="fan_out", nonlinearity="relu")
    return block


def build_classifier(in_channels: int, class_count: int) -> nn.Conv2d:
    classifier = nn.Conv2d(in_channels, class_count, 1)
    nn.init.normal_(classifier.weight, std=0.01)
    nn.init.zeros_(classifier.get_parameter("bias"))
    return classifier


class DaformerDecoder(nn.Module):
    def __init__(self, level_channels: Sequence[int], options: DaformerOptions) -> None:
        super().__init__()
        width, total_width = options.decoder_channels, LEVEL_COUNT * options.decoder_channels
        self.embedding = LevelEmbedding(level_channels, width)
        separable_branches = (
            nn.Sequential(
                build_block(total_width, total_width, 3, dilation, depthwise=True),
                build_block(total_width, width),
            )
            for dilation in DILATIONS
        )
        self.branches = nn.ModuleList([build_block(total_width, width), *separable_branches])
        self.fuse = build_block(len(self.branches) * width, width, 3)
        self.dropout = nn.Dropout2d(options.decoder_dropout)

    def forward(self, maps: list[Tensor]) -> Tensor:
        """Map an encoder's feature maps to (B, decoder_channels, h, w), at stride 4."""
        embedded = self.embedding(maps)
        return self.dropout(self.fuse(torch.cat([branch(embedded) for branch in self.branches], 1)))


def build_daformer_segmenter(
    encoder: nn.Module,
    level_channels: Sequence[int],
    class_count: int,
    normalization: Normalization,
    options: DaformerOptions,
) -> Segmenter:
    decoder = DaformerDecoder(level_channels, options)
    classifier = build_classifier(options.decoder_channels, class_count)
    return Segmenter(encoder, decoder, classifier, normalization, ENCODER_STRIDE, ENCODER_STRIDE)
