"""What differs between training on pixels and training on cached encodings.

A method's step is written once, with these operations on its (B, C, h, w) inputs.
"""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from ddb.core.batch import to_float_images
from ddb.models.decoder_only import DecoderOnlySegmenter
from ddb.models.frozen_vit import GRID
from ddb.models.segmenter import Segmenter
from ddb.transforms.color_jitter import ColorTransform, apply_color_transform
from ddb.transforms.mixing import mix_images
from ddb.transforms.strong_augmentation import StrongTransform, apply_strong_transform


@dataclass(frozen=True)
class PixelSpace:
    """Inputs are (B, C, H, W) images in [0, 1], and are augmented in each step."""

    network: Segmenter

    def load_inputs(self, crops: Tensor) -> Tensor:
        """Convert the `images` of a batch."""
        return to_float_images(crops)

    def distort_source(self, inputs: Tensor, transform: ColorTransform) -> Tensor:
        return apply_color_transform(inputs, transform, self.network.bands)

    def augment_strongly(self, inputs: Tensor, transform: StrongTransform) -> Tensor:
        return apply_strong_transform(inputs, transform, self.network.bands)

    def mix_inputs(self, mask: Tensor, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mixed inputs, and the (B, H, W) mask nearest to `mask` that they follow."""
        return mix_images(mask, source, target), mask

    def restore_images(self, inputs: Tensor) -> Tensor:
        """Return (B, C, H, W) images in [0, 1], for a preview."""
        return inputs


@dataclass(frozen=True)
class FeatureSpace(PixelSpace):
    """Inputs are (B, C, h, w) encodings.

    Source crops were augmented before encoding. The student's only augmentation of the target is
    its decoder's channel dropout.
    """

    network: DecoderOnlySegmenter

    def load_inputs(self, crops: Tensor) -> Tensor:
        return crops.float().movedim(3, 1)

    def distort_source(self, inputs: Tensor, transform: ColorTransform) -> Tensor:
        return inputs

    def augment_strongly(self, inputs: Tensor, transform: StrongTransform) -> Tensor:
        return inputs

    def mix_inputs(self, mask: Tensor, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """A patch comes whole from the domain that has most of it, unless `mask` is a blend."""
        fractions = F.avg_pool2d(mask.float(), GRID)
        patch_mask = fractions if mask.is_floating_point() else fractions >= 0.5
        aligned_mask = patch_mask.repeat_interleave(GRID, 1).repeat_interleave(GRID, 2)
        return mix_images(patch_mask, source, target), aligned_mask

    def restore_images(self, inputs: Tensor) -> Tensor:
        return self.network.restore_images(inputs)


def select_input_space(network: Segmenter) -> PixelSpace:
    return (
        FeatureSpace(network) if isinstance(network, DecoderOnlySegmenter) else PixelSpace(network)
    )
