"""Dice, beside IoU."""

import numpy as np
import pytest

from ddb.evaluation.metrics import compute_scores
from ddb.report.summary import build_class_iou_table
from ddb.tracking.run import build_score_metrics

CONFUSION = np.array([[6, 2, 0, 0], [1, 3, 0, 0], [0, 4, 0, 0], [0, 0, 0, 0]])
SCORES = compute_scores(CONFUSION, ["liver", "tumor", "missed", "absent"], {}, 1)


def test_dice_matches_hand_computed_values():
    expected = {"liver": 80, "tumor": 600 / 13, "missed": 0, "absent": None}
    assert SCORES.dice == pytest.approx(expected)
    assert SCORES.mean_dice == pytest.approx((80 + 600 / 13) / 3)
    assert SCORES.compute_mean_dice_without(["Tumor"]) == pytest.approx(40)


def test_dice_reaches_mlflow_and_the_class_table():
    metrics = build_score_metrics({"ct": SCORES})
    assert metrics["dice/ct/liver"] == pytest.approx(80) and "dice/ct/absent" not in metrics
    assert metrics["mean_dice"] == SCORES.mean_dice
    results = {"source_only": {"ct": SCORES}, "final": {"ct": SCORES}}
    header, rows = build_class_iou_table(results, "ct")
    assert rows[0][header.index("final Dice")] == pytest.approx(80)
