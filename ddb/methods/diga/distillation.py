"""DiGA's optional distillation stage. Its settings are unpublished, so it follows ProDA's."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ddb.core.batch import LabeledBatch, SampleContext, UnlabeledBatch, to_float_images
from ddb.core.classes import IGNORE_INDEX
from ddb.core.upsampling import upsample
from ddb.data.samplers import LabeledCropSampler, UnlabeledCropSampler
from ddb.engine.metric_accumulator import MetricAccumulator
from ddb.engine.runtime import Runtime
from ddb.engine.trainer import LossIterator
from ddb.methods.base import SegmenterMethod
from ddb.methods.diga.config import DistillationConfig
from ddb.methods.label_loss import PLAIN_LOSS, LabelLoss
from ddb.methods.losses import compute_distillation_loss, compute_pixel_loss
from ddb.models.segmenter import Segmenter
from ddb.models.training_output import TrainingOutput, sample_box_position
from ddb.transforms.strong_augmentation import (
    StrongTransform,
    sample_strong_transform,
)


class DistillationBatch(NamedTuple):
    source: LabeledBatch
    target: UnlabeledBatch
    strong_transform: StrongTransform
    source_box: Tensor | None = None  # (B, 2): the position of HRDA's detail crop
    target_box: Tensor | None = None


@dataclass(frozen=True)
class DistillationSampler:
    source: LabeledCropSampler
    target: UnlabeledCropSampler
    config: DistillationConfig

    def __call__(self, context: SampleContext) -> DistillationBatch:
        crops = self.source(context), self.target(context)
        return DistillationBatch(
            *crops,
            sample_strong_transform(context.create_rng("strong_augmentation"), self.config.augment),
            sample_box_position(context, "source"),
            sample_box_position(context, "target"),
        )


class TeacherOutput(NamedTuple):
    images: Tensor  # (B, C, H, W): the augmented target crops
    logits: Tensor  # (B, K, H, W): for the augmented crops
    labels: Tensor  # (B, H, W): confident pseudo-labels of the clean crops
    confidence: Tensor  # (B, H, W)


class Distillation(SegmenterMethod):
    def __init__(
        self,
        network: Segmenter,
        teacher: Segmenter,
        config: DistillationConfig,
        runtime: Runtime,
        label_loss: LabelLoss = PLAIN_LOSS,
    ) -> None:
        super().__init__(network, runtime)
        self.config, self.label_loss = config, label_loss
        self.teacher = runtime.prepare_for_inference(teacher)
        self.compute_source_loss = runtime.compile(self._compute_source_loss)
        self.run_teacher = runtime.compile(self._run_teacher)
        self.compute_target_losses = runtime.compile(self._compute_target_losses)

    def compute_losses(
        self, batch: DistillationBatch, step: int, metrics: MetricAccumulator
    ) -> LossIterator:
        yield {"source": self.compute_source_loss(batch.source, batch.source_box)}
        teacher_output = self.run_teacher(batch.target, batch.strong_transform)
        valid_mask = batch.target.valid_mask
        yield self.compute_target_losses(teacher_output, valid_mask, batch.target_box)
        metrics.add_pseudo_labels(
            teacher_output.labels,
            teacher_output.confidence,
            valid_mask,
            teacher_output.logits.shape[1],
        )
        metrics.set_preview("distilled", teacher_output.images, teacher_output.labels)

    def _run_student(self, images: Tensor, box_position: Tensor | None) -> TrainingOutput:
        """The crop size suits the teacher, so the student may need padding."""
        padded, (height, width) = self.network.pad_images(images), images.shape[-2:]
        # A detail crop could reach into the padding, where there are no labels.
        position = box_position if padded.shape == images.shape else None
        return self.network.forward_heads(padded, position).map_logits(
            lambda logits: upsample(logits, padded.shape[-2:])[..., :height, :width]
        )

    def _compute_source_loss(self, source: LabeledBatch, box_position: Tensor | None) -> Tensor:
        output = self._run_student(to_float_images(source.images), box_position)
        return self.label_loss(output, source.labels)

    @torch.no_grad()
    def _run_teacher(self, target: UnlabeledBatch, transform: StrongTransform) -> TeacherOutput:
        clean = to_float_images(target.images)
        augmented = self.space.augment_strongly(clean, transform)
        views = torch.cat([clean, clean.flip(3), augmented])
        output = self.teacher.forward_padded(views)
        unflipped, flipped, logits = output.resize_logits(views.shape[-2:]).chunk(3)
        confidence, labels = ((unflipped.softmax(1) + flipped.softmax(1).flip(3)) / 2).max(1)
        is_confident = target.valid_mask & (confidence >= self.config.confidence_threshold)
        return TeacherOutput(
            augmented, logits, torch.where(is_confident, labels, IGNORE_INDEX), confidence
        )

    def _compute_target_losses(
        self, teacher_output: TeacherOutput, valid_mask: Tensor, box_position: Tensor | None
    ) -> dict[str, Tensor]:
        output = self._run_student(teacher_output.images, box_position)
        compute_divergence = partial(compute_distillation_loss, temperature=1)
        divergence = output.sum_losses(compute_divergence, teacher_output.logits, valid_mask)
        return {
            "target": output.sum_losses(compute_pixel_loss, teacher_output.labels),
            "distillation": self.config.soft_weight * divergence,
        }
