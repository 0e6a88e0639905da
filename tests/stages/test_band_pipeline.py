"""From 4-band 16-bit GeoTIFFs, in which only near infrared separates two classes, to ONNX."""

import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import rasterio
import torch
from PIL import Image

from ddb import UserError, evaluate_model, load, load_preprocessor
from ddb.core.classes import IGNORE_INDEX
from tests.support.band_datasets import write_bands
from tests.support.bands import CLASS_NAMES, write_field_dataset
from tests.support.pipeline import (
    ALL_STAGES,
    QUICK_SETTINGS,
    build_set_arguments,
    read_summary,
    run_command,
    run_pipeline_in_process,
)

DOCS = Path(__file__).parents[2] / "docs/models.md"
NODATA_ROWS = 10
FIELD_SETTINGS = [
    "model.encoder=tu-test_vit",
    "model.pretrained=false",
    "model.options={window: 32, patch_size: 8, blocks: [6], decoder_channels: 16}",
    "model.test_zooms=[1]",
    "data.scale.short=64",
    "sampling.crop=32",
    "features.source.crops=48",
    "features.target.crops=24",
    "features.patches=4",
    "train.steps=60",
    "train.head_lr=0.01",
    "runtime.device=cpu",
    "runtime.precision=fp32",
]

pytestmark = pytest.mark.slow


@pytest.fixture
def create_field_project(ddb, tmp_path):
    write_field_dataset(tmp_path / "summer", seed=0)
    write_field_dataset(tmp_path / "autumn", seed=1, gain=0.8, nodata_rows=NODATA_ROWS)

    def create_project(preset, *settings):
        datasets = ["--source", "summer", "--target", "autumn"]
        arguments = ["--preset", preset, *datasets, *build_set_arguments(*settings)]
        succeeded, output = ddb("init", "p", *arguments)
        assert succeeded, output
        return tmp_path / "p"

    return create_project


def predict_first_image(ddb, model_directory):
    """Return the predicted (H, W) mask of the first val image, and its accuracy on vegetation."""
    succeeded, output = ddb("predict", model_directory, "autumn/val/images", "--out", "predicted")
    assert succeeded, output
    masks = []
    for index in range(3):
        with rasterio.open(f"predicted/masks/val_{index}.tif") as file:
            masks.append(file.read(1))
    masks = np.stack(masks)
    labels = np.stack([Image.open(f"autumn/val/masks/val_{index}.png") for index in range(3)])
    assert (masks[:, :NODATA_ROWS] == IGNORE_INDEX).all()
    is_vegetation = labels != CLASS_NAMES.index("soil")
    return masks[0], (masks == labels)[:, NODATA_ROWS:][is_vegetation[:, NODATA_ROWS:]].mean()


def run_documented_onnx_example(ddb, model_directory):
    succeeded, output = ddb("export", model_directory, "--out", "model.onnx")
    assert succeeded and "(batch, 4, height, width)" in " ".join(output.split()), output
    blocks = re.findall(r"```python\n(.*?)```", DOCS.read_text("utf-8"), re.DOTALL)
    (example,) = [code for code in blocks if "onnxruntime" in code]
    exec(example.replace("photo.jpg", "autumn/val/images/val_0.tif"), variables := {})
    return variables["mask"]


def test_fourth_band_is_learned_through_dvc_predict_and_onnx(
    ddb, create_field_project, monkeypatch
):
    monkeypatch.setattr("ddb.engine.runtime._select_precision", lambda device: torch.float32)
    root = create_field_project("cpu", *FIELD_SETTINGS)
    run_command(root, "dvc", "repro")
    mask, accuracy = predict_first_image(ddb, root / "outputs/final")
    assert accuracy > 0.9 and read_summary(root)["r1_student"] > 85

    assert (run_documented_onnx_example(ddb, root / "outputs/final") == mask).mean() > 0.999
    metadata = onnxruntime.InferenceSession("model.onnx").get_modelmeta().custom_metadata_map
    names = [band["name"] for band in json.loads(metadata["bands"])]
    assert names == ["red", "green", "blue", "nir"]


def test_rgb_alone_cannot_separate_the_classes(ddb, create_field_project):
    root = create_field_project("cpu", *FIELD_SETTINGS, "data.bands=rgb")
    run_pipeline_in_process(root, "final")
    assert predict_first_image(ddb, root / "outputs/final")[1] < 0.65


@pytest.mark.parametrize("bands", ["auto", "[nir, red]"])
def test_every_stage_and_style_runs_on_bands(ddb, create_field_project, monkeypatch, bands):
    monkeypatch.setattr("ddb.engine.runtime._select_precision", lambda device: torch.float32)
    root = create_field_project(
        "cpu-paper",
        *QUICK_SETTINGS,
        *ALL_STAGES,
        f"data.bands={bands}",
        "data.scale.short=64",
        "~rounds.r2",
        "bridges.region.style=fda",
        "bridges.class.style=reinhard",
        "dpdb.masking.weight=1",
        "dpdb.distort_source=true",
        "diga.centroids.images=crdomix",
        "final.holdout_share=0.2",
    )
    run_pipeline_in_process(root)
    assert (root / "reports/index.html").is_file()
    models = [root / "outputs" / name for name in ("source_only", "edge")]
    succeeded, output = ddb("rank", *models, "--images", "autumn/val/images")
    assert succeeded, output
    if bands == "auto":
        mask, _ = predict_first_image(ddb, models[0])
        assert (run_documented_onnx_example(ddb, models[0]) == mask).mean() > 0.999


def test_each_target_is_predicted_in_its_own_ranges(ddb, tmp_path, monkeypatch):
    """The sources have 8 and 16 bits, and the targets have different gains."""
    monkeypatch.setattr("ddb.engine.runtime._select_precision", lambda device: torch.float32)
    gains = {"drone": 1, "summer": 1, "autumn": 0.8, "winter": 0.4}
    for seed, (name, gain) in enumerate(gains.items()):
        write_field_dataset(tmp_path / name, seed, gain)
    for path in tmp_path.glob("drone/*/images/*.tif"):
        with rasterio.open(path) as file:
            write_bands(
                path.with_suffix(".new"), (file.read().transpose(1, 2, 0) // 18).astype("u1")
            )
        path.with_suffix(".new").replace(path)
    datasets = [f"--source={name}" for name in ("drone", "summer")]
    datasets += [f"--target={name}" for name in ("autumn", "winter")]
    settings = build_set_arguments(*FIELD_SETTINGS)
    succeeded, output = ddb("init", "p", "--preset", "cpu", *datasets, *settings)
    assert succeeded, output
    run_pipeline_in_process(tmp_path / "p", "source_only")

    model, image = tmp_path / "p/outputs/source_only", "winter/val/images/val_0.tif"
    for name in ("autumn", "winter"):
        assert evaluate_model(model, name, target=name).miou > 80
    with pytest.raises(UserError, match=r"set --target .* to autumn or winter"):
        load(model)(image)
    for arguments in (
        ("predict", model, image, "--out", "predicted"),
        ("evaluate", model, "winter"),
        ("rank", model, "--images", "winter/val/images"),
    ):
        succeeded, output = ddb(*arguments)
        assert not succeeded and "--target" in output, output
        succeeded, output = ddb(*arguments, "--target", "winter")
        assert succeeded, output
    assert ddb("export", model, "--out", "model.onnx")[0]
    metadata = onnxruntime.InferenceSession("model.onnx").get_modelmeta().custom_metadata_map
    np.testing.assert_equal(
        load_preprocessor(metadata, target="winter").read_image(image),
        load(model, target="winter").preprocessor.read_image(image),
    )
