"""The segmentation network interface, with padding and test-time augmentation."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import starmap
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from ddb.core.image_scale import compute_scaled_size
from ddb.core.input_bands import InputBands
from ddb.core.tracing import compute_max_size, is_exporting
from ddb.core.upsampling import upsample
from ddb.models.config import Normalization
from ddb.models.mixed_precision import MixedPrecisionModule
from ddb.models.training_output import HeadOutput, TrainingOutput

PROBE_SIZE = (128, 160)  # an input size that every validated network has run on
# Upsampled logits per chunk of classes, by device type, so that memory is independent of the class
# count. Other devices take one class at a time, which fits a CPU's cache.
MAX_CHUNK_LOGITS = {"cuda": 2**25}


class SegmenterOutput(NamedTuple):
    logits: Tensor  # (B, K, h, w), at the network's output stride
    features: Tensor  # (B, C, h, w): the classifier's input


class ViewOutput(NamedTuple):
    """The output for one test-time view of `size`, which was padded to `padded_size`."""

    output: SegmenterOutput
    size: Sequence[int]
    padded_size: Sequence[int]
    flipped_logits: Tensor | None = None  # for the horizontally flipped images

    def resize_logits(self, size: Sequence[int], classes: slice = slice(None)) -> Tensor:
        """Return (B, K, *size) logits, resized via the input size as in published evaluations."""
        logits = self._upsample_and_unpad(self.output.logits[:, classes])
        if self.flipped_logits is not None:
            logits = (
                logits + self._upsample_and_unpad(self.flipped_logits[:, classes]).flip(3)
            ) / 2
        return upsample(logits, size)

    def _upsample_and_unpad(self, coarse: Tensor) -> Tensor:
        return upsample(coarse, self.padded_size)[..., : self.size[0], : self.size[1]]

    def remove_padding(self) -> SegmenterOutput:
        """Return the output without the cells that lie entirely on padding."""
        sides = zip(self.output.logits.shape[-2:], self.size, self.padded_size, strict=True)
        rows, columns = (-(-cells * side // padded) for cells, side, padded in sides)
        return SegmenterOutput(*(maps[..., :rows, :columns] for maps in self.output))


def _iterate_class_chunks(
    views: Sequence[ViewOutput], size: Sequence[int]
) -> Iterator[tuple[int, Tensor]]:
    """Yield the first class index of each chunk, and its (B, k, *size) maximum over the views."""
    coarse = views[0].output.logits
    area = max(map(math.prod, [size, *(view.padded_size for view in views)]))
    chunk_size = max(MAX_CHUNK_LOGITS.get(coarse.device.type, 0) // (len(coarse) * area), 1)
    for start in range(0, coarse.shape[1], chunk_size):
        yield start, _compute_max_logits(views, size, slice(start, start + chunk_size))


def _compute_max_logits(views: Sequence[ViewOutput], size: Sequence[int], classes: slice) -> Tensor:
    return reduce(torch.maximum, (view.resize_logits(size, classes) for view in views))


def _reduce_chunk(start: int, logits: Tensor) -> tuple[Tensor, Tensor | int]:
    """Return the (B, H, W) maximum of (B, k, H, W) logits, and the first class that has it."""
    if logits.shape[1] == 1:
        return logits[:, 0], start
    values, indices = logits.max(1)
    return values, indices.to(torch.uint8).add_(start)


def _compute_argmax(views: Sequence[ViewOutput], size: Sequence[int]) -> tuple[Tensor, Tensor]:
    maxima = starmap(_reduce_chunk, _iterate_class_chunks(views, size))
    logits, classes = next(maxima)
    max_logits = logits.clone()
    labels = torch.zeros_like(max_logits, dtype=torch.uint8).add_(classes)
    for logits, classes in maxima:
        torch.maximum(labels, (logits > max_logits).view(torch.uint8).mul_(classes), out=labels)
        torch.maximum(max_logits, logits, out=max_logits)
    return labels, max_logits


def compute_labels(views: Sequence[ViewOutput], size: Sequence[int]) -> Tensor:
    """Return (B, *size) uint8 labels: the argmax of the logits."""
    return _compute_argmax(views, size)[0]


def compute_labels_and_confidence(
    views: Sequence[ViewOutput], size: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Return (B, *size) uint8 labels, and their (B, *size) float32 softmax probabilities."""
    labels, max_logits = _compute_argmax(views, size)
    total = torch.zeros_like(max_logits)
    for _, logits in _iterate_class_chunks(views, size):
        # Denormal numbers are slow on a CPU.
        terms = (logits - max_logits[:, None]).clamp_(min=-80).exp_()
        total += terms.sum(1) if terms.shape[1] > 1 else terms[:, 0]
    return labels, total.reciprocal_()


class Segmenter(MixedPrecisionModule):
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        encoder: nn.Module,
        decoder: nn.Module,
        classifier: nn.Conv2d,
        normalization: Normalization,
        size_divisor: int = 1,
        min_size: int = 1,
    ) -> None:
        """Input sides must be multiples of `size_divisor`, and at least `min_size`."""
        super().__init__()
        self.encoder, self.decoder, self.classifier = encoder, decoder, classifier
        self.normalization = normalization
        self.size_divisor, self.min_size = size_divisor, min_size
        self.scale_factors: Sequence[float] = [1]  # test-time augmentation: scales
        self.use_flip = False  # test-time augmentation: horizontal flip
        self.frozen_statistics = False  # whether the encoder's batch norms stay in eval mode
        for name in ("mean", "std"):
            values = torch.tensor(getattr(normalization, name))[:, None, None]
            self.register_buffer(name, values, persistent=False)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def bands(self) -> InputBands | None:
        """None if the inputs are photographs."""
        layout = self.normalization.layout
        if layout == "photograph":
            return None
        return InputBands(layout == "rgb_first", self.mean, self.std)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.encoder.modules() if self.frozen_statistics else ():
            if isinstance(layer, _BatchNorm):
                layer.eval()
        return self

    def list_unfrozen_batch_norms(self) -> list[_BatchNorm]:
        """Return the batch norms whose running statistics update in training."""
        module = self.decoder if self.frozen_statistics else self
        return [layer for layer in module.modules() if isinstance(layer, _BatchNorm)]

    def forward(self, images: Tensor) -> SegmenterOutput:
        """Run on (B, C, H, W) images in [0, 1], of a size that needs no padding."""
        return self.decode(self.encode(images))

    def forward_heads(self, images: Tensor, box_position: Tensor | None = None) -> TrainingOutput:
        """Run on (B, C, H, W) training crops, or on several such batches concatenated.

        `box_position` is (B, 2), for HRDA's detail crop. Concatenated batches share it.
        """
        encoded = self.encode(images)
        logits, features = self.decode(encoded)
        return TrainingOutput((HeadOutput(logits),), features, encoded)

    def probe_layers(self) -> Tensor:
        """Run each layer that a prediction uses once, on a small input."""
        images = self.mean.new_zeros(1, len(self.mean), *PROBE_SIZE)
        return self.forward_padded(images).output.logits

    def encode(self, images: Tensor) -> Any:
        inputs = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        with self.autocast(inputs):
            return self.encoder(inputs)

    def decode(self, encoded: Any) -> SegmenterOutput:
        with self.autocast(self.mean):
            features = self.decoder(encoded)
            return SegmenterOutput(self.classifier(features), features)

    def get_label_size(self, inputs: Tensor) -> Sequence[int]:
        """The (height, width) of the labels of a training batch."""
        return inputs.shape[-2:]

    def compute_padded_side(self, side: int) -> int:
        # Written so that an export can trace it with a symbolic size.
        clamped = compute_max_size(side, self.min_size)
        return (clamped + self.size_divisor - 1) // self.size_divisor * self.size_divisor

    def pad_images(self, images: Tensor) -> Tensor:
        """Pad (B, C, H, W) images at the bottom and right to the next valid input size.

        The fill is the mean color, as in crops. Edge replication draws stripes that resemble walls.
        """
        bottom, right = (self.compute_padded_side(side) - side for side in images.shape[-2:])
        if not is_exporting() and not (bottom or right):
            return images
        return F.pad(images - self.mean, (0, right, 0, bottom)) + self.mean

    def forward_padded(self, images: Tensor) -> ViewOutput:
        """Pad and run on (B, C, H, W) images of any size."""
        padded = self.pad_images(images)
        return ViewOutput(self(padded), images.shape[-2:], padded.shape[-2:])

    @torch.no_grad()
    def forward_views(self, images: Tensor) -> list[ViewOutput]:
        views = []
        for scale_factor in self.scale_factors:
            scaled = (
                upsample(
                    images, compute_scaled_size(images.shape[2], images.shape[3], scale_factor)
                )
                if scale_factor != 1
                else images
            )
            flipped = self.forward_padded(scaled.flip(3)).output.logits if self.use_flip else None
            views.append(self.forward_padded(scaled)._replace(flipped_logits=flipped))
        return views

    def compute_logits(self, images: Tensor, size: Sequence[int]) -> Tensor:
        """Return (B, K, *size) logits. `predict` computes their argmax in less memory."""
        return _compute_max_logits(self.forward_views(images), size, slice(None))

    def predict(self, images: Tensor, size: Sequence[int] | None = None) -> Tensor:
        """(B, *size) uint8 labels for (B, C, H, W) images of any size; by default at (H, W)."""
        return compute_labels(self.forward_views(images), size or images.shape[-2:])
