"""Input types of a training step. Shapes are batched; a single crop has no B axis.

With cached features, `images` holds (B, h, w, C) float16 encodings instead.
"""

import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Size = tuple[int, int]  # (height, width)


class SampleContext(NamedTuple):
    """The run's seed and a sample's global index, which determine all of its randomness."""

    seed: int
    sample_index: int

    def create_rng(self, stream: str) -> np.random.Generator:
        """Each transform has its own named stream, so its settings do not affect the others."""
        return np.random.default_rng([self.seed, 0, self.sample_index, zlib.crc32(stream.encode())])


class LabeledBatch(NamedTuple):
    images: Tensor  # (B, H, W, 3) uint8 RGB
    labels: Tensor  # (B, H, W) uint8; IGNORE_INDEX on unlabeled pixels and padding


class UnlabeledBatch(NamedTuple):
    """Target crops. There is no field for labels, so a method cannot read any."""

    images: Tensor  # (B, H, W, 3) uint8 RGB
    valid_mask: Tensor  # (B, H, W) bool; False on padding, and on the target's ignored margins


class PseudoLabeledBatch(NamedTuple):
    """Target crops with pseudo-labels from an earlier model."""

    images: Tensor  # (B, H, W, 3) uint8 RGB
    pseudo_labels: Tensor  # (B, H, W) uint8; IGNORE_INDEX on padding and at low confidence


def to_float_images(images: Tensor) -> Tensor:
    """Convert (B, H, W, C) uint8 or uint16 to contiguous (B, C, H, W) float32 in [0, 1]."""
    if images.dtype == torch.uint16:  # a type with few operators
        return (images.float() / 65535).permute(0, 3, 1, 2).contiguous()
    return images.permute(0, 3, 1, 2).contiguous() / 255


def to_image_batch(image: np.ndarray, device: torch.device) -> Tensor:
    """Convert (H, W, C) uint8 or uint16 to (1, C, H, W) float32 in [0, 1] on `device`."""
    return to_float_images(torch.tensor(image)[None].to(device))
