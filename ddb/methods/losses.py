"""Losses on logits. Unless stated, the mean is over all pixels, including ignored ones."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ddb.core.classes import IGNORE_INDEX
from ddb.core.distributed import SINGLE_PROCESS, ProcessGroup
from ddb.core.upsampling import upsample


def _compute_pixel_losses(logits: Tensor, labels: Tensor) -> Tensor:
    upsampled = upsample(logits, labels.shape[-2:])
    return F.cross_entropy(upsampled, labels.long(), ignore_index=IGNORE_INDEX, reduction="none")


def compute_pixel_loss(logits: Tensor, labels: Tensor, weights: Tensor | float = 1) -> Tensor:
    """Cross-entropy of (B, K, h, w) logits against (B, H, W) labels, with (B, H, W) weights."""
    return (_compute_pixel_losses(logits, labels) * weights).mean()


def compute_distillation_loss(
    logits: Tensor, teacher_logits: Tensor, valid_mask: Tensor, temperature: float
) -> Tensor:
    """T² KL(teacher ‖ student) of (B, K, h, w) and (B, K, H, W) logits, within `valid_mask`."""
    student = (upsample(logits, valid_mask.shape[-2:]) / temperature).log_softmax(1)
    teacher = (teacher_logits / temperature).log_softmax(1)
    divergence = F.kl_div(student, teacher, reduction="none", log_target=True).sum(1)
    return temperature**2 * (divergence * valid_mask).mean()


def compute_ohem_loss(
    logits: Tensor,
    labels: Tensor,
    threshold: float,
    min_fraction: float,
    process_group: ProcessGroup = SINGLE_PROCESS,
    weights: Tensor | float = 1,
) -> Tensor:
    """OHEM: mean cross-entropy of the labeled pixels whose true-class probability is low.

    The cutoff is `threshold`, raised if needed to include `min_fraction` of the global batch.
    The (B, H, W) `weights` do not affect the selection.
    """
    losses = _compute_pixel_losses(logits, labels)
    is_labeled = labels != IGNORE_INDEX
    probabilities = torch.where(is_labeled, (-losses.detach()).exp(), -1)
    gathered = process_group.all_gather(probabilities.flatten())
    # Ignored pixels rank as the easiest labeled pixel, which is the cutoff if too few are labeled.
    ranked = torch.where(gathered < 0, gathered.max(), gathered)
    rank = min(int(min_fraction * len(ranked)) + 1, len(ranked))
    cutoff = ranked.topk(rank, largest=False, sorted=False).values.max().clamp(min=threshold)
    count = ((gathered >= 0) & (gathered < cutoff)).sum().clamp(min=1)
    is_selected = is_labeled & (probabilities < cutoff)
    # Gradients are averaged over processes, so multiply by the world size.
    return (losses * weights * is_selected).sum() * process_group.world_size / count
