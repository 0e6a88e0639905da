"""Losses that keep an encoder's deepest features near those of its pretrained weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ddb.core.classes import normalize_class_name, validate_class_names
from ddb.core.distributed import SINGLE_PROCESS, ProcessGroup

MIN_CLASS_FRACTION = 0.75  # of a cell's pixels, for the cell to belong to a class


def _get_deepest_map(encoded: Any) -> Tensor:
    # DPT's encoder returns (feature maps, prefix tokens).
    maps: list[Tensor] = encoded[0] if isinstance(encoded, tuple) else encoded
    return maps[-1].float()


def compute_feature_distance(encoded: Any, pretrained: Any) -> Tensor:
    """VFM-UDA++'s distance between the deepest (B, C, h, w) feature maps of two encoders."""
    features, reference = _get_deepest_map(encoded), _get_deepest_map(pretrained)
    cosine_distance = 1 - F.cosine_similarity(features, reference).mean()
    return 0.9 * cosine_distance + 0.1 * F.smooth_l1_loss(features, reference)


def compute_thing_feature_distance(
    encoded: Any,
    pretrained: Any,
    labels: Tensor,
    class_indices: Tensor,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> Tensor:
    """DAFormer's mean L2 distance over the global batch's cells of the (T,) `class_indices`.

    `labels` is (B, H, W). The distance is 0 if there is no such cell.
    """
    features, reference = _get_deepest_map(encoded), _get_deepest_map(pretrained)
    one_hot = (labels[:, None] == class_indices[:, None, None]).float()
    fractions = F.adaptive_avg_pool2d(one_hot, (features.shape[2], features.shape[3]))
    is_thing = fractions.amax(1) >= MIN_CLASS_FRACTION
    distances = torch.linalg.vector_norm(features - reference, dim=1)
    cell_count = process_group.all_reduce(is_thing.sum()).clamp(min=1)
    # Gradients are averaged over processes, so multiply by the world size.
    return (distances * is_thing).sum() * process_group.world_size / cell_count


def find_thing_classes(thing_names: Sequence[str], class_names: Sequence[str]) -> list[int]:
    """Return the indices of `thing_names` in the model's `class_names`."""
    validate_class_names("dpdb.feature_classes", thing_names, class_names)
    keys = set(map(normalize_class_name, thing_names))
    return [index for index, name in enumerate(class_names) if normalize_class_name(name) in keys]
