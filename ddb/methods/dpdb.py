"""Dual-path domain bridging (DDB, section 3.2). The two teachers differ only in their bridge."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from ddb.core.base_config import BaseConfig, UnitInterval
from ddb.core.batch import LabeledBatch, SampleContext, UnlabeledBatch
from ddb.core.classes import IGNORE_INDEX
from ddb.core.upsampling import upsample
from ddb.data.samplers import CropSampler
from ddb.engine.config import Multiplier
from ddb.engine.metric_accumulator import MetricAccumulator
from ddb.engine.runtime import Runtime
from ddb.engine.trainer import CheckpointState, LossIterator
from ddb.methods.base import SegmenterMethod
from ddb.methods.ema import EmaTeacher
from ddb.methods.feature_distance import (
    compute_feature_distance,
    compute_thing_feature_distance,
    find_thing_classes,
)
from ddb.methods.label_loss import PLAIN_LOSS, LabelLoss
from ddb.methods.losses import compute_pixel_loss
from ddb.methods.pseudo_labels import select_above_class_mean
from ddb.models.segmenter import Segmenter
from ddb.models.training_output import TrainingOutput, sample_box_position
from ddb.transforms.color_jitter import (
    ColorTransform,
    sample_source_distortion,
)
from ddb.transforms.mixing import MaskGenerator
from ddb.transforms.patch_masking import MaskingConfig, mask_blocks, sample_visible_blocks
from ddb.transforms.strong_augmentation import (
    StrongAugmentationConfig,
    StrongTransform,
    sample_strong_transform,
)
from ddb.transforms.style_transfer import StyleTransfer


class DpdbConfig(BaseConfig):
    length: Multiplier = 1  # multiplies train.steps
    distort_source: bool = False
    ema_momentum: float = Field(0.99, ge=0, lt=1)
    confidence_threshold: UnitInterval = 0.968
    later_lr_scale: float = Field(0.1, gt=0, le=1)  # for teachers initialized from a student
    augment: StrongAugmentationConfig = StrongAugmentationConfig()
    weighting: Literal["batch", "class"] = "batch"  # of pseudo-labels
    flip_teacher: bool = False  # average the teacher's logits over a horizontal flip
    masking: MaskingConfig = MaskingConfig()
    feature_distance: float = Field(0, ge=0)  # weight of the loss to the pretrained features
    feature_classes: list[str] = []  # if any: DAFormer's distance, on their source cells only
    target_statistics: bool = False  # recompute batch norm statistics on the target


class Bridge(NamedTuple):
    mask_generator: MaskGenerator
    source_style: StyleTransfer | None = None
    target_style: StyleTransfer | None = None
    self_training: bool = True


class DpdbBatch(NamedTuple):
    source: LabeledBatch
    target: UnlabeledBatch
    mask_params: Any  # from the mask generator's sample_params
    strong_transform: StrongTransform
    distortion: ColorTransform
    visible_blocks: Tensor  # (B, rows, columns) bool, for masked image consistency
    source_box: Tensor | None = None  # (B, 2): the position of HRDA's detail crop
    mixed_box: Tensor | None = None
    masked_box: Tensor | None = None


@dataclass(frozen=True)
class DpdbSampler:
    source: CropSampler[LabeledBatch]
    target: CropSampler[UnlabeledBatch]
    mask_generator: MaskGenerator
    config: DpdbConfig

    def __call__(self, context: SampleContext) -> DpdbBatch:
        create_rng, size, config = context.create_rng, self.source.crop_size, self.config
        return DpdbBatch(
            self.source(context),
            self.target(context),
            self.mask_generator.sample_params(create_rng("mix_mask"), size),
            sample_strong_transform(create_rng("strong_augmentation"), config.augment),
            sample_source_distortion(create_rng("source_distortion"), config.distort_source),
            sample_visible_blocks(create_rng("masked_blocks"), size, config.masking),
            sample_box_position(context, "source"),
            sample_box_position(context, "mixed"),
            sample_box_position(context, "masked"),
        )


class BridgedBatch(NamedTuple):
    images: Tensor  # (B, C, H, W), or (B, C, h, w) encodings
    mask: Tensor  # (B, H, W): source weight of each pixel
    labels: Tensor  # (B, H, W): from the domain with the larger weight
    pseudo_labels: Tensor  # (B, H, W)
    confidence: Tensor  # (B, H, W)
    confident_fraction: Tensor  # (): of the valid target pixels in the global batch
    pseudo_label_weight: Tensor  # () or (B, H, W)


class Dpdb(SegmenterMethod):
    def __init__(
        self,
        network: Segmenter,
        bridge: Bridge,
        config: DpdbConfig,
        runtime: Runtime,
        pretrained: Segmenter | None = None,
        label_loss: LabelLoss = PLAIN_LOSS,
        class_names: Sequence[str] = (),
    ) -> None:
        """`pretrained` provides the reference encoder for `config.feature_distance`."""
        self.pretrained = pretrained and runtime.prepare_for_inference(pretrained.eval())
        super().__init__(network, runtime)
        self.label_loss = label_loss
        thing_names = config.feature_classes if pretrained else []
        thing_classes = find_thing_classes(thing_names, class_names)
        self.thing_classes = torch.tensor(thing_classes, dtype=torch.int64, device=runtime.device)
        self.teacher = EmaTeacher(self.network, config.ema_momentum)
        self.bridge, self.config, self.process_group = bridge, config, runtime.process_group
        self.compute_source_losses = runtime.compile(self._compute_source_losses)
        self.distort_source = runtime.compile(self.space.distort_source)
        self.transfer_styles = runtime.compile(self._transfer_styles)
        self.build_bridged_batch = runtime.compile(self._build_bridged_batch)
        self.compute_bridge_losses = runtime.compile(self._compute_bridge_losses)
        self.compute_masked_loss = runtime.compile(self._compute_masked_loss)

    def get_checkpoint_state(self) -> CheckpointState:
        return {"network": self.network, "teacher": self.teacher.network}

    def compute_losses(
        self, batch: DpdbBatch, step: int, metrics: MetricAccumulator
    ) -> LossIterator:
        source, target = self.transfer_styles(batch)
        inputs = source
        if self.config.distort_source:
            inputs = self.distort_source(source, batch.distortion)
        yield self.compute_source_losses(inputs, batch.source.labels, batch.source_box)
        if not self.bridge.self_training:
            metrics.set_preview("unbridged", self.space.restore_images(inputs), batch.source.labels)
            return

        self.teacher.update(step)
        mixed = self.build_bridged_batch(source, target, batch)
        yield self.compute_bridge_losses(mixed, batch.source.labels, batch.mixed_box)
        if self.config.masking.weight:
            yield {"masked": self.compute_masked_loss(target, mixed, batch)}

        class_count = self.network.classifier.out_channels
        metrics.add_pseudo_labels(
            mixed.pseudo_labels, mixed.confidence, batch.target.valid_mask, class_count
        )
        metrics.add_value("pseudo_label/confident_share", mixed.confident_fraction)
        metrics.set_preview("bridged", self.space.restore_images(mixed.images), mixed.labels)

    @torch.no_grad()
    def _transfer_styles(self, batch: DpdbBatch) -> tuple[Tensor, Tensor]:
        source, target = (
            self.space.load_inputs(batch.source.images),
            self.space.load_inputs(batch.target.images),
        )
        _, source_style, target_style, _ = self.bridge
        return (
            source_style(source, target) if source_style else source,
            target_style(target, source) if target_style else target,
        )

    @torch.no_grad()
    def _build_bridged_batch(
        self, source: Tensor, target: Tensor, batch: DpdbBatch
    ) -> BridgedBatch:
        valid_mask = batch.target.valid_mask
        logits = upsample(self.teacher.network.forward_heads(target).logits, valid_mask.shape[-2:])
        if self.config.flip_teacher:
            flipped = self.teacher.network.forward_heads(target.flip(3)).logits.flip(3)
            logits = (logits + upsample(flipped, valid_mask.shape[-2:])) / 2
        confidence, pseudo_labels = logits.softmax(1).max(1)
        pseudo_labels = torch.where(valid_mask, pseudo_labels, IGNORE_INDEX)
        confident = (confidence >= self.config.confidence_threshold) & valid_mask
        counts = self.process_group.all_reduce(torch.stack([confident.sum(), valid_mask.sum()]))
        weights = confident_fraction = counts[0] / counts[1].clamp(min=1)
        if self.config.weighting == "class":
            threshold = self.config.confidence_threshold
            weights = select_above_class_mean(
                confidence, pseudo_labels, threshold, self.process_group
            ).float()

        mask = self.bridge.mask_generator(batch.mask_params, batch.source.labels)
        images, mask = self.space.mix_inputs(mask, source, target)
        images = self.space.augment_strongly(images, batch.strong_transform)
        labels = torch.where(mask > 0.5, batch.source.labels, pseudo_labels)
        return BridgedBatch(
            images, mask, labels, pseudo_labels, confidence, confident_fraction, weights
        )

    def _compute_feature_loss(
        self, name: str, output: TrainingOutput, images: Tensor, true_labels: Tensor | None = None
    ) -> dict[str, Tensor]:
        """The feature distance of (B, C, H, W) images, if it is enabled for them."""
        if self.pretrained is None:
            return {}
        if not self.config.feature_classes:
            distance = compute_feature_distance(output.encoded, self.pretrained.encode(images))
        elif true_labels is None:
            return {}
        else:
            encodings = output.encoded, self.pretrained.encode(images)
            distance = compute_thing_feature_distance(
                *encodings, true_labels, self.thing_classes, self.process_group
            )
        return {f"{name}_features": self.config.feature_distance * distance}

    def _compute_source_losses(
        self, images: Tensor, labels: Tensor, box_position: Tensor | None = None
    ) -> dict[str, Tensor]:
        output = self.network.forward_heads(images, box_position)
        distance = self._compute_feature_loss("source", output, images, labels)
        return {"source": self.label_loss(output, labels), **distance}

    def _compute_bridge_losses(
        self, mixed: BridgedBatch, source_labels: Tensor, box_position: Tensor | None = None
    ) -> dict[str, Tensor]:
        output = self.network.forward_heads(mixed.images, box_position)
        distance = self._compute_feature_loss("bridge", output, mixed.images)
        mask, weight = mixed.mask, mixed.pseudo_label_weight
        if mask.dtype == torch.bool:
            loss = self.label_loss.compute_mixed_loss(output, mixed.labels, mask, weight)
        else:
            output = output.upsample_logits(source_labels.shape[-2:])
            source_weight = mask * self.label_loss.get_pixel_weights(source_labels)
            loss = output.sum_losses(compute_pixel_loss, mixed.pseudo_labels, (1 - mask) * weight)
            loss = output.sum_losses(compute_pixel_loss, source_labels, source_weight) + loss
        return {"bridge": loss, **distance}

    def _compute_masked_loss(self, target: Tensor, mixed: BridgedBatch, batch: DpdbBatch) -> Tensor:
        """MIC: predict the whole crop's pseudo-labels from the visible blocks only."""
        masking = self.config.masking
        images = self.space.augment_strongly(target, batch.strong_transform)
        masked = mask_blocks(images, batch.visible_blocks, masking, self.network.mean)
        output = self.network.forward_heads(masked, batch.masked_box)
        loss = output.sum_losses(compute_pixel_loss, mixed.pseudo_labels, mixed.pseudo_label_weight)
        return masking.weight * loss
