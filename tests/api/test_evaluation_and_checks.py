"""ddb.evaluate_model, ddb.check_dataset and the package's exports."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import ddb


def test_scores_match_ious_computed_from_the_models_masks(model_directory, datasets):
    model, dataset = ddb.load(model_directory, flip=True), ddb.load_dataset(datasets / "dusk")
    samples = [sample for sample in dataset if sample.split == "val"]
    masks, ground_truth = (
        np.stack([model(s.image) for s in samples]),
        np.stack([s.mask for s in samples]),
    )
    scores = ddb.evaluate_model(model, dataset)
    for name in scores.scored_classes:
        is_true = ground_truth == dataset.classes.index(name)
        is_predicted = (masks == model.classes.index(name)) & (ground_truth != 255)
        expected = 100 * (is_true & is_predicted).sum() / (is_true | is_predicted).sum()
        assert scores.iou[name] == pytest.approx(expected)
    assert scores.miou > 0 and (scores.split, scores.images) == ("val", 2)
    assert ddb.evaluate_model(str(model_directory), datasets / "dusk", flip=True) == scores

    options = {"flip": False, "short": 48, "zooms": [1, 1.5], "without": ["road"]}
    other = ddb.evaluate_model(model, dataset, **options)
    assert other == ddb.evaluate_model(model_directory, dataset, **options)
    assert other.confusion != scores.confusion
    ious = [other.iou[name] for name in other.scored_classes if name != "road"]
    assert other.miou == pytest.approx(np.mean(ious))
    np.testing.assert_array_equal(model(samples[0].image), masks[0])
    for name, value in {"device": "cuda", "layout": "voc", "window": 1}.items():
        with pytest.raises(ddb.UserError, match=name):
            ddb.evaluate_model(model, dataset, **{name: value})


def test_check_dataset_returns_findings_without_output(tmp_path, monkeypatch, capsys):
    # As for a large dataset on many cores. A worker process would import the caller's script.
    monkeypatch.setattr("ddb.ingestion.sample_reader.parallel_map", None)
    monkeypatch.chdir(tmp_path)
    mask = np.repeat(np.uint8([0, 0, 1, 255]), 10)[None].repeat(32, 0)
    for name, array in {"images": np.dstack([mask // 2] * 3), "masks": mask}.items():
        (tmp_path / name).mkdir()
        Image.fromarray(array).save(f"{name}/a.png")
    (tmp_path / "classes.csv").write_text("name,value\nsoil,0\ncrop,1\nignore,255\n")
    files = set(tmp_path.rglob("*"))
    report = ddb.check_dataset(tmp_path)
    assert (report.problems, report.classes, report.sizes) == ([], ["soil", "crop"], {(40, 32): 1})
    assert report.class_fractions == {"train": {"soil": 0.5, "crop": 0.25}}
    assert report.ignored_fractions == {"train": 0.25}
    assert set(tmp_path.rglob("*")) == files and capsys.readouterr() == ("", "")

    (tmp_path / "images/a.png").write_bytes(b"?")
    assert "a.png" in ddb.check_dataset(tmp_path).problems[0]
    assert "absent" in ddb.check_dataset("absent").problems[0]
    with pytest.raises(ddb.UserError, match="layout"):
        ddb.check_dataset(tmp_path, layout="unknown")


def test_exports_are_imported_on_first_use():
    code = "import ddb, sys; assert not {'numpy', 'torch', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert all(getattr(ddb, name).__name__ == name for name in ddb.__all__)
    assert "train_model" in dir(ddb) and not hasattr(ddb, "unknown")
