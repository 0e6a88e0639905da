"""DiGA's augmentation: jitter, grayscale, blur and smoothing, blended with the clean image."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ddb.core.base_config import BaseConfig, UnitInterval
from ddb.core.input_bands import InputBands, map_color_channels
from ddb.transforms.blur import blur_images, build_gaussian_kernel
from ddb.transforms.color_jitter import ColorTransform, apply_color_transform, sample_color_jitter

JITTER_STRENGTHS = (0.4, 0.4, 0.2, 0.1)  # brightness, contrast, saturation, hue
LUMA_WEIGHTS = (0.299, 0.587, 0.114)
BLUR_SIGMA = 2


class PhotometricConfig(BaseConfig):
    blend: UnitInterval = 0.4  # β: weight of the augmented image
    jitter_probability: UnitInterval = 0.5
    grey_probability: UnitInterval = 0.3
    blur_probability: UnitInterval = 0.8
    smooth_probability: UnitInterval = 0.3


class PhotometricTransform(NamedTuple):
    color_transform: ColorTransform
    is_grayscale: Tensor  # (B,) bool
    blur_kernel: Tensor  # (B, 3)
    smoothing: Tensor  # (B,): weight of the smoothed image


def sample_photometric_transform(
    rng: np.random.Generator, config: PhotometricConfig
) -> PhotometricTransform:
    jitter = sample_color_jitter(rng, np.array(JITTER_STRENGTHS), config.jitter_probability)
    gray, blurred, smoothed, amount = rng.random(4).tolist()
    return PhotometricTransform(
        jitter,
        torch.tensor(gray < config.grey_probability),
        build_gaussian_kernel(BLUR_SIGMA if blurred < config.blur_probability else 1e-3, radius=1),
        torch.tensor(1 - amount / 2 if smoothed < config.smooth_probability else 0.0),
    )


def apply_photometric_transform(
    images: Tensor, transform: PhotometricTransform, blend: float, bands: InputBands | None = None
) -> Tensor:
    """Augment (B, C, H, W) images in [0, 1]; the output has the same shape and range."""

    def convert_to_grayscale(rgb: Tensor) -> Tensor:
        red, green, blue = rgb.split(1, dim=1)
        gray = LUMA_WEIGHTS[0] * red + LUMA_WEIGHTS[1] * green + LUMA_WEIGHTS[2] * blue
        return torch.where(transform.is_grayscale[:, None, None, None], gray, rgb)

    jittered = apply_color_transform(images, transform.color_transform, bands)
    jittered = map_color_channels(convert_to_grayscale, jittered, bands)
    blurred = blur_images(jittered, transform.blur_kernel)
    # The kernel (ones, 5 at the center) / 13 equals a lerp by 9/13 toward the 3x3 mean.
    delta = blur_images(blurred, torch.full_like(transform.blur_kernel, 1 / 3)) - blurred
    delta = F.pad(delta[..., 1:-1, 1:-1], [1] * 4)
    smoothed = blurred + (9 / 13) * transform.smoothing[:, None, None, None] * delta
    return torch.lerp(images, smoothed, blend)
