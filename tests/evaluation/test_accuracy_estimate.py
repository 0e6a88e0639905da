"""The label-free estimate of IoU, against hand-computed cases and simulated labels."""

import math

import pytest
import torch

from ddb.core.classes import Classes
from ddb.evaluation.accuracy_estimate import (
    MIN_CALIBRATION_PIXELS,
    TargetStatistics,
    build_interval,
    compute_drift_factors,
    compute_expected_iou,
    compute_target_statistics,
    estimate_accuracy,
    fit_class_temperatures,
)
from ddb.evaluation.model_selection import (
    SelectionResult,
    compute_prediction_statistics,
    select_by_estimate,
)

CLASSES = Classes(names=["a", "b", "c"], colors=["#808080"] * 3)


def simulate_pixels(seed, sharpness, count=20_000):
    """(3, P) logits, and (P,) labels that follow their softmax."""
    generator = torch.Generator().manual_seed(seed)
    logits = sharpness * torch.randn(3, count, generator=generator)
    logits += torch.tensor([[1.0], [0], [-2]])
    return logits, torch.multinomial(logits.softmax(0).T, 1, generator=generator)[:, 0]


def test_expected_iou_matches_hand_computed_values():
    probabilities = torch.tensor([[0.9, 0.6, 0.2], [0.1, 0.4, 0.8], [0, 0, 0]])
    expected = [1.5 / (2 + 0.2), 0.8 / (1 + 0.5), 0]
    assert compute_expected_iou(probabilities).tolist() == pytest.approx(expected)


def test_each_predicted_class_is_calibrated_to_its_precision():
    logits = torch.tensor([[2.0] * 100 + [0] * 100, [0] * 100 + [2.0] * 100])
    labels = torch.tensor([0] * 90 + [1] * 10 + [1] * 60 + [0] * 40)
    expected = [2 / math.log(9), 2 / math.log(1.5)]  # sigmoid(2 / T) = 0.9 and 0.6
    assert fit_class_temperatures(logits, labels).tolist() == pytest.approx(expected, rel=0.01)


def test_rarely_predicted_class_takes_the_common_temperature():
    rare_count = MIN_CALIBRATION_PIXELS - 1
    logits = 2 * torch.eye(2)[:, [0] * (100 - rare_count) + [1] * rare_count]
    labels = torch.tensor([1] * 25 + [0] * (75 - rare_count) + [1] * rare_count)
    assert fit_class_temperatures(logits, labels)[1] == pytest.approx(2 / math.log(3), rel=0.01)


@pytest.mark.parametrize("overconfidence", [0.4, 1, 3])
@pytest.mark.parametrize("seed", range(3))
def test_estimate_matches_true_iou_on_a_harder_target_at_any_confidence(seed, overconfidence):
    source_logits, source_labels = simulate_pixels(seed, sharpness=5)
    logits, labels = simulate_pixels(seed + 10, sharpness=2)
    temperatures = fit_class_temperatures(overconfidence * source_logits, source_labels)
    estimated = compute_target_statistics(overconfidence * logits, temperatures).expected_iou
    predicted, truth = (torch.eye(3, dtype=bool)[:, v] for v in (logits.argmax(0), labels))
    true_iou = (predicted & truth).sum(1) / (predicted | truth).sum(1)
    assert estimated.tolist() == pytest.approx(true_iou.tolist(), abs=0.04)


def test_only_a_fraction_outside_source_only_and_source_labels_is_penalized():
    fractions = torch.tensor([0.3, 0.4, 0.05, 0.1])
    factors = compute_drift_factors(
        fractions, torch.tensor([0.5, 0.1, 0.2, 0.1]), torch.tensor([0.2, 0.2, 0.3, 0.0])
    )
    assert factors.tolist() == pytest.approx([1, 0.595, 0.354, 1], abs=0.001)


def test_confident_student_whose_rare_class_spreads_loses_unlike_under_infomax():
    source_logits, labels = simulate_pixels(0, sharpness=3)
    logits, _ = simulate_pixels(1, sharpness=2)
    temperatures = fit_class_temperatures(source_logits, labels)
    spread = 1.5 * (logits + torch.tensor([[0.0], [0], [4]]))
    models = {"source_only": logits, "r1/class": 1.2 * logits, "r1/student": spread}
    infomax = {
        name: compute_prediction_statistics(values.softmax(0)).infomax
        for name, values in models.items()
    }
    assert max(infomax, key=infomax.get) == "r1/student"
    statistics = {name: compute_target_statistics(v, temperatures) for name, v in models.items()}
    estimates = estimate_accuracy(statistics, (labels.bincount() / len(labels)).tolist(), CLASSES)
    selection = select_by_estimate(SelectionResult(model="r1/student", estimates=estimates))
    assert (selection.model, selection.criterion) == ("r1/class", "estimate")


def test_diverged_model_is_estimated_at_zero():
    logits = torch.full((3, 50), math.nan)
    temperatures = fit_class_temperatures(logits, torch.zeros(50, dtype=torch.long))
    assert compute_target_statistics(logits, temperatures).expected_iou.tolist() == [0, 0, 0]


def test_class_that_no_source_labels_is_not_in_the_mean():
    statistics = TargetStatistics(torch.tensor([0.8, 0.4, 0]), torch.tensor([0.5, 0.5, 0]))
    classes = CLASSES.model_copy(update={"unseen": ["c"]})
    (estimate,) = estimate_accuracy({"source_only": statistics}, [0.5, 0.5, 0], classes).values()
    assert list(estimate.iou) == ["a", "b"] and estimate.miou.value == pytest.approx(60)


@pytest.mark.parametrize(("iou", "expected"), [(0.75, (65, 85)), (0, (0, 20)), (0.99, (97, 100))])
def test_interval_narrows_with_accuracy_and_stays_in_range(iou, expected):
    interval = build_interval(iou, margin=20)
    assert (interval.low, interval.high) == pytest.approx(expected)


def test_selection_stored_before_estimates_existed_loads():
    stored = '{"model": "r1/student", "images": 4, "information": {"r1/student": 1}, "faded": {}}'
    selection = SelectionResult.model_validate_json(stored)
    assert (selection.estimates, selection.criterion) == ({}, "infomax")
