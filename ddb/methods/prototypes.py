"""Class prototypes and distances to them, exact at full resolution without upsampling features."""

from collections.abc import Iterable, Sequence
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import Field
from safetensors.torch import load_file, save
from torch import Tensor

from ddb.core.base_config import BaseConfig
from ddb.core.distributed import SINGLE_PROCESS, ProcessGroup
from ddb.core.filesystem import write_atomically
from ddb.core.inference_pool import map_with_replicas
from ddb.core.upsampling import build_interpolation_matrix, upsample
from ddb.models.segmenter import Segmenter, compute_labels


class PrototypeConfig(BaseConfig):
    min_pixels: int = Field(10, ge=1)


class Prototypes(NamedTuple):
    centres: Tensor  # (K, C) float32
    support: Tensor  # (K,) int64: images averaged per class; at 0 the class has zero affinity


def get_prototypes_path(teacher: Path) -> Path:
    return teacher.with_name(f"{teacher.name}_prototypes.safetensors")


def save_prototypes(prototypes: Prototypes, path: Path) -> None:
    write_atomically(path, save(prototypes._asdict()))


def load_prototypes(path: Path) -> Prototypes:
    return Prototypes(**load_file(path))


class ClassMeans(NamedTuple):
    means: Tensor  # (B, K, C): per-image feature means
    is_present: Tensor  # (B, K) bool: whether the image has enough pixels of the class


def average_class_means(
    batches: Iterable[ClassMeans], process_group: ProcessGroup = SINGLE_PROCESS
) -> Prototypes:
    """Average over the images of all processes, with equal weight regardless of class area."""
    total, support = torch.zeros((), dtype=torch.float64), torch.zeros((), dtype=torch.int64)
    for means, is_present in batches:
        total = total + (means.double() * is_present[..., None]).sum(0)
        support = support + is_present.sum(0)
    totals, supports = zip(
        *process_group.all_gather_object((total.cpu(), support.cpu())), strict=True
    )
    total, support = reduce(torch.add, totals), reduce(torch.add, supports)
    return Prototypes((total / support.clamp(min=1)[:, None]).float(), support)


def compute_prototypes(
    teacher: Segmenter,
    batches: Iterable[Tensor | tuple[Tensor, Tensor | None]],
    min_pixels: int,
    process_group: ProcessGroup = SINGLE_PROCESS,
    worker_count: int = 1,
) -> Prototypes:
    """Eq. 10 as the mean of per-image class means, over (B, C, H, W) batches of whole images.

    A batch may come with a (B, H, W) bool mask of its valid pixels, at the size of its labels.
    Up to `worker_count` batches run concurrently.
    """

    @torch.no_grad()
    def compute_means(
        replica: Segmenter, batch: Tensor | tuple[Tensor, Tensor | None]
    ) -> ClassMeans:
        images, valid_mask = batch if isinstance(batch, tuple) else (batch, None)
        view = replica.forward_padded(images)
        labels = compute_labels([view], view.size).long()
        class_count = teacher.classifier.out_channels
        if valid_mask is not None:  # invalid pixels form one more class, which is dropped
            labels = labels.where(valid_mask, class_count)
        sums, counts = sum_features_by_class(
            view.output.features, labels, class_count + 1, view.padded_size
        )
        sums, counts = sums[:, :class_count], counts[:, :class_count]
        return ClassMeans(sums / counts.clamp(min=1)[..., None], counts.round() >= min_pixels)

    means = map_with_replicas(compute_means, teacher, batches, worker_count)
    return average_class_means(means, process_group)


def sum_features_by_class(
    features: Tensor, labels: Tensor, class_count: int, size: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Sum (B, C, h, w) features upsampled to `size` by class: (B, K, C) sums, (B, K) counts.

    `labels` (B, H, W) covers the top left of `size`. Each pixel scatters its four bilinear weights
    to its source cells, so one matrix product with the coarse features gives the sums.
    """
    batch_size, _, rows, columns = features.shape
    height, width = labels.shape[-2:]
    device = features.device
    row_weights, row_cells = build_interpolation_matrix(rows, size[0], device)[:height].topk(
        min(2, rows)
    )
    column_weights, column_cells = build_interpolation_matrix(columns, size[1], device)[
        :width
    ].topk(min(2, columns))
    cell_weights = torch.zeros(batch_size, class_count * rows * columns, device=device)
    first_cell = labels * (rows * columns)
    for row_weight, row in zip(row_weights.T, row_cells.T, strict=True):
        for column_weight, column in zip(column_weights.T, column_cells.T, strict=True):
            cells = first_cell + (row[:, None] * columns + column)
            weights = torch.outer(row_weight, column_weight).flatten().expand(batch_size, -1)
            cell_weights.scatter_add_(1, cells.flatten(1), weights)
    cell_weights = cell_weights.view(batch_size, class_count, -1)
    return cell_weights @ features.float().flatten(2).mT, cell_weights.sum(2)


def compute_distances(features: Tensor, centers: Tensor, size: Sequence[int]) -> Tensor:
    """(B, K, *size) Euclidean distances from upsampled (B, C, h, w) features to (K, C) centers.

    A pixel interpolates cells f_i with weights a_i that sum to 1, so
    ‖Σ a_i f_i − η‖² = Σ a_i ‖f_i − η‖² − Σ_{i<j} a_i a_j ‖f_i − f_j‖².
    """
    # Centering preserves distances, and avoids cancellation in the expanded square.
    origin = centers.mean(0)
    cells, centers = features.permute(0, 2, 3, 1).float() - origin, centers - origin
    squared = cells.square().sum(3, keepdim=True) - 2 * cells @ centers.T + centers.square().sum(1)
    upsampled = upsample(squared.permute(0, 3, 1, 2), size)
    if tuple(features.shape[-2:]) != tuple(size):
        upsampled = upsampled - _compute_neighbor_variance(cells, size)[:, None]
    return upsampled.clamp(min=0).sqrt()


def _compute_neighbor_variance(cells: Tensor, size: Sequence[int]) -> Tensor:
    """Σ_{i<j} a_i a_j ‖f_i − f_j‖² as (B, *size), from (B, h, w, C) cells."""

    def squared_distance(first: Tensor, second: Tensor) -> Tensor:
        return (first - second).square().sum(3)

    rows = build_interpolation_matrix(cells.shape[1], size[0], cells.device)
    columns = build_interpolation_matrix(cells.shape[2], size[1], cells.device)
    row_pairs, column_pairs = rows[:, :-1] * rows[:, 1:], columns[:, :-1] * columns[:, 1:]
    upper, lower = cells[:, :-1], cells[:, 1:]
    diagonals = squared_distance(upper[:, :, :-1], lower[:, :, 1:]) + squared_distance(
        upper[:, :, 1:], lower[:, :, :-1]
    )
    return (
        rows.square() @ squared_distance(cells[:, :, :-1], cells[:, :, 1:]) @ column_pairs.T
        + row_pairs @ squared_distance(upper, lower) @ columns.square().T
        + row_pairs @ diagonals @ column_pairs.T
    )


def compute_affinity(features: Tensor, prototypes: Prototypes, size: Sequence[int]) -> Tensor:
    """Eq. 11: (B, K, *size) softmax over classes of the negative distance to each prototype."""
    class_bias = torch.where(prototypes.support > 0, 0.0, torch.finfo(torch.float32).min / 2)
    return (
        class_bias[:, None, None] - compute_distances(features, prototypes.centres, size)
    ).softmax(1)
