"""DiGA's class centroids: feature means at the network's output stride."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ddb.core.classes import IGNORE_INDEX
from ddb.core.upsampling import upsample
from ddb.methods.prototypes import ClassMeans, Prototypes, compute_affinity
from ddb.models.segmenter import SegmenterOutput
from ddb.models.training_output import TrainingOutput


def compute_class_means(
    output: SegmenterOutput | TrainingOutput, labels: Tensor | None, min_cells: int
) -> ClassMeans:
    """Average features by predicted class; given (B, H, W) labels, only where they agree."""
    predicted = output.logits.max(1).indices
    if labels is not None:
        coarse = F.interpolate(labels[:, None], predicted.shape[-2:], mode="nearest")[:, 0]
        predicted = torch.where(predicted == coarse, predicted, IGNORE_INDEX)
    class_indices = torch.arange(output.logits.shape[1], device=predicted.device)
    one_hot = (predicted.flatten(1)[:, None] == class_indices[:, None]).float()
    counts = one_hot.sum(2)
    sums = one_hot @ output.features.float().flatten(2).mT
    return ClassMeans(sums / counts.clamp(min=1)[..., None], counts >= min_cells)


def update_centroids(centroids: Prototypes, class_means: ClassMeans, momentum: float) -> Prototypes:
    """Apply one EMA update per image and class, in image order, in closed form.

    A class without a centroid is initialized with its first mean.
    """
    is_present = class_means.is_present.long()
    total = is_present.sum(0)
    remaining = total - is_present.cumsum(0)
    # In float64, since 1 - 0.9999 has only three digits in float32.
    decay = momentum ** remaining.double()
    is_first = (centroids.support == 0) & (remaining == total - 1)
    weights = (is_present * torch.where(is_first, decay, (1 - momentum) * decay)).float()
    deltas = weights[..., None] * (class_means.means - centroids.centres)
    return Prototypes(centroids.centres + deltas.sum(0), centroids.support + total)


def predict_nearest_centroid(
    features: Tensor, centroids: Prototypes, size: Sequence[int]
) -> Tensor:
    """Return (B, *size) labels: the argmax of the upsampled softmax of negative distances."""
    return upsample(compute_affinity(features, centroids, features.shape[-2:]), size).max(1).indices
