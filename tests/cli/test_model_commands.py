"""predict, evaluate, import-checkpoint and ddb.load."""

import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from ddb import load
from ddb.core.batch import to_float_images
from ddb.evaluation.evaluator import evaluate_network
from ddb.models.serialization import load_model
from tests.parity.seeded_checkpoint import build_seeded_state_dict
from tests.support import sample_datasets
from tests.support.sample_datasets import LABEL_IDS, STREET, save_array, write_photo
from tests.support.saved_models import build_classes


def test_miou_matches_official_cityscapes_evaluator(ddb, model, tmp_path, monkeypatch):
    monkeypatch.setattr(np, "in1d", np.isin, raising=False)  # used by cityscapesscripts
    from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as official

    sample_datasets.write_cityscapes(tmp_path / "data")
    assert ddb("predict", model, "data/leftImg8bit/val", "--out", "out")[0]
    predictions = sorted(Path("out/masks").rglob("*.png"))
    ground_truths = sorted(Path("data/gtFine/val").rglob("*labelIds.png"))
    rng = np.random.default_rng(0)
    for prediction, ground_truth in zip(predictions, ground_truths, strict=True):
        ids = np.array(LABEL_IDS, np.uint8)[np.asarray(Image.open(prediction))]
        save_array(prediction, ids)
        random_ids = rng.integers(31, size=ids.shape, dtype=np.uint8)  # the last classes are absent
        save_array(ground_truth, np.where(rng.random(ids.shape) < 0.6, ids, random_ids))
    assert ddb("evaluate", model, "data", "--json", "scores.json")[0]

    settings = official.args
    settings.evalInstLevelScore, settings.quiet, settings.exportFile = False, True, "x/x.json"
    expected = official.evaluateImgLists(
        *([str(path) for path in paths] for paths in (predictions, ground_truths)), settings
    )
    actual = json.loads(Path("scores.json").read_text())
    assert 10 < actual["miou"] == pytest.approx(100 * expected["averageScoreClasses"], abs=1e-9)
    for name, iou in actual["iou"].items():
        assert np.nan_to_num(100 * expected["classScores"][name], nan=-1) == pytest.approx(
            -1 if iou is None else iou
        )


def test_scores_match_expected_values_when_class_lists_differ():
    class ConstantPredictor:
        device = torch.device("cpu")

        def predict(self, images, size):
            return torch.tensor([[[0, 0, 0, 1, 2, 1, 0]]], dtype=torch.uint8)

    model_classes = build_classes(
        ["road", "car", "sky", "tram"], unseen=["tram"], rename={"van": "car"}
    )
    dataset_classes = build_classes(["Van", "ROAD", "snow", "tram", "car"])
    mask = np.array([[1, 1, 2, 0, 4, 3, 255]], np.uint8)
    scores = evaluate_network(
        ConstantPredictor(), model_classes, dataset_classes, [(np.zeros((1, 7, 3), np.uint8), mask)]
    )
    assert scores.iou == pytest.approx(
        {"road": 200 / 3, "car": 100 / 3, "sky": None, "tram": None, "snow": None}
    )
    assert (scores.miou, scores.compute_miou_without(["Car"])) == pytest.approx((50, 200 / 3))
    assert scores.not_scored == {
        "sky": "this dataset does not label it",
        "tram": "no source has it",
        "snow": "no source has it",
    }


def test_evaluate_rejects_invalid_model_or_dataset(ddb, model, tmp_path):
    sample_datasets.write_labelme(tmp_path / "plants")
    write_photo(tmp_path / "bare/1.png", (8, 8))
    assert "share no name" in ddb("evaluate", model, "plants")[1]
    assert "no masks to score against" in ddb("evaluate", model, "bare")[1]
    assert "has no model.json" in ddb("evaluate", "bare", "plants")[1]


def test_predict_preserves_names_and_sizes_and_skips_unreadable_files(ddb, model, tmp_path):
    sizes = {"a/x.y.JPG": (30, 70), "b/x.y.png": (101, 33)}
    for name, size in sizes.items():
        write_photo(tmp_path / "in" / name, size)
    (tmp_path / "in/a/bad.png").write_bytes(b"?")
    succeeded, output = ddb("predict", model, "in", "--out", "out")
    assert not succeeded and "bad.png cannot be read" in output
    predictor = load(model)
    for name, size in sizes.items():
        mask = np.asarray(Image.open((tmp_path / "out/masks" / name).with_suffix(".png")))
        image = Image.open(tmp_path / "in" / name)
        assert mask.shape == size
        for model_input in (image, np.asarray(image), tmp_path / "in" / name):
            assert np.array_equal(predictor(model_input), mask)


def test_predict_overwrites_only_its_own_masks(ddb, model, tmp_path):
    sample_datasets.write_folder_layout(tmp_path / "data")
    assert (
        "not an earlier prediction"
        in ddb("predict", model, "data/val/images", "--out", "data/val")[1]
    )
    for _ in range(2):
        assert (
            "Wrote 3 masks"
            in ddb("predict", model, "data/val/images", "--out", "data/val/images")[1]
        )
    write_photo(tmp_path / "data/train/images/1.jpg", (8, 8))
    assert "same mask file" in ddb("predict", model, "data/train/images", "--out", "out")[1]


class PicklePayload:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_imported_checkpoint_reproduces_reference_logits(ddb, tmp_path):
    state = {f"module.stu_model.{key}": value for key, value in build_seeded_state_dict(0).items()}
    state["module.cu_model.decode_head.conv_seg.weight"] = torch.zeros(19, 256, 1, 1)
    meta = {"best": np.float64(0.627), "payload": PicklePayload(open, "ran", "w")}
    torch.save({"meta": meta, "state_dict": state}, tmp_path / "authors.pth")
    assert ddb("import-checkpoint", "authors.pth", "--out", "imported")[0]
    assert not Path("ran").exists()

    expected = np.load(Path(__file__).parents[1] / "parity/expected.npz")
    network, metadata = load_model(tmp_path / "imported")
    logits = network(to_float_images(torch.from_numpy(expected["target_images"]))).logits.detach()
    np.testing.assert_allclose(logits, expected["eval_logits"], atol=1e-4, rtol=0)
    assert metadata.classes.names == STREET
    assert (
        "already holds a model" in ddb("import-checkpoint", "authors.pth", "--out", "imported")[1]
    )


def test_invalid_checkpoints_are_rejected_without_executing_code(ddb):
    torch.save({"state_dict": PicklePayload(os.mkdir, "ran")}, "zipped.pth")
    Path("pickled.pth").write_bytes(pickle.dumps(PicklePayload(os.mkdir, "ran"), protocol=2))
    torch.save({"state_dict": {"fc.weight": torch.zeros(2)}}, "other.pth")
    zipfile.ZipFile("empty.pth", "w").close()
    for name in ("zipped.pth", "pickled.pth", "other.pth", "empty.pth", "missing.pth"):
        succeeded, output = ddb("import-checkpoint", name, "--out", "imported")
        assert not succeeded and f"Error: {name} is" in output
    assert not Path("ran").exists() and not Path("imported").exists()


def test_evaluate_renames_classes_and_overwrites_only_its_own_results(ddb, model, tmp_path):
    sample_datasets.write_camvid_11(tmp_path / "data")
    renames = ["--rename", "tree=vegetation", "--rename", "Pavement=road", "--without", "sky"]
    for _ in range(2):
        assert ddb("evaluate", model, "data", *renames, "--json", "s.json")[0]
    scores = json.loads(Path("s.json").read_text())
    assert scores["iou"]["vegetation"] is not None and "Pavement" not in scores["iou"]
    assert sum(scores["confusion"][0]) == 2 * sum(scores["confusion"][2])  # road, building
    assert (
        "not an earlier result" in ddb("evaluate", model, "data", "--json", "model/model.json")[1]
    )
    assert "which no dataset has" in ddb("evaluate", model, "data", "--rename", "trea=x")[1]
