"""Source losses of both DiGA stages: supervised loss and symmetric distillation."""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ddb.core.batch import LabeledBatch, to_float_images
from ddb.core.upsampling import upsample
from ddb.engine.runtime import Runtime
from ddb.engine.trainer import CheckpointState
from ddb.methods.diga.config import DigaSharedConfig, SecondViewConfig
from ddb.methods.diga.crdomix import SecondView, SecondViewParams
from ddb.methods.ema import EmaTeacher
from ddb.methods.label_loss import PLAIN_LOSS, LabelLoss
from ddb.models.cyclegan import Translator
from ddb.models.segmenter import Segmenter
from ddb.models.training_output import TrainingOutput


class SourceViews(NamedTuple):
    images: Tensor  # (2B, C, H, W): clean crops, then second views; (B, ...) without a second view
    teacher_output: TrainingOutput | None  # None unless requested


class SymmetricDistillation:
    def __init__(
        self,
        network: Segmenter,
        translator: Translator | None,
        shared: DigaSharedConfig,
        config: SecondViewConfig,
        runtime: Runtime,
        label_loss: LabelLoss = PLAIN_LOSS,
    ) -> None:
        self.network = runtime.prepare_for_training(network)
        self.teacher = EmaTeacher(self.network, shared.ema_momentum, shared.teacher_dropout)
        self.translator = translator and runtime.move_to_device(translator)
        self.second_view = SecondView(shared, config.augment)
        hard_examples = shared.hard_examples
        ohem = (hard_examples.threshold, hard_examples.min_share) if hard_examples.enabled else None
        self.label_loss = replace(label_loss, ohem=ohem, process_group=runtime.process_group)
        self.config = config
        self.process_group = runtime.process_group
        self.build_views = runtime.compile(self._build_views)
        self.compute_losses = runtime.compile(self._compute_losses)

    def get_checkpoint_state(self) -> CheckpointState:
        return {"network": self.network, "teacher": self.teacher.network}

    @torch.no_grad()
    def _build_views(
        self, source: LabeledBatch, view_params: SecondViewParams, run_teacher: bool
    ) -> SourceViews:
        """Both views share a forward pass, and therefore their batch norm statistics."""
        images = to_float_images(source.images)
        if self.config.second_view_loss != "none":
            second = self.second_view(
                images, source.labels, view_params, self.translator, self.network.bands
            )
            images = torch.cat([images, second])
        if not run_teacher:
            return SourceViews(images, None)
        output = self.teacher.network.forward_heads(images)
        return SourceViews(images, output._replace(encoded=None))  # which frees those maps

    def _compute_losses(
        self, views: SourceViews, labels: Tensor, box_position: Tensor | None = None
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Return the named losses, and the student's (B, K, H, W) logits for the clean crops."""
        config, size = self.config, labels.shape[-2:]
        parts = self.network.forward_heads(views.images, box_position).split_batch(len(labels))
        clean, *others = (part.upsample_logits(size) for part in parts)
        losses = {"source": self.label_loss(clean, labels)}
        if config.second_view_loss == "supervised":
            losses["second_view"] = self.label_loss(others[0], labels)
        elif config.second_view_loss == "distil":
            assert views.teacher_output is not None
            # The teacher has OCR's auxiliary head, but not HRDA's detail crop.
            heads = zip(views.teacher_output.heads, clean.heads, others[0].heads, strict=False)
            terms = (
                teacher.loss_weight
                * self._distill_head(teacher.logits, first.logits, second.logits)
                for teacher, first, second in heads
            )
            losses["distillation"] = config.distil_weight * reduce(torch.add, terms)
        return losses, clean.logits.detach()

    def _distill_head(self, teacher_logits: Tensor, clean: Tensor, second: Tensor) -> Tensor:
        """Of the teacher's (2B, K, h, w) logits, and the student's (B, K, H, W) for each view."""
        probabilities = upsample(teacher_logits, clean.shape[-2:]).softmax(1)
        teacher_clean, teacher_second = probabilities.chunk(2)
        is_augmented = self.config.reverse_teacher_view == "augmented"
        reverse = teacher_second if is_augmented else teacher_clean
        forward_loss = F.cross_entropy(second, teacher_clean)
        return forward_loss + self.config.reverse_weight * F.cross_entropy(clean, reverse)
