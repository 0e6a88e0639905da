"""IoU and Dice from a confusion matrix summed over a dataset."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from ddb.core.base_config import BaseConfig
from ddb.core.classes import normalize_class_name

NO_GROUND_TRUTH = "no ground-truth pixels"


class ReportConfig(BaseConfig):
    # Further means: a name, and the classes that it leaves out.
    means_without: dict[Annotated[str, Field(pattern=r"^[a-z0-9_]+$")], list[str]] = {}


class Scores(BaseConfig):
    """IoU in percent. A class whose IoU is None is excluded from the mean."""

    miou: float | None
    iou: dict[str, float | None]
    not_scored: dict[str, str]  # the reason, by class
    images: int
    confusion: list[list[int]]  # [truth][prediction], in the order of `iou`

    @property
    def scored_classes(self) -> list[str]:
        return [name for name, value in self.iou.items() if value is not None]

    @property
    def dice(self) -> dict[str, float | None]:
        """2 TP / (2 TP + FP + FN) in percent, over the pixels of all images."""
        return {name: iou and 200 * iou / (100 + iou) for name, iou in self.iou.items()}

    @property
    def mean_dice(self) -> float | None:
        return mean_or_none(self.dice.values())

    def compute_miou_without(self, excluded_classes: Iterable[str]) -> float | None:
        return _compute_mean_without(self.iou, excluded_classes)

    def compute_mean_dice_without(self, excluded_classes: Iterable[str]) -> float | None:
        return _compute_mean_without(self.dice, excluded_classes)


def _compute_mean_without(
    by_class: Mapping[str, float | None], excluded_classes: Iterable[str]
) -> float | None:
    excluded_keys = {normalize_class_name(name) for name in excluded_classes}
    return mean_or_none(
        value for name, value in by_class.items() if normalize_class_name(name) not in excluded_keys
    )


def mean_or_none(values: Iterable[float | None]) -> float | None:
    present_values = [value for value in values if value is not None]
    return sum(present_values) / len(present_values) if present_values else None


def compute_mean_miou(by_target: Mapping[str, Scores]) -> float | None:
    return mean_or_none(scores.miou for scores in by_target.values())


def compute_mean_dice(by_target: Mapping[str, Scores]) -> float | None:
    return mean_or_none(scores.mean_dice for scores in by_target.values())


def recompute_scores(stored: Scores) -> Scores:
    """From the confusion matrix: older records also averaged classes that were only predicted."""
    not_scored = {
        name: reason
        for name, reason in stored.not_scored.items()
        if reason != "neither labelled nor predicted"
    }
    return compute_scores(np.array(stored.confusion), list(stored.iou), not_scored, stored.images)


def compute_scores(
    confusion: np.ndarray, class_names: Sequence[str], not_scored: dict[str, str], image_count: int
) -> Scores:
    """Score the classes that have ground-truth pixels and are not in `not_scored`.

    Predictions have no influence on that set, so all models are averaged over the same classes.
    """
    intersections, truth_counts = confusion.diagonal(), confusion.sum(1)
    unions = confusion.sum(0) + truth_counts - intersections
    reasons = {
        name: not_scored.get(name, NO_GROUND_TRUTH)
        for name, truth_count in zip(class_names, truth_counts, strict=True)
        if name in not_scored or not truth_count
    }
    iou = {
        name: None if name in reasons else float(100 * intersection / union)
        for name, intersection, union in zip(class_names, intersections, unions, strict=True)
    }
    return Scores(
        miou=mean_or_none(iou.values()),
        iou=iou,
        not_scored=reasons,
        images=image_count,
        confusion=confusion.tolist(),
    )
