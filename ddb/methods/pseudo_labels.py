"""Class-balanced pseudo-labels, which prevent the collapse of thin and rare classes.

Confidence is lowest on such classes, and low on the background next to them. A global threshold
would drop the former, and no threshold would let the latter grow, so each class has its own.
"""

import torch
from torch import Tensor

from ddb.core.classes import IGNORE_INDEX
from ddb.core.distributed import ProcessGroup

MIN_CLASS_PRIOR = 1e-3  # bounds the adjustment of a class that is nearly absent from the source
MAX_ENTROPY_RATIO = 1.15  # entropy of the pseudo-label class frequencies, relative to the source's
TAU_SEARCH_STEPS = 30


def adjust_for_class_prior(class_scores: Tensor, class_prior: Tensor, tau: float) -> Tensor:
    """Logit adjustment: divide (K, ...) scores by the (K,) source prior ** `tau`, and normalize.

    A model assigns unfamiliar pixels to the most frequent source class.
    """
    class_prior = class_prior.to(class_scores)
    factors = (class_prior > 0) * class_prior.clamp(min=MIN_CLASS_PRIOR) ** -tau
    adjusted = class_scores * factors.view(-1, *[1] * (class_scores.ndim - 1))
    return adjusted / adjusted.sum(0).clamp(min=1e-30)


def select_logit_adjustment_tau(class_scores: Tensor, class_prior: Tensor, max_tau: float) -> float:
    """Return the largest tau <= `max_tau` at which (K, P) scores do not overpredict rare classes.

    Teachers that already predict such classes at their source frequency need no adjustment.
    """
    max_entropy = MAX_ENTROPY_RATIO * torch.special.entr(class_prior).sum()
    for step in range(TAU_SEARCH_STEPS, 0, -1):
        tau = max_tau * (step / TAU_SEARCH_STEPS)
        labels = adjust_for_class_prior(class_scores, class_prior, tau).max(0).indices
        if torch.special.entr(labels.bincount() / len(labels)).sum() <= max_entropy:
            return tau
    return 0


def compute_class_thresholds(
    confidence: Tensor, labels: Tensor, dropped_fraction: float, max_threshold: float
) -> Tensor:
    """Return (256,) per-class confidence quantiles of (P,) pixels, capped at `max_threshold`."""
    thresholds = torch.zeros(256)
    for label in labels.unique().tolist() if dropped_fraction else ():
        thresholds[label] = (
            confidence[labels == label].quantile(dropped_fraction).clamp(max=max_threshold)
        )
    return thresholds


def filter_by_confidence(confidence: Tensor, labels: Tensor, thresholds: Tensor) -> Tensor:
    """Return the (H, W) labels, with IGNORE_INDEX where confidence is below the class threshold."""
    return torch.where(confidence >= thresholds[labels.int()], labels, IGNORE_INDEX)


def select_above_class_mean(
    confidence: Tensor, labels: Tensor, max_threshold: float, process_group: ProcessGroup
) -> Tensor:
    """Return (B, H, W) bool: confidence >= min(its class's global batch mean, `max_threshold`)."""
    values = torch.stack([confidence, torch.ones_like(confidence)]).flatten(1)
    sums, counts = process_group.all_reduce(
        values.new_zeros(2, 256).index_add_(1, labels.flatten(), values)
    )
    return confidence >= (sums / counts.clamp(min=1)).clamp(max=max_threshold)[labels]
