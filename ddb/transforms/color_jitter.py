"""Brightness, contrast, saturation and hue jitter, in a different order for each image.

As in DDB's code, brightness is additive, contrast is multiplicative, and each clamps to [0, 1].
Bands other than red, green and blue get only a small gain and offset.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddb.core.input_bands import InputBands, map_color_channels
from ddb.transforms.band_jitter import BAND_JITTER_SHAPE, apply_band_jitter, sample_band_jitter

IDENTITY_AMOUNTS = {"brightness": 0.0, "contrast": 1.0, "saturation": 1.0, "hue": 0.0}


class ColorTransform(NamedTuple):
    """Any order of the four operations, as fixed stages: linear, HSV, linear, HSV, linear."""

    linear: Tensor  # (B, 3, 2, 2): stage, slot in the stage, (gain, offset)
    hsv: Tensor  # (B, 2, 2): stage, (saturation factor, hue shift as a fraction of 360°)
    band_jitter: Tensor  # (B, N, 2), from `sample_band_jitter`


def build_color_transform(
    operations: Sequence[tuple[str, float]], band_jitter: Tensor | None = None
) -> ColorTransform:
    """Encode one image's (name, amount) operations, which apply in the given order."""
    linear = np.tile(np.array([1, 0], np.float32), (3, 2, 1))
    hsv = np.tile(np.array([1, 0], np.float32), (2, 1))
    stage = slot = 0
    for name, amount in operations:
        if name in ("saturation", "hue"):
            hsv[stage, int(name == "hue")] = amount
            stage += 1
        else:
            linear[stage, slot, int(name == "brightness")] = amount
            slot += 1
    if band_jitter is None or not operations:
        band_jitter = torch.zeros(BAND_JITTER_SHAPE)
    return ColorTransform(torch.from_numpy(linear), torch.from_numpy(hsv), band_jitter)


def sample_color_jitter(
    rng: np.random.Generator, strength: float | np.ndarray, probability: float
) -> ColorTransform:
    """Sample all four operations in a random order, or none. `strength` is a scalar or (4,)."""
    amounts = rng.uniform(-strength, strength, 4) + list(IDENTITY_AMOUNTS.values())
    operations = list(zip(IDENTITY_AMOUNTS, amounts, strict=True))
    shuffled = [operations[index] for index in rng.permutation(4)]
    band_jitter = sample_band_jitter(rng, float(np.max(strength)))
    return build_color_transform(shuffled if rng.random() < probability else [], band_jitter)


def sample_photometric_distortion(rng: np.random.Generator) -> ColorTransform:
    """Sample a distortion that includes each operation with probability 0.5."""
    operations = [
        ("brightness", rng.uniform(-32, 32) / 255),
        ("saturation", rng.uniform(0.5, 1.5)),
        ("hue", rng.uniform(-0.1, 0.1)),
    ]
    operations.insert(rng.choice([1, 3]), ("contrast", rng.uniform(0.5, 1.5)))
    selected = [operation for operation in operations if rng.random() < 0.5]
    return build_color_transform(selected, sample_band_jitter(rng))


def sample_source_distortion(rng: np.random.Generator, is_enabled: bool) -> ColorTransform:
    return sample_photometric_distortion(rng) if is_enabled else build_color_transform([])


def apply_color_transform(
    images: Tensor, transform: ColorTransform, bands: InputBands | None = None
) -> Tensor:
    """Apply each image's transform to (B, C, H, W) in [0, 1]: `bands`, or else RGB."""
    if bands is not None:
        images = apply_band_jitter(images, transform.band_jitter, bands)
    return map_color_channels(lambda rgb: _transform_rgb(rgb, transform), images, bands)


def _transform_rgb(images: Tensor, transform: ColorTransform) -> Tensor:
    linear, hsv = transform.linear[..., None, None, None], transform.hsv[..., None, None, None]
    for stage in range(3):
        for slot in range(2):
            images = (images * linear[:, stage, slot, 0] + linear[:, stage, slot, 1]).clamp(0, 1)
        if stage < 2:
            images = _shift_hsv(images, hsv[:, stage, 0], hsv[:, stage, 1])
    return images


def _shift_hsv(images: Tensor, saturation: Tensor, hue_shift: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    hue_sector = torch.where(
        value == red,
        green - blue,
        torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    ) / chroma.clamp(min=1e-12)
    # A channel is maximal within 60° of its primary, and falls linearly over the next 60°.
    primaries = torch.arange(0, 6, 2, device=images.device)[:, None, None]
    offset = hue_sector + (6 * hue_shift - primaries)
    distance = (offset - 6 * (offset / 6).round()).abs()
    return value - torch.minimum(chroma * saturation, value) * (distance - 1).clamp(0, 1)
