"""Evaluate a network, or predicted masks, against ground-truth masks at their native size."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ddb.core.batch import to_image_batch
from ddb.core.classes import IGNORE_INDEX, Classes
from ddb.core.distributed import SINGLE_PROCESS, ProcessGroup
from ddb.core.errors import UserError
from ddb.core.inference_pool import map_with_replicas
from ddb.evaluation.metrics import Scores, compute_scores
from ddb.models.ensemble import Ensemble
from ddb.models.segmenter import Segmenter


def evaluate_network(
    network: Segmenter | Ensemble,
    model_classes: Classes,
    dataset_classes: Classes,
    samples: Iterable[tuple[np.ndarray, np.ndarray]],
    process_group: ProcessGroup = SINGLE_PROCESS,
    worker_count: int = 1,
) -> Scores:
    """Evaluate on `samples`: (H, W, 3) images at the network's scale, with their masks.

    The masks index `dataset_classes`. Each process of `process_group` passes its own shard, and
    evaluates up to `worker_count` images concurrently.
    """

    def count_sample(
        replica: Segmenter | Ensemble, sample: tuple[np.ndarray, np.ndarray]
    ) -> Tensor:
        image, mask = sample
        predicted = replica.predict(to_image_batch(image, network.device), mask.shape)[0]
        return _count_label_pairs(predicted, mask, len(model_classes.names))

    counts = map_with_replicas(count_sample, network, samples, worker_count)
    return _score_counts(model_classes, dataset_classes, counts, network.device, process_group)


def score_predictions(
    model_classes: Classes,
    dataset_classes: Classes,
    pairs: Iterable[tuple[np.ndarray, np.ndarray]],
) -> Scores:
    """Score (predicted, ground truth) pairs of (H, W) uint8 masks.

    Predictions index `model_classes`. The ground truth indexes `dataset_classes`, or is IGNORE.
    """
    class_count = len(model_classes.names)

    def count_pair(predicted: np.ndarray, ground_truth: np.ndarray) -> Tensor:
        if predicted.shape != ground_truth.shape or predicted.max(initial=0) >= class_count:
            raise ValueError(
                f"expected a predicted mask of shape {ground_truth.shape} with indices below "
                f"{class_count}; got shape {predicted.shape} with maximum {predicted.max()}"
            )
        return _count_label_pairs(torch.from_numpy(predicted.copy()), ground_truth, class_count)

    counts = (count_pair(predicted, ground_truth) for predicted, ground_truth in pairs)
    return _score_counts(
        model_classes, dataset_classes, counts, torch.device("cpu"), SINGLE_PROCESS
    )


def _count_label_pairs(predicted: Tensor, ground_truth: np.ndarray, class_count: int) -> Tensor:
    """(256, class_count) pixel counts by [ground-truth index][predicted index] of (H, W) masks."""
    flat_indices = torch.tensor(np.ascontiguousarray(ground_truth), device=predicted.device).int()
    flat_indices = flat_indices.mul_(class_count).add_(predicted)
    return torch.bincount(flat_indices.flatten(), minlength=256 * class_count).view(
        256, class_count
    )


def _score_counts(
    model_classes: Classes,
    dataset_classes: Classes,
    counts: Iterable[Tensor],
    device: torch.device,
    process_group: ProcessGroup,
) -> Scores:
    """Sum each image's `counts` into one confusion matrix over the classes of both.

    Pixels of a class that the model lacks still count against whatever it predicts there.
    """
    union = model_classes.merge_classes([dataset_classes])
    not_scored = model_classes.find_unscored_classes(dataset_classes)
    if len(not_scored) == len(union.names):
        raise UserError(
            f"the model's classes {model_classes.names} and the dataset's "
            f"{dataset_classes.names} share no name; match them with --rename OLD=NEW"
        )
    class_count, union_count = len(model_classes.names), len(union.names)
    total = torch.zeros(256, class_count, dtype=torch.int64, device=device)
    image_count = 0
    for image_counts in counts:
        total += image_counts
        image_count += 1
    total = process_group.all_reduce(total)
    image_count = sum(process_group.all_gather_object(image_count))
    confusion = np.zeros((IGNORE_INDEX + 1, union_count), np.int64)
    np.add.at(
        confusion[:, :class_count],
        union.build_lookup_table(dataset_classes.names),
        total.cpu().numpy(),
    )
    return compute_scores(confusion[:union_count], union.names, not_scored, image_count)
