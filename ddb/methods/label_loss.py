"""The loss on true labels: cross-entropy, optionally weighted by class, plus overlap terms."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from ddb.core.base_config import BaseConfig, UnitInterval
from ddb.core.classes import IGNORE_INDEX
from ddb.core.distributed import SINGLE_PROCESS, ProcessGroup
from ddb.core.upsampling import upsample
from ddb.methods.losses import compute_ohem_loss, compute_pixel_loss
from ddb.methods.pseudo_labels import MIN_CLASS_PRIOR
from ddb.models.training_output import TrainingOutput


class LossConfig(BaseConfig):
    class_weight_power: UnitInterval = 0  # a class is weighted by its frequency ** -power
    iou_weight: float = Field(0, ge=0)
    dice_weight: float = Field(0, ge=0)


def compute_class_weights(frequencies: Tensor, power: float) -> Tensor:
    """Return (K,) weights whose mean over the pixels is 1, from (K,) pixel fractions."""
    weights = frequencies.clamp(min=MIN_CLASS_PRIOR) ** -power
    return (weights / (weights @ frequencies)).float()


class SoftOverlap(NamedTuple):
    """(K,) sums over the labeled pixels of the global batch."""

    intersection: Tensor
    predicted: Tensor
    true: Tensor

    def compute_iou_loss(self) -> Tensor:
        """1 - soft IoU, averaged over the classes in the labels."""
        union = self.predicted + self.true - self.intersection
        return self._average_classes(1 - self.intersection / (union + 1))

    def compute_dice_loss(self) -> Tensor:
        """1 - soft Dice, averaged over the classes in the labels."""
        return self._average_classes(1 - 2 * self.intersection / (self.predicted + self.true + 1))

    def _average_classes(self, losses: Tensor) -> Tensor:
        return (losses * (self.true > 0)).sum() / (self.true > 0).sum().clamp(min=1)


def compute_soft_overlap(
    probabilities: Tensor, labels: Tensor, process_group: ProcessGroup = SINGLE_PROCESS
) -> SoftOverlap:
    """Of (B, K, H, W) probabilities and (B, H, W) labels."""
    classes = torch.arange(probabilities.shape[1], device=labels.device)[:, None, None]
    one_hot = labels[:, None] == classes
    terms = (probabilities * one_hot, probabilities * (labels[:, None] != IGNORE_INDEX), one_hot)
    local = torch.stack([term.sum((0, 2, 3), dtype=torch.float32) for term in terms])
    # Gradients are averaged over processes, so this one's is multiplied by the world size.
    gradient = process_group.world_size * (local - local.detach())
    return SoftOverlap(*(process_group.all_reduce(local.detach()) + gradient).unbind())


@dataclass(frozen=True)
class LabelLoss:
    class_weights: Tensor | None = None  # (K,)
    iou_weight: float = 0
    process_group: ProcessGroup = SINGLE_PROCESS
    dice_weight: float = 0
    ohem: tuple[float, float] | None = None  # the threshold and min_fraction of compute_ohem_loss

    def __call__(self, output: TrainingOutput, labels: Tensor) -> Tensor:
        """The loss of all heads, against (B, H, W) true labels."""
        return output.sum_losses(self.compute_head_loss, labels)

    def get_pixel_weights(self, labels: Tensor) -> Tensor | float:
        """The cross-entropy weight of each of the (B, H, W) `labels`."""
        if self.class_weights is None:
            return 1.0
        return self.class_weights[labels.long().clamp(max=len(self.class_weights) - 1)]

    def compute_head_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Of (B, K, h, w) logits and (B, H, W) true labels."""
        logits = upsample(logits, labels.shape[-2:])
        loss = self._compute_cross_entropy(logits, labels, self.get_pixel_weights(labels))
        if not (self.iou_weight or self.dice_weight):
            return loss
        overlap = compute_soft_overlap(logits.softmax(1), labels, self.process_group)
        if self.iou_weight:
            loss = loss + self.iou_weight * overlap.compute_iou_loss()
        if self.dice_weight:
            loss = loss + self.dice_weight * overlap.compute_dice_loss()
        return loss

    def compute_mixed_loss(
        self,
        output: TrainingOutput,
        labels: Tensor,
        source_mask: Tensor,
        pseudo_label_weight: Tensor | float = 1,
    ) -> Tensor:
        """The cross-entropy of all heads, for (B, H, W) labels that are true in `source_mask`."""
        weights = torch.where(source_mask, self.get_pixel_weights(labels), pseudo_label_weight)
        return output.sum_losses(self._compute_cross_entropy, labels, weights)

    def _compute_cross_entropy(
        self, logits: Tensor, labels: Tensor, weights: Tensor | float
    ) -> Tensor:
        if self.ohem:
            return compute_ohem_loss(logits, labels, *self.ohem, self.process_group, weights)
        return compute_pixel_loss(logits, labels, weights)


PLAIN_LOSS = LabelLoss()
