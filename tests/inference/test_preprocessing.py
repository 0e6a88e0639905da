"""Every way to run a model gives it the same input."""

import json
import shutil
import warnings
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

import ddb as package
from ddb import load
from ddb.core.errors import UserError
from tests.support.inference import copy_model, read_array, sample_scene, write_every_image_type
from tests.support.sample_datasets import STREET
from tests.support.saved_models import save_random_model

SCENE = sample_scene(np.random.default_rng(0))


@pytest.fixture(scope="module")
def model_8_bit(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("models") / "8_bit")


@pytest.fixture(scope="module")
def model_12_bit(model_8_bit):
    return copy_model(model_8_bit, model_8_bit.with_name("12_bit"), white=4095)


@pytest.fixture(scope="module")
def predictor_12_bit(model_12_bit):
    return load(model_12_bit)


def write_class_table(directory):
    rows = "".join(f"{name},{index}\n" for index, name in enumerate(STREET))
    Path(directory, "classes.csv").write_text("name,value\n" + rows)


@pytest.mark.parametrize(
    ("seed", "fields", "options"),
    [(0, {"black": -200, "white": 4095}, []), (1, {}, ["--window", "96", "--flip"])],
)
def test_evaluate_scores_predicted_masks_at_100_for_every_image_type(
    ddb, model_8_bit, tmp_path, seed, fields, options
):
    model = copy_model(model_8_bit, tmp_path / "model", **fields)
    paths = write_every_image_type(tmp_path / "data/images", seed)
    succeeded, output = ddb("predict", model, "data/images", "--out", "out", *options)
    assert succeeded, output
    shutil.copytree("out/masks", "data/masks")
    write_class_table("data")
    succeeded, output = ddb("evaluate", model, "data", "--json", "scores.json", *options)
    assert succeeded, output
    scores = json.loads(Path("scores.json").read_text())
    assert (scores["miou"], scores["images"]) == (100, len(paths))
    # The score depends on the preprocessing.
    other_range = ["--intensity-range", "0", "500"]
    assert ddb("evaluate", model, "data", "--json", "scores.json", *options, *other_range)[0]
    assert json.loads(Path("scores.json").read_text())["miou"] < 95


def test_evaluate_uses_sliding_windows_and_the_mask_scale_as_given(ddb, model_8_bit, tmp_path):
    Path("data/images").mkdir(parents=True)
    Image.fromarray((255 * SCENE).astype(np.uint8)).save("data/images/a.png")
    assert ddb("predict", model_8_bit, "data/images", "--out", "data", "--window", "64")[0]
    write_class_table("data")
    options = ["--window", "64", "--mask-scale", "0.5", "--json", "scores.json"]
    assert "mIoU 100.0" in ddb("evaluate", model_8_bit, "data", *options)[1]
    assert np.sum(json.loads(Path("scores.json").read_text())["confusion"]) == 20 * 28
    assert "mIoU 100.0" not in ddb("evaluate", model_8_bit, "data")[1]
    assert "only one" in ddb("evaluate", model_8_bit, "data", "--short", "32", "--resize", "1")[1]


@pytest.mark.parametrize("dtype", ["uint16", "int16", "int32", "float32", "float64"])
def test_arrays_pillow_images_and_files_use_the_models_range(predictor_12_bit, tmp_path, dtype):
    values = (1000 * SCENE[..., 0]).astype(dtype)
    tifffile.imwrite(path := tmp_path / "a.tif", values)
    expected = np.dstack([np.rint(values.astype(float) * 255 / 4095)] * 3)
    model_inputs = [path, values, np.dstack([values] * 2), np.dstack([values] * 3)]
    if dtype != "float64":  # which Pillow does not open
        model_inputs.append(Image.open(path))
    for model_input in model_inputs:
        assert np.array_equal(predictor_12_bit.predict(model_input).image, expected)


@pytest.mark.parametrize("suffix", [".tif", ".png"])
def test_16_bit_rgb_pillow_image_gets_the_mask_of_its_file(predictor_12_bit, tmp_path, suffix):
    values = (4095 * SCENE).astype(np.uint16)
    cv2.imwrite(path := tmp_path / f"a{suffix}", values[..., ::-1])
    with Image.open(path) as image:
        assert np.array_equal(predictor_12_bit(image), predictor_12_bit(values))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ((65535 * SCENE).astype(np.uint16), r"would clip \d+% of them"),
        ((1000 * SCENE - 2000).astype(np.int16), "would clip 100% of them"),
        (SCENE, "would flatten them to 1 gray level"),
    ],
)
def test_image_far_outside_the_range_is_an_error(predictor_12_bit, values, message):
    with pytest.raises(UserError, match=f"range 0 to 4095 {message}.*--intensity-range"):
        predictor_12_bit(values)


def test_evaluate_does_not_validate_images_against_dataset_intensity_range(ddb, model_12_bit):
    Path("data/images").mkdir(parents=True)
    for name, white in {"a": 4095, "b": 200, "dim": 200}.items():
        cv2.imwrite(f"data/images/{name}.png", (white * SCENE).astype(np.uint16))
    assert ddb("predict", model_12_bit, "data/images", "--out", "data")[0]
    succeeded, output = ddb("evaluate", model_12_bit, "data")  # legend.csv is its class table
    assert succeeded and "mIoU 100.0" in output and "fewer than 16 gray levels" in output


def test_minor_information_loss_warns_and_empty_frame_is_accepted(predictor_12_bit):
    with pytest.warns(UserWarning, match="were clipped"):
        predictor_12_bit((5500 * SCENE).astype(np.uint16))
    with pytest.warns(UserWarning, match="fewer than 16 gray levels"):
        predictor_12_bit((200 * SCENE).astype(np.uint16))
    with pytest.warns(UserWarning, match="fewer than 16 gray levels"):
        predictor_12_bit(np.random.default_rng(0).integers(100, 120, (40, 56), np.uint16))


def test_every_command_reports_out_of_range_image_and_accepts_range_override(
    ddb, model_12_bit, predictor_12_bit
):
    Path("data/images").mkdir(parents=True)
    values = (255 * SCENE).astype(np.uint8)
    cv2.imwrite("data/images/bright.png", 257 * values[..., ::-1].astype(np.uint16))
    Image.fromarray(values).save("data/images/usual.png")
    predict = ["predict", model_12_bit, "data/images", "--out", "data"]
    range_arguments = ["--intensity-range", "0", "65535"]
    succeeded, output = ddb(*predict)
    assert not succeeded and "Wrote 1 masks" in output and "bright.png holds values" in output
    assert ddb(*predict, *range_arguments)[0]
    assert np.array_equal(read_array("data/masks/bright.png"), predictor_12_bit(values))
    write_class_table("data")
    for command in (
        ["evaluate", model_12_bit, "data"],
        ["rank", model_12_bit, "--images", "data/images"],
    ):
        succeeded, output = ddb(*command)
        assert not succeeded and "bright.png holds values" in output
        assert ddb(*command, *range_arguments)[0]
    assert "black must be less than white" in ddb(*predict, "--intensity-range", "5", "-5")[1]


def test_predict_prints_the_bands_and_the_scaling_for_a_model_without_a_range(ddb, model_8_bit):
    values = (4095 * np.dstack([SCENE, SCENE[..., 0]])).astype(np.uint16)
    tifffile.imwrite("a.tif", values, photometric="rgb", extrasamples=["unspecified"])
    succeeded, output = ddb("predict", model_8_bit, "a.tif", "--out", "out")
    assert succeeded and "band" in output and "trained on 8-bit images" in output
    expected = load(model_8_bit)(np.rint(values[..., :3] / 4095 * 255).astype(np.uint8))
    assert np.array_equal(read_array("out/masks/a.png"), expected)


def test_each_unreadable_file_warns_and_the_filters_are_unchanged(
    predictor_12_bit, tmp_path, monkeypatch
):
    monkeypatch.setattr("torch.get_num_threads", lambda: 4)
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    for index in range(10):
        Image.fromarray((255 * SCENE).astype(np.uint8)).save(path := tmp_path / f"{index}.png")
        (tmp_path / f"{index}_truncated.png").write_bytes(path.read_bytes()[:500])
    open_image, observed_filters = Image.open, []

    def record_filters_and_open(file):
        observed_filters.append(list(warnings.filters))  # which every other thread shares
        return open_image(file)

    monkeypatch.setattr(Image, "open", record_filters_and_open)
    with warnings.catch_warnings(record=True, action="always") as caught:
        filters = list(warnings.filters)
        masks = predictor_12_bit(tmp_path)
        assert all(observed == filters for observed in [*observed_filters, warnings.filters])
    assert len(masks) == sum("cannot be read" in str(warning.message) for warning in caught) == 10


def test_load_dataset_is_exported(tmp_path):
    Image.fromarray(values := (255 * SCENE).astype(np.uint8)).save(tmp_path / "a.png")
    (sample,) = package.load_dataset(tmp_path)
    assert sample.mask is None and np.array_equal(sample.image, values)
