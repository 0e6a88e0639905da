"""DiGA's self-training on the warm labels that agree with the nearest class centroid."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ddb.core.batch import LabeledBatch, PseudoLabeledBatch, SampleContext, to_float_images
from ddb.core.classes import IGNORE_INDEX
from ddb.core.upsampling import upsample
from ddb.data.samplers import LabeledCropSampler, UnlabeledCropSampler
from ddb.data.shards import ShardReader
from ddb.engine.config import TrainConfig
from ddb.engine.metric_accumulator import MetricAccumulator
from ddb.engine.optimizer import build_segmenter_optimizer_spec
from ddb.engine.runtime import Runtime
from ddb.engine.trainer import CheckpointState, LossIterator, OptimizationPhase
from ddb.methods.diga.centroids import (
    compute_class_means,
    predict_nearest_centroid,
    update_centroids,
)
from ddb.methods.diga.config import CentroidConfig, SelfTrainingConfig
from ddb.methods.diga.crdomix import CLASS_MIX, SecondView, SecondViewParams
from ddb.methods.diga.symmetric_distillation import SourceViews, SymmetricDistillation
from ddb.methods.prototypes import ClassMeans, Prototypes
from ddb.models.training_output import sample_box_position
from ddb.transforms.mixing import mix_images
from ddb.transforms.photometric import (
    PhotometricTransform,
    apply_photometric_transform,
    sample_photometric_transform,
)


class SelfTrainingBatch(NamedTuple):
    source: LabeledBatch
    target: PseudoLabeledBatch
    view_params: SecondViewParams
    target_transform: PhotometricTransform
    mask_params: Tensor  # for the cross-domain ClassMix
    source_box: Tensor | None = None  # (B, 2): the position of HRDA's detail crop
    mixed_box: Tensor | None = None


@dataclass(frozen=True)
class SelfTrainingSampler:
    source: LabeledCropSampler
    target: UnlabeledCropSampler
    warm_labels: ShardReader
    second_view: SecondView

    def __call__(self, context: SampleContext) -> SelfTrainingBatch:
        size = self.source.config.crop_size
        return SelfTrainingBatch(
            self.source(context),
            self.target.sample_pseudo_labeled(context, self.warm_labels),
            self.second_view.sample_params(context.create_rng("second_view"), size),
            sample_photometric_transform(
                context.create_rng("target_augmentation"), self.second_view.photometric_config
            ),
            CLASS_MIX.sample_params(context.create_rng("mix_mask"), size),
            sample_box_position(context, "source"),
            sample_box_position(context, "mixed"),
        )


class MixedBatch(NamedTuple):
    images: Tensor  # (B, C, H, W)
    labels: Tensor  # (B, H, W)
    source_mask: Tensor  # (B, H, W) bool
    warm_labels: Tensor  # (B, H, W): target pseudo-labels before the consensus
    consensus_labels: Tensor  # (B, H, W): IGNORE_INDEX where the nearest centroid disagrees
    centroids: Prototypes  # for the next step


class SelfTraining:
    def __init__(
        self,
        distillation: SymmetricDistillation,
        centroids: Prototypes,
        centroid_config: CentroidConfig,
        config: SelfTrainingConfig,
        runtime: Runtime,
    ) -> None:
        self.distillation = distillation
        self.network = distillation.network
        self.centroids = runtime.upload_tensors(centroids)
        self.centroid_config, self.config = centroid_config, config
        self.build_mixed_batch = runtime.compile(self._build_mixed_batch)
        self.compute_mixed_loss = runtime.compile(self._compute_mixed_loss)

    def get_checkpoint_state(self) -> CheckpointState:
        return self.distillation.get_checkpoint_state() | self.centroids._asdict()

    def build_phases(self, config: TrainConfig) -> list[OptimizationPhase]:
        spec = build_segmenter_optimizer_spec(self.network, config)
        return [OptimizationPhase(spec, self.compute_losses)]

    def compute_losses(
        self, batch: SelfTrainingBatch, step: int, metrics: MetricAccumulator
    ) -> LossIterator:
        self.distillation.teacher.update(step)
        views = self.distillation.build_views(batch.source, batch.view_params, run_teacher=True)
        yield self.distillation.compute_losses(views, batch.source.labels, batch.source_box)[0]

        mixed = self.build_mixed_batch(batch, views, self.centroids)
        for old, new in zip(self.centroids, mixed.centroids, strict=True):
            old.copy_(new)
        yield {
            "target": self.compute_mixed_loss(
                mixed.images, mixed.labels, mixed.source_mask, batch.mixed_box
            )
        }

        metrics.add_consensus(
            mixed.warm_labels, mixed.consensus_labels, len(self.centroids.support)
        )
        metrics.set_preview("mixed", mixed.images, mixed.labels)

    @torch.no_grad()
    def _build_mixed_batch(
        self, batch: SelfTrainingBatch, views: SourceViews, centroids: Prototypes
    ) -> MixedBatch:
        target, warm_labels = to_float_images(batch.target.images), batch.target.pseudo_labels
        output = self.distillation.teacher.network.forward_heads(target)
        size = warm_labels.shape[-2:]
        if self.config.refresh == "every_step":
            online_labels = upsample(output.logits, size).max(1).indices.to(warm_labels.dtype)
            warm_labels = torch.where(warm_labels == IGNORE_INDEX, warm_labels, online_labels)
        nearest = predict_nearest_centroid(output.features, centroids, size)
        consensus = torch.where(warm_labels == nearest, warm_labels, IGNORE_INDEX)

        source, labels = views.images[: len(target)], batch.source.labels
        mask = CLASS_MIX(batch.mask_params, labels)
        augmented = apply_photometric_transform(
            target, batch.target_transform, self.config.augment.blend, self.network.bands
        )
        images = mix_images(mask, source, augmented)
        mixed_labels = torch.where(mask, labels, consensus)

        assert views.teacher_output is not None
        clean, second = views.teacher_output.split_batch(len(target))
        candidates = {
            "target": (output, consensus),
            "source": (clean, labels),
            "crdomix": (second, labels),
        }
        selected = self.centroid_config.images
        for name in ("target", "crdomix") if selected == "crdomix_and_target" else (selected,):
            means = compute_class_means(*candidates[name], self.centroid_config.min_cells)
            means = ClassMeans(*map(self.distillation.process_group.all_gather, means))
            centroids = update_centroids(centroids, means, self.config.centroid_momentum)
        return MixedBatch(images, mixed_labels, mask, warm_labels, consensus, centroids)

    def _compute_mixed_loss(
        self, images: Tensor, labels: Tensor, source_mask: Tensor, box_position: Tensor | None
    ) -> Tensor:
        output = self.network.forward_heads(images, box_position)
        return self.distillation.label_loss.compute_mixed_loss(output, labels, source_mask)
