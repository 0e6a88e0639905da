"""A strong photometric augmentation, for source crops that are encoded only once."""

import math

import numpy as np
from torch import Tensor
from torchvision.transforms.v2 import functional as T

from ddb.core.input_bands import InputBands, map_color_channels
from ddb.transforms.band_jitter import apply_band_jitter, sample_band_jitter

JITTER_PROBABILITY, GRAYSCALE_PROBABILITY, BLUR_PROBABILITY = 0.8, 0.1, 0.5
FACTOR_RANGE = (0.5, 1.5)  # of brightness, contrast and saturation
HUE_RANGE, LOG_GAMMA_RANGE, SIGMA_RANGE = (-0.1, 0.1), (-0.5, 0.7), (0.3, 2)
BLUR_KERNEL_SIZE = [9, 9]


def randomize_appearance(
    images: Tensor, rng: np.random.Generator, bands: InputBands | None = None
) -> Tensor:
    """Apply one random transform to (B, C, H, W) images in [0, 1], which keep that range."""
    if bands is not None:
        images = apply_band_jitter(images, sample_band_jitter(rng)[None].to(images.device), bands)
    images = map_color_channels(lambda rgb: _randomize_colors(rgb, rng), images, bands)
    if rng.random() < BLUR_PROBABILITY:
        images = T.gaussian_blur(images, BLUR_KERNEL_SIZE, [rng.uniform(*SIGMA_RANGE)])
    return images.clamp(0, 1)


def _randomize_colors(images: Tensor, rng: np.random.Generator) -> Tensor:
    if rng.random() < JITTER_PROBABILITY:
        for adjust in (T.adjust_brightness, T.adjust_contrast, T.adjust_saturation):
            images = adjust(images, rng.uniform(*FACTOR_RANGE))
        images = T.adjust_hue(images, rng.uniform(*HUE_RANGE))
        images = T.adjust_gamma(images.clamp(0, 1), math.exp(rng.uniform(*LOG_GAMMA_RANGE)))
    if rng.random() < GRAYSCALE_PROBABILITY:
        images = T.rgb_to_grayscale(images, 3)
    return images
