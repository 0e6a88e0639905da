"""A source crop's second view. With a translator this is CrDoMix."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddb.core.batch import Size
from ddb.core.input_bands import InputBands
from ddb.methods.diga.config import DigaSharedConfig
from ddb.models.cyclegan import Translator
from ddb.transforms.mixing import ClassMix, CutMix, MaskGenerator, mix_images
from ddb.transforms.photometric import (
    PhotometricConfig,
    PhotometricTransform,
    apply_photometric_transform,
    sample_photometric_transform,
)

CLASS_MIX = ClassMix(0.5, as_diga=True)
MASK_GENERATORS: dict[str, MaskGenerator] = {"class": CLASS_MIX, "box": CutMix(0.5)}


class SecondViewParams(NamedTuple):
    photometric_transform: PhotometricTransform
    mask_params: Tensor


@dataclass(frozen=True)
class SecondView:
    """Holds no network, because data loader workers receive a copy of it."""

    shared_config: DigaSharedConfig
    photometric_config: PhotometricConfig

    def sample_params(self, rng: np.random.Generator, size: Size) -> SecondViewParams:
        generator = MASK_GENERATORS[self.shared_config.mix_mask]
        return SecondViewParams(
            sample_photometric_transform(rng, self.photometric_config),
            generator.sample_params(rng, size),
        )

    @torch.no_grad()
    def __call__(
        self,
        images: Tensor,
        labels: Tensor,
        params: SecondViewParams,
        translator: Translator | None,
        bands: InputBands | None = None,
    ) -> Tensor:
        """Return the second view of (B, C, H, W) images in [0, 1]. The labels remain valid."""
        augmented = apply_photometric_transform(
            images, params.photometric_transform, self.photometric_config.blend, bands
        )
        if translator is None:
            return augmented
        mask = MASK_GENERATORS[self.shared_config.mix_mask](params.mask_params, labels)
        # A class mask selects the augmented pixels, whereas a box selects the translated ones.
        augmented_mask = mask if self.shared_config.mix_mask == "class" else ~mask
        return mix_images(augmented_mask, augmented, translator.transfer_style(images, "source"))
