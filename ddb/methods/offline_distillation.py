"""Offline distillation: the teachers pseudo-label each whole target image before training.

They use the full image context at several scales, and do not run during training steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddb.core.batch import (
    LabeledBatch,
    PseudoLabeledBatch,
    SampleContext,
    to_float_images,
    to_image_batch,
)
from ddb.core.classes import IGNORE_INDEX
from ddb.core.image_scale import compute_scaled_size
from ddb.core.upsampling import upsample
from ddb.data.samplers import LabeledCropSampler, UnlabeledCropSampler
from ddb.data.shards import ShardReader
from ddb.engine.metric_accumulator import MetricAccumulator
from ddb.engine.runtime import Runtime
from ddb.engine.trainer import LossIterator
from ddb.methods.base import SegmenterMethod
from ddb.methods.ckd import CkdConfig, Teacher, compute_ensemble_scores
from ddb.methods.label_loss import PLAIN_LOSS, LabelLoss
from ddb.methods.losses import compute_distillation_loss, compute_pixel_loss
from ddb.methods.soft_targets import decompress_logits
from ddb.models.segmenter import Segmenter
from ddb.models.training_output import TrainingOutput, sample_box_position
from ddb.transforms.color_jitter import (
    ColorTransform,
    sample_source_distortion,
)
from ddb.transforms.mixing import ClassMix, CutMix, NoMask, OneOf, mix_images
from ddb.transforms.strong_augmentation import (
    StrongTransform,
    sample_strong_transform,
)

# Unmixed crops keep the context that large classes need; mixed ones stop thin classes growing.
MASK_GENERATOR = OneOf([CutMix(), ClassMix(), NoMask(), NoMask()])


@torch.no_grad()
def compute_multiscale_scores(
    teachers: Sequence[Teacher], image: np.ndarray, config: CkdConfig
) -> Tensor:
    """Return the ensemble's (K, H, W) scores for an (H, W, 3) image, summed over scale factors.

    Hard and soft targets both derive from these.
    """
    network, size = teachers[0].network, (image.shape[0], image.shape[1])
    images, total = to_image_batch(image, network.device), torch.zeros((), device=network.device)
    for index, scale_factor in enumerate(config.label_once.zooms):
        (height, width), flip_axes = compute_scaled_size(*size, scale_factor), [3] * (index % 2)
        inputs = network.pad_images(upsample(images, (height, width)).flip(flip_axes))
        scores = compute_ensemble_scores(teachers, inputs, hard=True)[..., :height, :width]
        total = total + upsample(scores.flip(flip_axes), size)[0]
    return total


class OfflineBatch(NamedTuple):
    source: LabeledBatch
    target: PseudoLabeledBatch
    mask_params: Any
    distortion: ColorTransform
    strong_transform: StrongTransform
    soft_targets: Tensor  # (B, H, W, 2k) uint8 compressed probabilities; k = 0 if `ckd.hard`
    joint_box: Tensor | None = None  # (B, 2): the position of HRDA's detail crop


@dataclass(frozen=True)
class OfflineSampler:
    source: LabeledCropSampler
    target: UnlabeledCropSampler
    pseudo_labels: ShardReader  # per image, (H, W, 1 + 2k): label, then soft targets
    config: CkdConfig

    def __call__(self, context: SampleContext) -> OfflineBatch:
        images, targets = self.target.sample_pseudo_labeled(context, self.pseudo_labels)
        create_rng, config = context.create_rng, self.config
        return OfflineBatch(
            self.source(context),
            PseudoLabeledBatch(images, targets[..., 0]),
            MASK_GENERATOR.sample_params(create_rng("mix_mask"), self.source.crop_size),
            sample_source_distortion(create_rng("source_distortion"), config.distort_source),
            sample_strong_transform(create_rng("strong_augmentation"), config.augment),
            targets[..., 1:],
            sample_box_position(context, "joint"),
        )


class MixedCrops(NamedTuple):
    images: Tensor  # (B, C, H, W)
    labels: Tensor  # (B, H, W); IGNORE_INDEX on unlabeled, padded and low-confidence pixels
    source_mask: Tensor  # (B, H, W) bool


class OfflineDistillation(SegmenterMethod):
    def __init__(
        self,
        network: Segmenter,
        config: CkdConfig,
        runtime: Runtime,
        label_loss: LabelLoss = PLAIN_LOSS,
    ) -> None:
        super().__init__(network, runtime)
        self.config, self.label_loss = config, label_loss
        self.transform_crops = runtime.compile(self._transform_crops)
        self.compute_joint_losses = runtime.compile(self._compute_joint_losses)

    def compute_losses(
        self, batch: OfflineBatch, step: int, metrics: MetricAccumulator
    ) -> LossIterator:
        source, mixed = self.transform_crops(batch)
        yield self.compute_joint_losses(source, mixed, batch)
        pseudo_labels = batch.target.pseudo_labels
        metrics.add_label_frequencies(
            pseudo_labels, pseudo_labels != IGNORE_INDEX, self.network.classifier.out_channels
        )
        metrics.set_preview("taught", mixed.images, mixed.labels)

    def _transform_crops(self, batch: OfflineBatch) -> tuple[Tensor, MixedCrops]:
        """Return the distorted (B, C, H, W) source crops, and the mixed crops."""
        source = to_float_images(batch.source.images)
        mask = MASK_GENERATOR(batch.mask_params, batch.source.labels)
        mixed = mix_images(mask, source, to_float_images(batch.target.images))
        mixed = self.space.augment_strongly(mixed, batch.strong_transform)
        labels = torch.where(mask, batch.source.labels, batch.target.pseudo_labels)
        return self.space.distort_source(source, batch.distortion), MixedCrops(mixed, labels, mask)

    def _compute_joint_losses(
        self, source: Tensor, mixed: MixedCrops, batch: OfflineBatch
    ) -> dict[str, Tensor]:
        # One pass, so that batch statistics match the running ones, which span both domains.
        output = self.network.forward_heads(torch.cat([source, mixed.images]), batch.joint_box)
        source_output, mixed_output = output.split_batch(len(source))
        source_loss = self.label_loss(source_output, batch.source.labels)
        return {
            "source": self.config.label_once.source_weight * source_loss,
            "distillation": self._compute_mixed_loss(mixed_output, mixed, batch.soft_targets),
        }

    def _compute_mixed_loss(
        self, output: TrainingOutput, mixed: MixedCrops, targets: Tensor
    ) -> Tensor:
        """Soft targets replace the one-hot label of each target pixel that has one."""
        if self.config.hard:
            return output.sum_losses(compute_pixel_loss, mixed.labels)
        output = output.upsample_logits(mixed.labels.shape[-2:])
        temperature = self.config.soft_temperature
        teacher_logits = decompress_logits(targets, output.logits.shape[1], temperature)
        valid_mask = ~mixed.source_mask & (mixed.labels != IGNORE_INDEX)
        divergence = output.sum_losses(
            compute_distillation_loss, teacher_logits, valid_mask, temperature
        )
        source_loss = output.sum_losses(compute_pixel_loss, mixed.labels, mixed.source_mask)
        return source_loss + self.config.soft_weight * divergence
