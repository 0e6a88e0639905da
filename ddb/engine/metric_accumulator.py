"""Training metrics. Sums stay on the device until the trainer flushes them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddb.core.classes import IGNORE_INDEX
from ddb.core.distributed import ProcessGroup

SUBSAMPLE = (slice(None), slice(None, None, 4), slice(None, None, 4))  # every 16th pixel


class ImagePreview(NamedTuple):
    images: Tensor  # (B, C, H, W) in [0, 1]
    comparison: Tensor  # (B, H, W) labels, or (B, C, H, W) images to compare with


def _sum_by_class(labels: Tensor, weights: Tensor, class_count: int) -> Tensor:
    sums = torch.zeros(256, device=labels.device)
    return sums.index_add_(0, labels.flatten().long(), weights.flatten().float())[:class_count]


class MetricAccumulator:
    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}
        self.counts: dict[str, Tensor | int] = {}
        self.previews: dict[str, ImagePreview] = {}

    def add_value(self, name: str, value: Tensor, count: Tensor | int = 1) -> None:
        """Accumulate a scalar or one value per class. With a total `count` of 0 the mean is NaN."""
        self.sums[name] = self.sums.get(name, 0) + value.detach()
        self.counts[name] = self.counts.get(name, 0) + count

    def add_pseudo_labels(
        self, labels: Tensor, confidence: Tensor, valid_mask: Tensor, class_count: int
    ) -> None:
        """Accumulate the class frequencies and mean confidence of (B, H, W) maps."""
        weights = self.add_label_frequencies(labels, valid_mask, class_count)
        self.add_value("pseudo_label/confidence", (confidence[SUBSAMPLE] * weights).sum())

    def add_label_frequencies(self, labels: Tensor, valid_mask: Tensor, class_count: int) -> Tensor:
        """Accumulate class frequencies, and return the weight of each subsampled pixel."""
        weights = valid_mask[SUBSAMPLE] / valid_mask[SUBSAMPLE].sum().clamp(min=1)
        self.add_value("pseudo_label_share", _sum_by_class(labels[SUBSAMPLE], weights, class_count))
        return weights

    def add_consensus(
        self, warm_labels: Tensor, consensus_labels: Tensor, class_count: int
    ) -> None:
        """Accumulate the per-class fraction of (B, H, W) `warm_labels` that the consensus keeps."""
        before, after = (
            _sum_by_class(labels[SUBSAMPLE], labels[SUBSAMPLE] != IGNORE_INDEX, class_count)
            for labels in (warm_labels, consensus_labels)
        )
        self.add_value("consensus_coverage", after, before)
        self.add_value("pseudo_label_share", after, before.sum())
        self.add_value("pseudo_label/consensus_coverage", after.sum(), before.sum())

    def set_preview(self, name: str, images: Tensor, comparison: Tensor) -> None:
        self.previews[name] = ImagePreview(images, comparison)

    def all_reduce(self, process_group: ProcessGroup) -> None:
        """Replace sums and counts with their averages over processes, preserving later means."""
        if process_group.world_size > 1:
            for name, total in sorted(self.sums.items()):
                count = torch.as_tensor(self.counts[name]).to(total)
                self.sums[name] = process_group.all_reduce(total) / process_group.world_size
                self.counts[name] = process_group.all_reduce(count) / process_group.world_size

    def flush_means(self) -> dict[str, float | list[float]]:
        """Return the means since the last flush, and reset them. Synchronizes the device."""
        means: dict[str, Any] = {
            name: (total / self.counts[name]).tolist() for name, total in self.sums.items()
        }
        self.sums.clear()
        self.counts.clear()
        return means
