"""DiGA's warm-up: symmetric distillation between two views of the source."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ddb.core.batch import LabeledBatch, SampleContext, to_float_images
from ddb.data.samplers import LabeledCropSampler, UnlabeledCropSampler
from ddb.engine.config import TrainConfig
from ddb.engine.metric_accumulator import MetricAccumulator
from ddb.engine.optimizer import build_segmenter_optimizer_spec
from ddb.engine.runtime import Runtime
from ddb.engine.trainer import CheckpointState, LossIterator, OptimizationPhase
from ddb.methods.diga.adversarial_alignment import AdversarialAlignment
from ddb.methods.diga.config import WarmUpConfig
from ddb.methods.diga.crdomix import SecondView, SecondViewParams
from ddb.methods.diga.symmetric_distillation import SymmetricDistillation
from ddb.models.training_output import sample_box_position

# Running statistics decay by 0.81 per step (two batches), so 0.2% remains after these steps.
STATISTICS_STEPS = 30


class WarmUpBatch(NamedTuple):
    source: LabeledBatch
    view_params: SecondViewParams
    target: Tensor  # (B, H, W, C); (B, 0) if the stage must not read the target
    source_box: Tensor | None = None  # (B, 2): the position of HRDA's detail crop
    target_box: Tensor | None = None


@dataclass(frozen=True)
class WarmUpSampler:
    source: LabeledCropSampler
    target: UnlabeledCropSampler | None
    second_view: SecondView

    def __call__(self, context: SampleContext) -> WarmUpBatch:
        return WarmUpBatch(
            self.source(context),
            self.second_view.sample_params(
                context.create_rng("second_view"), self.source.config.crop_size
            ),
            self.target(context).images if self.target else torch.empty(0),
            sample_box_position(context, "source"),
            sample_box_position(context, "target"),
        )


class WarmUp:
    def __init__(
        self, distillation: SymmetricDistillation, config: WarmUpConfig, runtime: Runtime
    ) -> None:
        self.distillation, self.network, self.config = distillation, distillation.network, config
        weight = config.adversarial_weight
        self.alignment = AdversarialAlignment(self.network, weight, runtime) if weight else None
        self.updates_statistics = config.target_statistics and bool(
            self.network.list_unfrozen_batch_norms()
        )
        self.statistics_start_step = 0

    def get_checkpoint_state(self) -> CheckpointState:
        return self.distillation.get_checkpoint_state() | (
            {"critic": self.alignment.discriminator} if self.alignment else {}
        )

    def build_phases(self, config: TrainConfig) -> list[OptimizationPhase]:
        self.statistics_start_step = config.steps - STATISTICS_STEPS
        spec = build_segmenter_optimizer_spec(self.network, config)
        phases = [OptimizationPhase(spec, self.compute_losses)]
        return [*phases, self.alignment.build_phase()] if self.alignment else phases

    def compute_losses(
        self, batch: WarmUpBatch, step: int, metrics: MetricAccumulator
    ) -> LossIterator:
        labels, uses_teacher = batch.source.labels, self.config.second_view_loss == "distil"
        if uses_teacher:
            self.distillation.teacher.update(step)
        views = self.distillation.build_views(
            batch.source, batch.view_params, run_teacher=uses_teacher
        )
        losses, logits = self.distillation.compute_losses(views, labels, batch.source_box)
        yield losses
        metrics.set_preview("second_view", views.images[-len(labels) :], labels)

        if self.alignment:
            target = to_float_images(batch.target)
            yield from self.alignment.align_predictions(logits, target, batch.target_box)
        elif self.updates_statistics and step >= self.statistics_start_step:
            with torch.no_grad():
                self.network.forward_heads(to_float_images(batch.target), batch.target_box)
