"""One inference pass of several models over a target, for statistics that the scores lack."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from ddb.core.batch import to_image_batch
from ddb.core.classes import IGNORE_INDEX, Classes
from ddb.core.console import track_progress
from ddb.core.inference_pool import compute_stage_concurrency, map_with_replicas
from ddb.core.subsampling import select_evenly_spaced
from ddb.data.prepared_dataset import PreparedDataset, SplitName
from ddb.evaluation.model_selection import flatten_probabilities
from ddb.models.segmenter import Segmenter, SegmenterOutput, compute_labels
from ddb.models.windowed_vit import WindowedEncoder

MAX_IMAGES = 500
# With a transformer on a CPU, an image takes seconds, or about one if its encoding is cached.
MAX_SLOW_IMAGES = 22  # 3n + 1, so that the 4 evenly spaced previews are among them
FEATURE_POINT_COUNT = 900


class SamplePredictions(NamedTuple):
    image: np.ndarray  # (H, W, C)
    valid_mask: np.ndarray  # (H, W) bool; False on nodata
    ground_truth: np.ndarray | None  # (H, W)
    predicted_masks: dict[str, np.ndarray]  # (H, W), by model; IGNORE_INDEX on nodata
    outputs: dict[str, SegmenterOutput]


class _NetworkGroup(NamedTuple):
    networks: Mapping[str, Segmenter]
    device: torch.device


class TargetPredictions:
    """Predict on demand on a target's labeled val images or, without any, its val or train ones."""

    def __init__(
        self, networks: Mapping[str, Segmenter], classes: Classes, target: PreparedDataset
    ) -> None:
        self.networks, self.target = networks, target
        self.split: SplitName = "val" if target.manifest.names["val"] else "train"
        self.images = target.open_images(self.split)
        self.valid_masks = target.open_valid_masks(self.split)
        labeled_indices = target.list_labeled_indices("val")
        self.masks = target.open_masks("val") if labeled_indices else None
        self.indices = labeled_indices or list(range(len(self.images)))
        self.classes = classes.merge_classes([target.manifest.classes])
        self.lookup_table = self.classes.build_lookup_table(target.manifest.classes.names)

    @property
    def max_image_count(self) -> int:
        has_cpu_transformer = any(
            isinstance(module, WindowedEncoder) and network.device.type == "cpu"
            for network in self.networks.values()
            for module in network.modules()
        )
        return MAX_SLOW_IMAGES if has_cpu_transformer else MAX_IMAGES

    def select_indices(self, count: int) -> list[int]:
        return [self.indices[index] for index in select_evenly_spaced(len(self.indices), count)]

    def get_image_name(self, index: int) -> str:
        return self.target.manifest.names[self.split][index]

    def __getitem__(self, index: int) -> SamplePredictions:
        return self._predict(self.networks, index)

    def iterate_samples(self, indices: Sequence[int]) -> Iterator[SamplePredictions]:
        """In the order of `indices`. Small images are predicted concurrently."""
        group = _NetworkGroup(self.networks, next(iter(self.networks.values())).device)
        worker_count = compute_stage_concurrency(group.device, (self.images[i] for i in indices))
        return map_with_replicas(
            lambda replica, index: self._predict(replica.networks, index),
            group,
            indices,
            worker_count,
        )

    def _predict(self, networks: Mapping[str, Segmenter], index: int) -> SamplePredictions:
        """The masks are at the size of the prepared image."""
        image, ground_truth = self.images[index], None
        if self.masks is not None:
            mask = Image.fromarray(self.masks[index])
            ground_truth = self.lookup_table[
                np.asarray(mask.resize(image.shape[1::-1], Image.Resampling.NEAREST))
            ]
        if (valid_mask := self.valid_masks[index]) is None:
            valid_mask = np.ones(image.shape[:2], bool)
        elif ground_truth is not None:
            ground_truth[~valid_mask] = IGNORE_INDEX
        predicted_masks, outputs = {}, {}
        for name, network in networks.items():
            views = network.forward_views(to_image_batch(image, network.device))
            predicted_masks[name] = compute_labels(views, image.shape[:2])[0].cpu().numpy()
            predicted_masks[name][~valid_mask] = IGNORE_INDEX
            outputs[name] = views[0].remove_padding()
        return SamplePredictions(image, valid_mask, ground_truth, predicted_masks, outputs)


@dataclass
class TargetAnalysis:
    indices: list[int]
    image_scores: np.ndarray  # (N,): the final model's pixel accuracy or, unlabeled, confidence
    class_fractions: dict[str, np.ndarray]  # (K,) by model: predicted pixel fractions
    features: dict[str, np.ndarray]  # (P, C) by model, at the same P pixels
    feature_classes: np.ndarray  # (P,): ground truth or, without labels, the final prediction
    teacher_confusion: np.ndarray  # (K, K) pixels: [region teacher's class][class teacher's]
    teacher_outcomes: np.ndarray  # (K, 4) pixel counts by true class and teacher outcome
    disagreement: np.ndarray  # (N,)


def compute_teacher_outcomes(
    region_mask: np.ndarray, class_mask: np.ndarray, ground_truth: np.ndarray
) -> np.ndarray:
    """(H, W): 0 if the teachers agree, 1 if region is correct, 2 if class is, 3 if neither is."""
    outcomes = [region_mask == class_mask, region_mask == ground_truth, class_mask == ground_truth]
    return np.select(outcomes, [0, 1, 2], 3)


def analyze_target(
    predictions: TargetPredictions, final_model: str, teachers: tuple[str, str] | None
) -> TargetAnalysis:
    indices = predictions.select_indices(predictions.max_image_count)
    class_count = len(predictions.classes.names)
    rng = np.random.default_rng(0)
    points_per_image = -(-FEATURE_POINT_COUNT // max(len(indices), 10))
    pixel_counts = {name: np.zeros(class_count) for name in predictions.networks}
    features: dict[str, list[np.ndarray]] = {name: [] for name in predictions.networks}
    teacher_confusion = np.zeros((class_count, class_count), np.int64)
    outcome_counts = np.zeros((class_count, 4), np.int64)
    image_scores, disagreement, feature_classes = [], [], []

    samples = predictions.iterate_samples(indices)
    for sample in track_progress(samples, f"inspect {predictions.target.name}", len(indices)):
        masks = sample.predicted_masks
        reference = masks[final_model] if sample.ground_truth is None else sample.ground_truth
        valid_mask = reference != IGNORE_INDEX
        if sample.ground_truth is None:
            probabilities = flatten_probabilities(sample.outputs[final_model], sample.valid_mask)
            image_scores.append(probabilities.amax(0).mean().item())
        else:
            error_count = ((masks[final_model] != reference) & valid_mask).sum()
            image_scores.append(1 - error_count / max(valid_mask.sum(), 1))

        rows, columns = _sample_class_balanced_pixels(rng, reference, points_per_image)
        feature_classes.append(reference[rows, columns])
        for name, output in sample.outputs.items():
            pixel_counts[name] += np.bincount(masks[name][sample.valid_mask], minlength=class_count)
            _, _, height, width = output.features.shape
            y, x = rows * height // reference.shape[0], columns * width // reference.shape[1]
            features[name].append(output.features[0][:, y, x].T.float().cpu().numpy())

        if teachers:
            region_mask, class_mask = (masks[name] for name in teachers)
            region_labels, class_labels = (masks[name][sample.valid_mask] for name in teachers)
            disagreement.append((region_labels != class_labels).sum() / max(len(class_labels), 1))
            teacher_confusion += _count_pairs(region_labels, class_labels, teacher_confusion.shape)
            if sample.ground_truth is not None:
                outcomes = compute_teacher_outcomes(region_mask, class_mask, sample.ground_truth)
                outcome_counts += _count_pairs(
                    sample.ground_truth[valid_mask], outcomes[valid_mask], outcome_counts.shape
                )

    return TargetAnalysis(
        indices,
        np.array(image_scores),
        {name: counts / counts.sum() for name, counts in pixel_counts.items()},
        {name: np.concatenate(chunks) for name, chunks in features.items()},
        np.concatenate(feature_classes),
        teacher_confusion,
        outcome_counts,
        np.array(disagreement),
    )


def _count_pairs(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    flat_indices = rows.astype(np.int64) * shape[1] + columns
    return np.bincount(flat_indices.ravel(), minlength=shape[0] * shape[1]).reshape(shape)


def _sample_class_balanced_pixels(
    rng: np.random.Generator, labels: np.ndarray, count: int
) -> tuple[np.ndarray, ...]:
    """Sample pixel rows and columns, weighted so that rare classes are represented."""
    flat_labels = labels.ravel()
    weights = (flat_labels != IGNORE_INDEX) / np.sqrt(np.bincount(flat_labels)[flat_labels])
    size = min(count, int(np.count_nonzero(weights)))
    indices = (
        rng.choice(len(weights), size, p=weights / weights.sum()) if size else np.zeros(0, int)
    )
    return np.unravel_index(indices, labels.shape)
