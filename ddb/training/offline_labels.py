"""Pseudo-label the target images for offline distillation, before the first training step."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddb.core.console import log_info
from ddb.core.subsampling import select_evenly_spaced
from ddb.data.prepared_dataset import UnlabeledSplit
from ddb.data.pseudo_label_store import read_pseudo_labels
from ddb.engine.runtime import set_cudnn_benchmark
from ddb.methods.ckd import CkdConfig, Teacher
from ddb.methods.offline_distillation import (
    OfflineSampler,
    compute_multiscale_scores,
)
from ddb.methods.pseudo_labels import (
    adjust_for_class_prior,
    compute_class_thresholds,
    filter_by_confidence,
    select_logit_adjustment_tau,
)
from ddb.methods.soft_targets import compress_probabilities
from ddb.training.context import (
    TrainingContext,
    build_labeled_sampler,
    build_target_sampler,
)
from ddb.training.resumable_run import Segment
from ddb.training.train_model import write_target_labels

# The sample from which the confidence thresholds are estimated.
SAMPLED_IMAGES, PIXELS_PER_IMAGE = 32, 2500


def build_offline_segment(
    context: TrainingContext,
    load_teachers: Callable[[], Sequence[Teacher]],
    ckd: CkdConfig,
    max_images: int,
) -> Segment:
    """All steps of `OfflineDistillation`. `load_teachers` returns them prepared for inference.

    A resumed run reads the labels from its checkpoint's directory, and loads no teacher.
    """
    source, target = build_labeled_sampler(context), build_target_sampler(context, max_images)

    def build_sampler(checkpoint_directory: Path, is_first_step: bool) -> OfflineSampler:
        directory = checkpoint_directory / "labels"
        if is_first_step:
            prior = torch.tensor(source.compute_class_frequencies())
            _write_pseudo_labels(context, target.split, load_teachers(), prior, ckd, directory)
        return OfflineSampler(source, target, read_pseudo_labels(directory), ckd)

    return Segment(range(context.train.steps), build_sampler)


class _ImageTargets(NamedTuple):
    labels: np.ndarray  # (H, W, 1 + 2k): the pseudo-label, then the soft targets


def _write_pseudo_labels(
    context: TrainingContext,
    split: UnlabeledSplit,
    teachers: Sequence[Teacher],
    class_prior: Tensor,
    ckd: CkdConfig,
    directory: Path,
) -> None:
    config = ckd.label_once
    set_cudnn_benchmark(False)

    def compute_targets(class_scores: Tensor, tau: float) -> tuple[Tensor, Tensor]:
        """The (H, W) confidence and the (H, W, 1 + 2k) uint8 targets of (K, H, W) scores."""
        probabilities = adjust_for_class_prior(class_scores, class_prior, tau)
        confidence, labels = probabilities.max(0)
        targets = [labels[..., None].to(torch.uint8)]
        if not ckd.hard:
            targets.append(compress_probabilities(probabilities, ckd.soft_temperature))
        return confidence.cpu(), torch.cat(targets, -1).cpu()

    def sample_image(index: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        # All scores are too large to keep, so the targets are computed now, for the likeliest tau.
        class_scores = compute_multiscale_scores(teachers, split[index], ckd)
        pixels = _subsample_pixels(class_scores, split.get_valid_mask(index))
        return pixels, compute_targets(class_scores, config.balance)

    indices = select_evenly_spaced(len(split), SAMPLED_IMAGES)
    pixels, sampled_targets = zip(
        *context.process_group.map_ordered(sample_image, indices), strict=True
    )
    sampled_scores = torch.cat(pixels, 1)
    tau = select_logit_adjustment_tau(sampled_scores, class_prior, config.balance)
    confidence, labels = adjust_for_class_prior(sampled_scores, class_prior, tau).max(0)
    thresholds = compute_class_thresholds(confidence, labels, config.dropped_share, config.sure)
    cache = dict(zip(indices, sampled_targets, strict=True))
    if tau < config.balance:
        log_info(f"ckd.label_once.balance is lowered to {tau:.2g}, or rare classes would spread.")
        cache.clear()

    def predict_targets(index: int) -> _ImageTargets:
        confidence, targets = cache.get(index) or compute_targets(
            compute_multiscale_scores(teachers, split[index], ckd), tau
        )
        targets[..., 0] = filter_by_confidence(confidence, targets[..., 0], thresholds)
        return _ImageTargets(targets.numpy())

    deque(write_target_labels(context, len(split), predict_targets, directory), maxlen=0)


def _subsample_pixels(class_scores: Tensor, valid_mask: np.ndarray | None) -> Tensor:
    """(K, H, W) to (K, P) on the CPU, without the pixels where (H, W) `valid_mask` is False."""
    if valid_mask is not None:
        valid_scores = class_scores[:, torch.tensor(valid_mask)]
        return valid_scores[:, :: valid_scores.shape[1] // PIXELS_PER_IMAGE or 1].cpu()
    stride = math.isqrt(class_scores[0].numel() // PIXELS_PER_IMAGE) or 1
    return class_scores[:, ::stride, ::stride].flatten(1).cpu()
