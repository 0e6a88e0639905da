"""DDB's strong augmentation: color jitter, then Gaussian blur."""

from typing import NamedTuple

import numpy as np
from pydantic import Field
from torch import Tensor

from ddb.core.base_config import BaseConfig, UnitInterval
from ddb.core.input_bands import InputBands
from ddb.transforms.blur import blur_images, sample_blur_kernel
from ddb.transforms.color_jitter import ColorTransform, apply_color_transform, sample_color_jitter


class StrongAugmentationConfig(BaseConfig):
    jitter_probability: UnitInterval = 0.8
    jitter_strength: float = Field(0.2, ge=0, le=0.5)
    blur_probability: UnitInterval = 0.5


class StrongTransform(NamedTuple):
    color_transform: ColorTransform
    blur_kernel: Tensor


def sample_strong_transform(
    rng: np.random.Generator, config: StrongAugmentationConfig
) -> StrongTransform:
    return StrongTransform(
        sample_color_jitter(rng, config.jitter_strength, config.jitter_probability),
        sample_blur_kernel(rng, config.blur_probability),
    )


def apply_strong_transform(
    images: Tensor, transform: StrongTransform, bands: InputBands | None = None
) -> Tensor:
    """Augment (B, C, H, W) images in [0, 1]; the output has the same shape and range."""
    return blur_images(
        apply_color_transform(images, transform.color_transform, bands), transform.blur_kernel
    )
