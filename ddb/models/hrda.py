"""HRDA (Hoyer, Dai and Van Gool, 2022): DAFormer on a context and a detail crop, with attention.

The context is the input at half resolution. A detail is a part of it at full resolution.
"""

from collections.abc import Callable, Sequence

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from ddb.core.base_config import UnitInterval
from ddb.core.tracing import is_exporting
from ddb.core.upsampling import upsample
from ddb.models.config import ENCODER_STRIDE, Normalization
from ddb.models.daformer import (
    DaformerDecoder,
    DaformerOptions,
    LevelEmbedding,
    build_block,
    build_classifier,
)
from ddb.models.hrda_windows import build_mosaic, extract_windows, plan_axis_windows
from ddb.models.pyramid import LEVEL_COUNT, OUTPUT_STRIDE
from ddb.models.segmenter import PROBE_SIZE, Segmenter, SegmenterOutput
from ddb.models.training_output import CropBox, HeadOutput, TrainingOutput

BOX_STRIDE = 2 * OUTPUT_STRIDE  # a box at a multiple of this is aligned with the context's cells
MAX_CHUNK_PIXELS = 2**20  # of each image's windows in one inference pass, to bound the memory


class HrdaOptions(DaformerOptions):
    # Training replaces this default with half of the crop: see ModelConfig.fit_to_crop.
    detail_size: int = Field(ENCODER_STRIDE, gt=0, le=2048, multiple_of=ENCODER_STRIDE)
    detail_weight: UnitInterval = 0.1  # of the detail's loss; the fused logits have the remainder


class HrdaDecoder(DaformerDecoder):
    """It also holds the scale attention, which is thus trained like the rest of the head."""

    def __init__(
        self, level_channels: Sequence[int], class_count: int, options: HrdaOptions
    ) -> None:
        super().__init__(level_channels, options)
        width = options.decoder_channels
        self.attention = nn.Sequential(
            LevelEmbedding(level_channels, width),
            build_block(LEVEL_COUNT * width, width),
            nn.Dropout2d(options.decoder_dropout),
            build_classifier(width, class_count),
        )


def _weight_scales(context_logits: Tensor, attention: Tensor) -> tuple[Tensor, Tensor]:
    """Return the terms up((1 - w) z_c) and up(w) of the fusion up((1 - w) z_c) + up(w) z_d."""
    size = [2 * side for side in attention.shape[-2:]]
    return upsample((1 - attention) * context_logits, size), upsample(attention, size)


def _build_insertion_matrix(pixels: Tensor, length: int) -> Tensor:
    """The (B, 1, image cells, box cells) matrix that zero-pads a box of (B, size) `pixels`."""
    cells = torch.arange(0, length, OUTPUT_STRIDE, device=pixels.device)
    return (cells[:, None] == pixels[:, None, None, ::OUTPUT_STRIDE]).float()


class HrdaSegmenter(Segmenter):
    """`encode` and `decode` are those of the context alone."""

    decoder: HrdaDecoder

    def __init__(
        self,
        encoder: nn.Module,
        level_channels: Sequence[int],
        class_count: int,
        normalization: Normalization,
        options: HrdaOptions,
    ) -> None:
        decoder = HrdaDecoder(level_channels, class_count, options)
        classifier = build_classifier(options.decoder_channels, class_count)
        window_size = 2 * options.detail_size
        super().__init__(
            encoder, decoder, classifier, normalization, 2 * ENCODER_STRIDE, window_size
        )
        self.detail_size, self.detail_weight = options.detail_size, options.detail_weight

    def encode(self, images: Tensor) -> list[Tensor]:
        # This equals bilinear resizing by 0.5 without antialiasing.
        return self._encode_windows(F.avg_pool2d(images, 2))

    def forward(self, images: Tensor) -> SegmenterOutput:
        """Average the fused logits of sliding contexts, each of twice the detail size."""
        # An export cannot split a symbolic number of windows.
        is_chunked = not is_exporting()
        chunk_size = max(MAX_CHUNK_PIXELS // self.detail_size**2, 1)
        context_size = self.min_size, self.min_size
        return self._fuse_windows(images, context_size, chunk_size if is_chunked else None)

    def forward_heads(self, images: Tensor, box_position: Tensor | None = None) -> TrainingOutput:
        """The whole crop is the context. Without `box_position`, sliding details cover it.

        With it, the features are those of the detail crop.
        """
        if box_position is None:
            logits, features = self._fuse_windows(images, images.shape[-2:], None)
            return TrainingOutput((HeadOutput(logits),), features)
        positions = box_position.repeat(len(images) // len(box_position), 1)
        box = self.compute_box(positions, images.shape[-2:])
        encoded = self.encode(images)
        context_logits, attention = self._decode_context(encoded)
        detail_logits, features = self._run_details(box.crop_maps(images))

        rows, columns = map(_build_insertion_matrix, box, images.shape[-2:])
        box_mask = rows.sum(3)[..., ::2, None] * columns.sum(3)[..., None, ::2]
        context_term, detail_weights = _weight_scales(context_logits, attention * box_mask)
        logits = context_term + detail_weights * (rows @ detail_logits.float() @ columns.mT)
        heads = (
            HeadOutput(logits, 1 - self.detail_weight),
            HeadOutput(detail_logits, self.detail_weight, box),
        )
        return TrainingOutput(heads, features, encoded)

    def probe_layers(self) -> Tensor:
        """One small context: `forward` runs each layer on ten windows of the detail size."""
        images = self.mean.new_zeros(1, len(self.mean), *(2 * side for side in PROBE_SIZE))
        return torch.mul(*self._decode_context(self.encode(images)))

    def compute_box(self, box_position: Tensor, size: Sequence[int]) -> CropBox:
        """Map (B, 2) positions in [0, 1] to boxes in crops of (height, width) `size`."""
        pixels = torch.arange(self.detail_size, device=box_position.device)
        starts = (
            (position * ((side - self.detail_size) // BOX_STRIDE)).long() * BOX_STRIDE
            for position, side in zip(box_position.unbind(1), size, strict=True)
        )
        return CropBox(*(start[:, None] + pixels for start in starts))

    def _encode_windows(self, windows: Tensor) -> list[Tensor]:
        encoded: list[Tensor] = super().encode(windows)
        return encoded

    def _decode_context(self, encoded: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the context's logits and the detail's weight, both (B, K, h, w) float32."""
        logits = self.decode(encoded).logits
        with self.autocast(self.mean):
            attention_logits = self.decoder.attention(encoded)
        return logits.float(), attention_logits.float().sigmoid()

    def _run_contexts(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        return _weight_scales(*self._decode_context(self._encode_windows(windows)))

    def _run_details(self, windows: Tensor) -> SegmenterOutput:
        return self.decode(self._encode_windows(windows))

    def _fuse_windows(
        self, images: Tensor, context_size: Sequence[int], chunk_size: int | None
    ) -> SegmenterOutput:
        """The features are the average of the details'. `chunk_size` counts windows per image."""

        def compute_mosaics(
            run: Callable[[Tensor], Sequence[Tensor]], windows: Tensor
        ) -> list[Tensor]:
            batch = windows.flatten(0, 2)
            chunks = batch.split(chunk_size * len(images)) if chunk_size else [batch]
            outputs = zip(*map(run, chunks), strict=True)
            return [build_mosaic(torch.cat(maps), windows) for maps in outputs]

        rows, columns = (
            plan_axis_windows(side, context_side, self.detail_size, images.device)
            for side, context_side in zip(images.shape[-2:], context_size, strict=True)
        )
        halved = F.avg_pool2d(images, 2)
        context_term, detail_weights = compute_mosaics(
            self._run_contexts, extract_windows(halved, rows.context_pixels, columns.context_pixels)
        )
        detail_logits, detail_features = compute_mosaics(
            self._run_details, extract_windows(images, rows.detail_pixels, columns.detail_pixels)
        )
        detail_logits = rows.detail_average @ detail_logits @ columns.detail_average.T
        fused = context_term + detail_weights * detail_logits
        vertical, horizontal = (
            axis.context_average @ axis.detail_average for axis in (rows, columns)
        )
        return SegmenterOutput(
            rows.context_average @ fused @ columns.context_average.T,
            vertical @ detail_features @ horizontal.T,
        )
