"""Cross-path knowledge distillation (DDB, section 3.3): two frozen teachers, one student."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from ddb.core.base_config import BaseConfig, UnitInterval
from ddb.core.batch import LabeledBatch, SampleContext, UnlabeledBatch
from ddb.core.classes import IGNORE_INDEX
from ddb.core.image_scale import ScaleFactors
from ddb.core.upsampling import upsample
from ddb.data.samplers import CropSampler
from ddb.engine.config import Multiplier
from ddb.engine.metric_accumulator import MetricAccumulator
from ddb.engine.runtime import Runtime
from ddb.engine.trainer import LossIterator
from ddb.methods.base import SegmenterMethod
from ddb.methods.label_loss import PLAIN_LOSS, LabelLoss
from ddb.methods.losses import compute_distillation_loss
from ddb.methods.prototypes import Prototypes, compute_affinity
from ddb.methods.supervised import compute_supervised_loss
from ddb.models.segmenter import Segmenter
from ddb.models.training_output import sample_box_position
from ddb.transforms.color_jitter import (
    ColorTransform,
    sample_source_distortion,
)
from ddb.transforms.strong_augmentation import (
    StrongAugmentationConfig,
    StrongTransform,
    sample_strong_transform,
)


class LabelOnceConfig(BaseConfig):
    enabled: bool = False
    zooms: ScaleFactors = [1]  # test-time scale factors; every second one is flipped horizontally
    balance: UnitInterval = 0.3  # maximum logit adjustment tau
    dropped_share: float = Field(0.4, ge=0, lt=1)
    sure: UnitInterval = 0.75  # pixels with at least this confidence are always kept
    source_weight: float = Field(1, ge=0)


class CkdConfig(BaseConfig):
    hard: bool = True
    adaptive: bool = True
    soft_weight: float = Field(0.1, gt=0)
    soft_temperature: float = Field(1, gt=0)
    distort_source: bool = True
    augment: StrongAugmentationConfig = StrongAugmentationConfig()
    start: Literal["pretrained", "region", "class"] = "pretrained"
    length: Multiplier = 1  # multiplies train.steps
    lr_scale: Multiplier = 1
    label_once: LabelOnceConfig = LabelOnceConfig()


class CkdBatch(NamedTuple):
    source: LabeledBatch
    target: UnlabeledBatch
    distortion: ColorTransform
    strong_transform: StrongTransform
    source_box: Tensor | None = None  # (B, 2): the position of HRDA's detail crop
    target_box: Tensor | None = None


@dataclass(frozen=True)
class CkdSampler:
    source: CropSampler[LabeledBatch]
    target: CropSampler[UnlabeledBatch]
    config: CkdConfig

    def __call__(self, context: SampleContext) -> CkdBatch:
        source, target = self.source(context), self.target(context)
        create_rng, config = context.create_rng, self.config
        transform = sample_strong_transform(create_rng("strong_augmentation"), config.augment)
        distortion = sample_source_distortion(
            create_rng("source_distortion"), config.distort_source
        )
        return CkdBatch(
            source,
            target,
            distortion,
            transform,
            sample_box_position(context, "source"),
            sample_box_position(context, "target"),
        )


class Teacher(NamedTuple):
    network: Segmenter
    prototypes: Prototypes | None  # only an adaptive ensemble has them


def prepare_teachers(teachers: Sequence[Teacher], runtime: Runtime) -> list[Teacher]:
    return [
        Teacher(
            runtime.prepare_for_inference(network),
            prototypes and runtime.upload_tensors(prototypes),
        )
        for network, prototypes in teachers
    ]


def _compute_teacher_scores(teacher: Teacher, images: Tensor, hard: bool) -> Tensor:
    size = teacher.network.get_label_size(images)
    logits, features = teacher.network(images)
    scores = upsample(logits, size)
    if hard:
        scores = scores.softmax(1)
    if teacher.prototypes:
        return scores * compute_affinity(features, teacher.prototypes, size)
    return scores


def compute_ensemble_scores(teachers: Sequence[Teacher], images: Tensor, hard: bool) -> Tensor:
    """Return (B, K, H, W) mean probabilities (hard) or logits, not renormalized after weighting."""
    scores = _compute_teacher_scores(teachers[0], images, hard)
    for teacher in teachers[1:]:
        scores += _compute_teacher_scores(teacher, images, hard)
    return scores.div_(len(teachers))


def compute_confidence_and_labels(class_scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (B, H, W) confidence and labels of (B, K, H, W) unnormalized scores."""
    max_scores, labels = class_scores.max(1)
    return max_scores / class_scores.sum(1).clamp(min=1e-30), labels


class DistillationTargets(NamedTuple):
    inputs: Tensor  # (B, C, h, w): the augmented target crops
    class_scores: Tensor  # (B, K, H, W): the ensemble's probabilities (hard) or logits (soft)
    labels: Tensor  # (B, H, W)
    confidence: Tensor  # (B, H, W)


class Ckd(SegmenterMethod):
    def __init__(
        self,
        network: Segmenter,
        teachers: Sequence[Teacher],
        config: CkdConfig,
        runtime: Runtime,
        label_loss: LabelLoss = PLAIN_LOSS,
    ) -> None:
        super().__init__(network, runtime)
        self.teachers = prepare_teachers(teachers, runtime)
        self.config, self.label_loss = config, label_loss
        self.compute_supervised_loss = runtime.compile(compute_supervised_loss)
        self.compute_soft_loss = runtime.compile(self._compute_soft_loss)
        self.compute_targets = runtime.compile(self._compute_targets)
        self.distort_source = runtime.compile(self.space.distort_source)

    def compute_losses(
        self, batch: CkdBatch, step: int, metrics: MetricAccumulator
    ) -> LossIterator:
        source = self.distort_source(self.space.load_inputs(batch.source.images), batch.distortion)
        loss = self.compute_supervised_loss(
            self.network, source, batch.source.labels, self.label_loss, batch.source_box
        )
        yield {"source": loss}

        targets = self.compute_targets(batch.target, batch.strong_transform)
        valid_mask = batch.target.valid_mask
        if self.config.hard:
            loss = self.compute_supervised_loss(
                self.network, targets.inputs, targets.labels, PLAIN_LOSS, batch.target_box
            )
        else:
            loss = self.compute_soft_loss(
                targets.inputs, targets.class_scores, valid_mask, batch.target_box
            )
        yield {"distillation": loss}

        class_count = targets.class_scores.shape[1]
        metrics.add_pseudo_labels(targets.labels, targets.confidence, valid_mask, class_count)
        metrics.set_preview("distilled", self.space.restore_images(targets.inputs), targets.labels)

    @torch.no_grad()
    def _compute_targets(
        self, target: UnlabeledBatch, transform: StrongTransform
    ) -> DistillationTargets:
        inputs = self.space.load_inputs(target.images)
        scores = compute_ensemble_scores(self.teachers, inputs, self.config.hard)
        class_scores = scores if self.config.hard else scores.softmax(1)
        confidence, labels = compute_confidence_and_labels(class_scores)
        labels = torch.where(target.valid_mask, labels, IGNORE_INDEX)
        augmented = self.space.augment_strongly(inputs, transform)
        return DistillationTargets(augmented, scores, labels, confidence)

    def _compute_soft_loss(
        self,
        images: Tensor,
        teacher_logits: Tensor,
        valid_mask: Tensor,
        box_position: Tensor | None,
    ) -> Tensor:
        divergence = self.network.forward_heads(images, box_position).sum_losses(
            compute_distillation_loss, teacher_logits, valid_mask, self.config.soft_temperature
        )
        return self.config.soft_weight * divergence
