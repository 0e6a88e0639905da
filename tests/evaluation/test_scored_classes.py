"""Selection of the classes that mIoU averages over."""

import json
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from ddb.core.classes import IGNORE_INDEX, Classes
from ddb.evaluation.evaluator import score_predictions
from ddb.evaluation.metrics import ReportConfig
from ddb.evaluation.records import StageRecord
from ddb.project.fingerprint import compute_fingerprint
from ddb.report.summary import compute_summary_metrics
from ddb.studies.results import RunResult, build_miou_table
from ddb.studies.study import Study
from tests.support.sample_datasets import LABEL_IDS, STREET


def build_classes(names, **fields):
    return Classes(names=list(names), colors=["#000000"] * len(names), **fields)


def score_masks(model_classes, dataset_classes, predicted, ground_truth):
    pair = np.array([predicted], np.uint8), np.array([ground_truth], np.uint8)
    return score_predictions(model_classes, dataset_classes, [pair])


def test_false_positive_of_class_without_ground_truth_does_not_reverse_ranking():
    classes, ground_truth = build_classes("abc"), [0, 0, 0, 0, 1, 1, 1, 1]
    better = score_masks(classes, classes, [0, 0, 0, 2, 1, 1, 1, 1], ground_truth)
    worse = score_masks(classes, classes, [0, 0, 1, 1, 1, 1, 1, 1], ground_truth)
    assert (better.miou, worse.miou) == pytest.approx((87.5, (50 + 200 / 3) / 2))
    assert better.not_scored == worse.not_scored == {"c": "no ground-truth pixels"}
    assert better.compute_miou_without(["b"]) == 75


@pytest.mark.parametrize("seed", range(20))
def test_scored_classes_depend_only_on_ground_truth(seed):
    rng = np.random.default_rng(seed)
    model_names, dataset_names = (rng.permutation(list("abcdefgh"))[:6] for _ in range(2))
    ground_truth, predicted = rng.choice([0, 1, 2, 3, IGNORE_INDEX], 12), rng.integers(6, size=12)
    scores = score_masks(
        build_classes(model_names), build_classes(dataset_names), predicted, ground_truth
    )
    is_labeled = ground_truth != IGNORE_INDEX
    true_names, predicted_names = dataset_names[ground_truth[is_labeled]], model_names[predicted]
    expected = {}
    for name in set(true_names) & set(model_names):
        is_true, is_predicted = true_names == name, predicted_names[is_labeled] == name
        expected[name] = 100 * (is_true & is_predicted).sum() / (is_true | is_predicted).sum()
    assert {name: scores.iou[name] for name in scores.scored_classes} == pytest.approx(expected)
    assert scores.miou == pytest.approx(np.mean(list(expected.values())))


@pytest.mark.parametrize("predicted", [[0, 2], [0, IGNORE_INDEX], [0]])
def test_prediction_with_wrong_shape_or_unknown_index_is_rejected(predicted):
    with pytest.raises(ValueError, match=r"shape \(1, 2\) with indices below 2"):
        score_masks(build_classes("ab"), build_classes("ab"), predicted, [0, 1])


def test_cityscapes_and_synthia_protocols_match_cityscapesscripts(tmp_path, monkeypatch):
    monkeypatch.setattr(np, "in1d", np.isin, raising=False)  # cityscapesscripts calls np.in1d
    from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as official

    rng, absent_in_synthia = np.random.default_rng(0), ["terrain", "truck", "train"]
    ground_truth = rng.choice([*range(19), IGNORE_INDEX], (32, 64)).astype(np.uint8)
    is_correct = (rng.random(ground_truth.shape) < 0.6) & (ground_truth != IGNORE_INDEX)
    predicted = np.where(
        is_correct, ground_truth, rng.integers(19, size=ground_truth.shape, dtype=np.uint8)
    )
    label_ids = np.array([*LABEL_IDS, *[0] * (256 - 19)], np.uint8)
    monkeypatch.chdir(tmp_path)
    for name, mask in (("predicted.png", predicted), ("truth.png", ground_truth)):
        Image.fromarray(label_ids[mask]).save(name)
    for key, value in {"evalInstLevelScore": False, "quiet": True, "exportFile": "x/x"}.items():
        monkeypatch.setattr(official.args, key, value)
    expected = official.evaluateImgLists(["predicted.png"], ["truth.png"], official.args)

    cityscapes, synthia = build_classes(STREET), build_classes(STREET, unseen=absent_in_synthia)
    scores = score_predictions(cityscapes, cityscapes, [(predicted, ground_truth)])
    assert scores.miou == pytest.approx(100 * expected["averageScoreClasses"])
    # These predictions include the three classes, as an oracle's do.
    results = {"oracle": {"t": score_predictions(synthia, cityscapes, [(predicted, ground_truth)])}}
    metrics = compute_summary_metrics(
        results, ReportConfig(means_without={"13": ["wall", "fence", "pole"]})
    )
    for key, excluded in (("oracle", []), ("oracle_13", ["wall", "fence", "pole"])):
        names = set(STREET) - {*absent_in_synthia, *excluded}
        iou = [100 * expected["classScores"][name] for name in names]
        assert metrics[key] == pytest.approx(np.mean(iou))


def test_record_from_earlier_release_is_rescored_on_classes_with_ground_truth():
    stored = {
        "miou": 175 / 3,
        "iou": {"a": 75.0, "b": 100.0, "c": 0.0, "d": None, "e": None},
        "not_scored": {"d": "neither labelled nor predicted", "e": "no source has it"},
        "images": 1,
        "confusion": [[3, 0, 1, 0, 0], [0, 4, 0, 0, 0], [0] * 5, [0] * 5, [0, 0, 2, 0, 0]],
    }
    record = StageRecord.model_validate_json(json.dumps({"scores": {"dusk": stored}}))
    assert record.scores["dusk"].miou == 87.5
    assert record.scores["dusk"].not_scored == {
        **dict.fromkeys("cd", "no ground-truth pixels"),
        "e": "no source has it",
    }
    assert StageRecord.model_validate_json(record.model_dump_json()) == record


def test_study_fingerprint_includes_evaluation_modules():
    with chdir(Path(__file__).parents[2]):
        assert {"ddb.evaluation.metrics", "ddb.evaluation.evaluator"} <= set(
            compute_fingerprint(["ddb.stages.score"], Path("pipelines"), False).split()
        )


def test_study_rows_are_compared_on_commonly_scored_classes():
    def build_result(**iou):
        miou = np.mean([value for value in iou.values() if value is not None])
        return RunResult(
            row="", seed=0, miou=miou, iou={"t": iou}, settings=[], experiment="", key=""
        )

    study = Study.model_construct(rows=dict.fromkeys(["all", "few"], SimpleNamespace(paper=None)))
    by_row = {"all": [build_result(a=60, b=10)], "few": [build_result(a=50, b=None)]}
    header, rows = build_miou_table(study, by_row)
    assert "common to all rows" in header[1] and rows == [["all", "60.0", 1], ["few", "50.0", 1]]
    header, rows = build_miou_table(study, {"all": by_row["all"]})
    assert header[1] == "mIoU" and rows == [["all", "35.0", 1]]
