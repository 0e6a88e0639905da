"""Estimate IoU on the target without its labels, from calibrated confidence.

docs/models.md describes the method, and docs/results.md how the constants were fitted.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ddb.core.base_config import BaseConfig
from ddb.core.classes import Classes

MAX_LOG_TEMPERATURE, BISECTION_STEPS = 2.5, 10
MIN_CALIBRATION_PIXELS = 20  # a class that is predicted less often takes the common temperature
FRACTION_SMOOTHING = 1e-4
DRIFT_EXPONENT = 0.75  # at 1, every pixel of a drift would count as an error
# The half-width of an interval, in points, is this factor times sqrt(1 - IoU).
MIOU_MARGIN, CLASS_MARGIN = 12.0, 32.0
MIN_CREDIBLE_GAIN = 1.0  # in points; self-training raises confidence even if accuracy is unchanged


class Interval(BaseConfig):
    """An estimate in percent, and the range that is expected to hold the true value."""

    value: float
    low: float
    high: float

    def format_range(self) -> str:
        return f"{math.floor(self.low)} to {math.ceil(self.high)}"


class AccuracyEstimate(BaseConfig):
    miou: Interval
    iou: dict[str, Interval]  # of the classes that the sources' masks have


class TargetStatistics(NamedTuple):
    expected_iou: Tensor  # (K,) in [0, 1]
    class_fractions: Tensor  # (K,): the fraction of pixels predicted as each class


def fit_temperatures(logits: Tensor, is_correct: Tensor, groups: Tensor) -> Tensor:
    """(K,) temperatures at which each group's mean confidence equals its accuracy.

    `logits` is (K, P). `is_correct` and `groups`, with values below K, are (P,).
    """
    log_temperatures = torch.zeros(len(logits))
    for step in range(1, BISECTION_STEPS + 1):
        confidence = (logits / log_temperatures.exp()[groups]).softmax(0).amax(0)
        excess = torch.bincount(groups, confidence - is_correct.float(), len(logits))
        log_temperatures += MAX_LOG_TEMPERATURE / 2**step * torch.where(excess > 0, 1, -1)
    return log_temperatures.exp()


def fit_class_temperatures(logits: Tensor, labels: Tensor) -> Tensor:
    """(K,) temperatures by predicted class, for (K, P) `logits` and (P,) `labels`."""
    predictions = logits.max(0).indices
    is_correct = predictions == labels
    common = fit_temperatures(logits, is_correct, torch.zeros_like(predictions))[0]
    is_frequent = torch.bincount(predictions, minlength=len(logits)) >= MIN_CALIBRATION_PIXELS
    return fit_temperatures(logits, is_correct, predictions).where(is_frequent, common)


def compute_expected_iou(probabilities: Tensor) -> Tensor:
    """(K,) IoU of the argmax, if each pixel's label follows the (K, P) `probabilities`."""
    confidence, predictions = probabilities.max(0)
    intersections = torch.bincount(predictions, confidence, len(probabilities))
    predicted = torch.bincount(predictions, minlength=len(probabilities))
    return intersections / (predicted + probabilities.sum(1) - intersections).clamp(min=1e-6)


def compute_target_statistics(logits: Tensor, temperatures: Tensor) -> TargetStatistics:
    """`logits` is (K, P), and `temperatures` is (K,), by predicted class."""
    predictions = logits.max(0).indices
    probabilities = (logits / temperatures[predictions]).softmax(0)
    return TargetStatistics(
        compute_expected_iou(probabilities).nan_to_num(),  # a diverged model scores 0
        torch.bincount(predictions, minlength=len(temperatures)) / len(predictions),
    )


def compute_drift_factors(fractions: Tensor, baseline: Tensor, source: Tensor) -> Tensor:
    """(K,) factors up to 1, for classes that spread or collapse. All inputs are (K,) fractions.

    A fraction between source-only's and that of the source's labels is plausible. Most pixels
    beyond that range count as errors, however confident the model is.
    """
    plausible = fractions.clamp(baseline.minimum(source), baseline.maximum(source))
    ratios = (fractions + FRACTION_SMOOTHING) / (plausible + FRACTION_SMOOTHING)
    return ratios.minimum(1 / ratios) ** DRIFT_EXPONENT


def build_interval(iou: float, margin: float) -> Interval:
    """`iou` is in [0, 1]."""
    value, half_width = 100 * iou, margin * math.sqrt(max(1 - iou, 0))
    return Interval(value=value, low=max(value - half_width, 0), high=min(value + half_width, 100))


def estimate_accuracy(
    statistics: Mapping[str, TargetStatistics], source_fractions: Sequence[float], classes: Classes
) -> dict[str, AccuracyEstimate]:
    """The first model is source-only. `source_fractions` are of the sources' labeled pixels."""
    baseline, estimates = next(iter(statistics.values())).class_fractions, {}
    for model, (expected_iou, fractions) in statistics.items():
        factors = compute_drift_factors(fractions, baseline, torch.tensor(source_fractions))
        iou = dict(zip(classes.names, (expected_iou * factors).tolist(), strict=True))
        iou = {name: value for name, value in iou.items() if name not in classes.unseen}
        estimates[model] = AccuracyEstimate(
            miou=build_interval(sum(iou.values()) / len(iou), MIOU_MARGIN),
            iou={name: build_interval(value, CLASS_MARGIN) for name, value in iou.items()},
        )
    return estimates
