"""The fixed crops on which the candidates for the final model are compared."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddb.core.batch import SampleContext, to_float_images
from ddb.core.classes import IGNORE_INDEX
from ddb.data.prepared_dataset import LabeledSplit, UnlabeledSplit
from ddb.data.samplers import (
    LabeledCropSampler,
    RareClassConfig,
    SamplingConfig,
    UnlabeledCropSampler,
    ZoomConfig,
)
from ddb.models.segmenter import Segmenter
from ddb.transforms.color_jitter import ColorTransform, apply_color_transform, sample_color_jitter

SOURCE_CROPS, TARGET_CROPS = 32, 48
REFERENCE_SIDE, MAX_COUNT_FACTOR = 336, 4  # smaller crops are more, up to this factor
GRID_SIDE = 48  # about this many rows and columns of a crop's pixels are kept
# Source crops are made harder, so that confidence is calibrated on errors like the target's.
JITTER_STRENGTHS, JITTER_PROBABILITY = np.array([0.15, 0.5, 0.5, 0.1]), 0.8
RARE_CLASSES = RareClassConfig(enabled=True, temperature=0.1)


class SelectionCrop(NamedTuple):
    """Each model samples the pixels again, since all crops of many bands would take gigabytes."""

    sampler: LabeledCropSampler | UnlabeledCropSampler
    context: SampleContext
    pixel_indices: Tensor  # (P,) into the flattened crop
    jitter: ColorTransform | None = None  # with a batch axis

    def load_image(self, network: Segmenter) -> Tensor:
        """(1, C, H, W) float32 in [0, 1], on the device of `network`."""
        image = to_float_images(self.sampler(self.context).images[None].to(network.device))
        if self.jitter is None:
            return image
        jitter = ColorTransform(*(values.to(network.device) for values in self.jitter))
        return apply_color_transform(image, jitter, network.bands)


def _scale_crop_count(count: int, sampling: SamplingConfig) -> int:
    factor = round(REFERENCE_SIDE**2 / math.prod(sampling.crop_size))
    return count * min(max(factor, 1), MAX_COUNT_FACTOR)


def _select_pixels(valid_mask: Tensor) -> Tensor:
    """(P,) flat indices of the points of a regular grid where (H, W) `valid_mask` is True."""
    stride = math.ceil(math.sqrt(valid_mask.numel()) / GRID_SIDE)
    on_grid = torch.zeros_like(valid_mask)
    on_grid[::stride, ::stride] = True
    return (valid_mask & on_grid).flatten().nonzero()[:, 0]


def sample_source_crops(
    split: LabeledSplit, sampling: SamplingConfig
) -> tuple[list[SelectionCrop], Tensor]:
    """Color-jittered crops that favor rare classes, and the (S,) labels of all their pixels."""
    if not len(split):
        return [], torch.empty(0, dtype=torch.long)
    sampler = LabeledCropSampler(split, sampling.model_copy(update={"rare_classes": RARE_CLASSES}))
    crops, labels = [], []
    for index in range(_scale_crop_count(SOURCE_CROPS, sampling)):
        mask = sampler(context := SampleContext(0, index)).labels
        jitter = sample_color_jitter(
            context.create_rng("jitter"), JITTER_STRENGTHS, JITTER_PROBABILITY
        )
        batched_jitter = ColorTransform(*(values[None] for values in jitter))
        pixel_indices = _select_pixels(mask != IGNORE_INDEX)
        crops.append(SelectionCrop(sampler, context, pixel_indices, batched_jitter))
        labels.append(mask.flatten()[pixel_indices])
    return crops, torch.cat(labels).long()


def sample_target_crops(split: UnlabeledSplit, sampling: SamplingConfig) -> list[SelectionCrop]:
    """Crops at the scale of inference, without their padding, nodata and ignored margins."""
    sampler = UnlabeledCropSampler(split, sampling.model_copy(update={"zoom": ZoomConfig()}))
    indices = range(_scale_crop_count(TARGET_CROPS, sampling))
    return [
        SelectionCrop(sampler, context, _select_pixels(sampler(context).valid_mask))
        for context in (SampleContext(0, index) for index in indices)
    ]


@torch.no_grad()
def predict_crop_logits(network: Segmenter, crops: Sequence[SelectionCrop]) -> Tensor:
    """(K, P) float32 logits on the CPU, at the selected pixels of all crops."""
    logits = []
    for crop in crops:
        image = crop.load_image(network)
        maps = network.forward_padded(image).resize_logits(image.shape[-2:])
        logits.append(maps[0].flatten(1)[:, crop.pixel_indices].float().cpu())
    return torch.cat(logits, 1)
