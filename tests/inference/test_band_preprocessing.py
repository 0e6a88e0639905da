"""Inference maps files and arrays with any bands exactly as training does."""

import json

import numpy as np
import pytest
import rasterio
from PIL import Image

import ddb
from ddb.core.errors import UserError
from ddb.inference.preprocessing import Preprocessor
from ddb.ingestion.decoding.image_decoder import PixelData
from tests.support.band_datasets import HALVES, SIDE, sample_bands, write_bands

BGRN = ("blue", "green", "red", "nir")
VALUES = sample_bands(4, "u2") * np.array([3, 5, 7, 20], "u2")


def build_preprocessor(root, options=None, **keys):
    """From the ONNX metadata of a model that was trained on the dataset at `root`."""
    intensity = ddb.load_dataset(root, **keys).dataset_index.intensity
    fields = {**intensity.dump_intensity(), "scale": {"short": SIDE}}
    metadata = {key: json.dumps(value) for key, value in fields.items()}
    return Preprocessor.from_onnx_metadata(metadata, window=1024, **(options or {}))


@pytest.fixture
def path(tmp_path):
    return write_bands(tmp_path / "train/image.tif", VALUES, BGRN)


def test_files_and_arrays_give_the_training_image(tmp_path, path):
    preprocessor, expected = build_preprocessor(path.parent), ddb.load_dataset(path.parent)[0].image
    reordered = write_bands(tmp_path / "a.tif", VALUES[..., ::-1], BGRN[::-1])
    unnamed = write_bands(tmp_path / "b.tif", VALUES)
    extended = write_bands(tmp_path / "c.tif", np.dstack([VALUES[..., 0], VALUES]), ("uv", *BGRN))
    for source in (path, str(path), VALUES, VALUES.astype("f4"), reordered, unnamed, extended):
        assert np.array_equal(preprocessor.decode_image(source).image, expected)


def test_array_has_the_bands_of_the_files_or_of_the_model(path):
    preprocessor = build_preprocessor(path.parent, bands=["nir", "red"])
    expected = preprocessor.decode_image(path).image
    for array in (VALUES, VALUES[..., [3, 2]]):
        assert np.array_equal(preprocessor.decode_image(array).image, expected)
    for array in (VALUES[..., :3], np.moveaxis(VALUES, 2, 0)):
        with pytest.raises(UserError, match=r"give \(H, W, 2\) or \(H, W, 4\), for .* 4 \(nir\)"):
            preprocessor.decode_image(array)


def test_option_assigns_the_bands_of_another_sensor(tmp_path, path):
    expected = build_preprocessor(path.parent).decode_image(path).image
    values = np.dstack([VALUES[..., ::-1], VALUES])[..., :5]
    preprocessor = build_preprocessor(path.parent, {"bands": "2,3,4,1"})
    for source in (values, write_bands(tmp_path / "other.tif", values)):
        assert np.array_equal(preprocessor.decode_image(source).image, expected)
    with pytest.raises(UserError, match="the model has 4 channels"):
        build_preprocessor(path.parent, {"bands": [1]}).decode_image(path)


def test_input_with_other_bands_is_rejected(tmp_path, path):
    opaque = np.dstack([sample_bands(3), np.full((SIDE, SIDE), 255, "u1")])
    Image.fromarray(opaque).save(tmp_path / "photo.png")
    sources = [
        tmp_path / "photo.png",
        Image.fromarray(opaque[..., :3]),
        write_bands(tmp_path / "orthomosaic.tif", opaque),
        write_bands(tmp_path / "six.tif", sample_bands(6, "u2")),
        write_bands(tmp_path / "swir.tif", VALUES, (*BGRN[:3], "swir")),
    ]
    preprocessor = build_preprocessor(path.parent)
    for source in sources:
        with pytest.raises(UserError, match=r"has \d band.* the model uses the bands 3 \(red\)"):
            preprocessor.decode_image(source)


def test_rgb_model_takes_declared_colors_and_guesses_only_under_rgb(tmp_path, path):
    write_bands(tmp_path / "photos/image.tif", sample_bands(3))
    unnamed = write_bands(tmp_path / "six.tif", sample_bands(6))
    preprocessor = build_preprocessor(tmp_path / "photos")
    assert "bands in use: 3, 2, 1 of 4" in preprocessor.decode_image(path).notes
    with pytest.raises(UserError, match=r"has 6 band.* the model uses RGB or grayscale"):
        preprocessor.decode_image(unnamed)
    decoded = build_preprocessor(tmp_path / "photos", bands="rgb").decode_image(unnamed)
    assert decoded.notes == ("bands in use: 1, 2, 3 of 6",)


def test_band_on_another_scale_is_named(path):
    values = VALUES + np.array([0, 0, 0, 30_000], "u2")
    with pytest.raises(UserError, match=r"intensity range .* of band 4 \(nir\) would clip"):
        build_preprocessor(path.parent).decode_image(values)
    preprocessor = build_preprocessor(path.parent, {"intensity_range": (0, 65535)})
    assert np.array_equal(preprocessor.decode_image(values).image, values[..., [2, 1, 0, 3]])


def test_window_clips_without_a_note(tmp_path):
    values = np.full((SIDE, SIDE, 1), -1000, "i2")
    values[0, :2, 0] = [-60, 2000]
    path = write_bands(tmp_path / "slice.tif", values)
    decoded = build_preprocessor(tmp_path, intensity_window=(-160, 240)).decode_image(path)
    assert (decoded.image[0, :3, 0].tolist(), decoded.notes) == ([16384, 65535, 0], ())


def test_exported_network_gets_all_bands_and_nodata_has_no_prediction(tmp_path):
    values = np.full((SIDE, SIDE, 4), 30_080, "u2")
    values[..., 3] += 40 * HALVES  # less than one 8-bit level
    values[:5] = 0
    path = write_bands(tmp_path / "image.tif", values, nodata=0)
    preprocessor = build_preprocessor(tmp_path, {"resize": 0.5}, intensity_window=(0, 65535))

    def compute_logits(batch):
        assert (batch.shape, batch.dtype) == ((1, 4, SIDE // 2, SIDE // 2), np.float32)
        difference = batch[:, 3:] - batch[:, :1] - 20 / 65535
        return np.concatenate([-difference, difference], 1)

    with rasterio.open(path) as dataset:
        masked_array = dataset.read(masked=True).transpose(1, 2, 0)
    for source in (path, masked_array):
        mask = preprocessor.predict_mask(source, compute_logits)
        assert (mask[:5] == 255).all() and np.array_equal(mask[7:], HALVES[7:])


def test_converter_maps_every_window_like_its_sample(tmp_path):
    write_bands(tmp_path / "image.tif", sample_bands(3))
    scene = VALUES[..., :3] + 2000
    scene[:8] = 2100  # open water
    convert, _ = build_preprocessor(tmp_path).build_converter(PixelData(scene, None, None, 1), "a")
    whole, window = (convert(PixelData(part, None, None, 1))[0] for part in (scene, scene[:8]))
    assert np.array_equal(window, whole[:8])


def test_option_rgb_takes_the_first_three_undeclared_bands(tmp_path):
    write_bands(tmp_path / "train/photo.tif", sample_bands(3))
    path = write_bands(tmp_path / "a.tif", sample_bands(5), photometric="minisblack")
    decoded = build_preprocessor(tmp_path / "train", {"bands": "rgb"}).decode_image(path)
    np.testing.assert_equal(decoded.image, sample_bands(5)[..., :3])


def test_image_that_the_window_blanks_gets_a_note(tmp_path):
    write_bands(tmp_path / "a.tif", sample_bands(1, "i2"))
    preprocessor = build_preprocessor(tmp_path, intensity_window=(-160, 240))
    (note,) = preprocessor.decode_image(sample_bands(1, "u2") + 32768).notes
    assert note.startswith("blank in the intensity window -160 to 240")
