"""Active learning: select the images to label by the disagreement of two models."""

import numpy as np
import torch
from torch import Tensor


def compute_class_disagreement(
    first_mask: Tensor, second_mask: Tensor, class_count: int
) -> np.ndarray:
    """(K,): the fraction of pixels that exactly one of two (H, W) masks assigns to each class."""
    differs = first_mask != second_mask
    counts = torch.bincount(
        torch.cat([first_mask[differs], second_mask[differs]]), minlength=class_count
    )
    return (counts / first_mask.numel()).cpu().numpy()


def select_images_to_label(disagreement: np.ndarray, count: int) -> list[int]:
    """Greedily select `count` rows of the (N, K) per-class `disagreement`.

    The objective sums the square root of each class's covered disagreement. So rare classes matter,
    and an image similar to a selected one adds little.
    """
    selected: list[int] = []
    for _ in range(min(count, len(disagreement))):
        objective = np.sqrt(disagreement[selected].sum(0) + disagreement).sum(1)
        objective[selected] = -1
        selected.append(int(objective.argmax()))
    return selected
