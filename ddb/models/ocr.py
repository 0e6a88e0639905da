"""Object-contextual representations (OCR; Yuan, Chen and Wang, 2020)."""

from collections.abc import Sequence

import torch
from pydantic import NonNegativeFloat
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
from ddb.models.segmenter import Segmenter, SegmenterOutput
from ddb.models.training_output import HeadOutput, TrainingOutput


class OcrOptions(BaseConfig):
    decoder_channels: ChannelCount = 512  # queries, keys and values have half as many
    decoder_auxiliary_channels: ChannelCount | None = None  # None: as many as its input
    decoder_dropout: DropoutProbability = 0.05
    auxiliary_weight: NonNegativeFloat = 0.1


def pool_regions(pixels: Tensor, region_logits: Tensor) -> Tensor:
    """Average (B, C, h, w) features with each class's spatial softmax: (B, C, K, 1) float32."""
    weights = region_logits.float().flatten(2).softmax(2)
    return (weights @ pixels.float().flatten(2).mT).mT[..., None]


class OcrDecoder(nn.Module):
    def __init__(self, in_channels: int, class_count: int, options: OcrOptions) -> None:
        super().__init__()
        width, key_width = options.decoder_channels, options.decoder_channels // 2
        auxiliary_width = options.decoder_auxiliary_channels or in_channels
        self.auxiliary = nn.Sequential(
            build_conv_bn_relu(in_channels, auxiliary_width, bias=True),
            nn.Conv2d(auxiliary_width, class_count, 1),
        )
        self.pixels = build_conv_bn_relu(in_channels, width, 3, bias=True)
        self.query, self.key = (
            nn.Sequential(
                build_conv_bn_relu(width, key_width), build_conv_bn_relu(key_width, key_width)
            )
            for _ in range(2)
        )
        self.value = build_conv_bn_relu(width, key_width)
        self.context = build_conv_bn_relu(key_width, width)
        self.fuse = build_conv_bn_relu(2 * width, width)
        self.dropout = nn.Dropout2d(options.decoder_dropout)

    def embed_pixels(self, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return (B, C, h, w) pixel features and (B, K, h, w) auxiliary logits, at stride 4."""
        levels = concatenate_levels(maps[-LEVEL_COUNT:])
        return self.pixels(levels), self.auxiliary(levels)

    def compute_context(self, pixels: Tensor, regions: Tensor) -> Tensor:
        """(B, C, h, w) attention of (B, C, h, w) pixel features to (B, C, K, 1) region features."""
        queries, keys = self.query(pixels).flatten(2).mT, self.key(regions).flatten(2)
        attention = (queries @ (keys * keys.shape[1] ** -0.5)).softmax(2)
        values = attention @ self.value(regions).flatten(2).mT
        return self.context(values.unflatten(1, pixels.shape[-2:]).permute(0, 3, 1, 2))

    def forward(self, pixels: Tensor, regions: Tensor) -> Tensor:
        """Return the classifier's (B, C, h, w) input."""
        context = self.compute_context(pixels, regions)
        return self.dropout(self.fuse(torch.cat([context, pixels], 1)))


class OcrSegmenter(Segmenter):
    decoder: OcrDecoder

    def __init__(
        self,
        encoder: nn.Module,
        level_channels: Sequence[int],
        class_count: int,
        normalization: Normalization,
        options: OcrOptions,
    ) -> None:
        decoder = OcrDecoder(sum(level_channels), class_count, options)
        classifier = nn.Conv2d(options.decoder_channels, class_count, 1)
        super().__init__(
            encoder, decoder, classifier, normalization, ENCODER_STRIDE, ENCODER_STRIDE
        )
        self.auxiliary_weight = options.auxiliary_weight

    def decode(self, encoded: list[Tensor]) -> SegmenterOutput:
        output = self._decode_heads(encoded)
        return SegmenterOutput(output.logits, output.features)

    def forward_heads(self, images: Tensor, box_position: Tensor | None = None) -> TrainingOutput:
        return self._decode_heads(self.encode(images))

    def _decode_heads(self, encoded: list[Tensor]) -> TrainingOutput:
        with self.autocast(self.mean):
            pixels, auxiliary_logits = self.decoder.embed_pixels(encoded)
        # Outside autocast: the weight of one position in a large map underflows in float16.
        regions = pool_regions(pixels, auxiliary_logits)
        with self.autocast(self.mean):
            features = self.decoder(pixels, regions)
            logits = self.classifier(features)
        heads = HeadOutput(logits), HeadOutput(auxiliary_logits, self.auxiliary_weight)
        return TrainingOutput(heads, features, encoded)
