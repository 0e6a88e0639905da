"""A model with bands, as an ONNX file and as a served MLflow model."""

import io
import sys

import numpy as np
import pytest
from PIL import Image

import ddb
from ddb.core.classes import IGNORE_INDEX
from ddb.core.image_scale import Scale
from ddb.core.intensity import Band
from ddb.inference.onnx_export import convert_to_onnx, measure_onnx_agreement, save_onnx
from ddb.models.band_stem import list_band_parameters
from ddb.models.serialization import ModelBundle, ModelMetadata, save_model
from tests.support.bands import CLASS_NAMES, build_normalization, write_field_dataset
from tests.support.saved_models import build_classes
from tests.support.training import FROZEN, TINY

pytestmark = pytest.mark.slow


def build_band_model(model, band_count):
    bands = [Band(index=i + 1, black=0, white=5000, mean=0.4, std=0.2) for i in range(band_count)]
    metadata = ModelMetadata(
        model=model,
        classes=build_classes(CLASS_NAMES),
        normalisation=build_normalization(band_count, has_rgb=False),
        scale=Scale(short=64),
        bands=bands,
        bit_depth=16,
        band_selection="auto",
        file_band_count=band_count,
    )
    network = metadata.build_network().eval()
    for parameter in list_band_parameters(network.encoder):
        parameter.data.normal_(std=0.2)
    return ModelBundle(network, metadata)


@pytest.mark.parametrize(("config", "band_count"), [(TINY, 13), (FROZEN, 20)])
def test_export_with_many_bands_agrees_with_torch(config, band_count, tmp_path):
    model = build_band_model(config, band_count)
    save_onnx(convert_to_onnx(model), tmp_path / "model.onnx")
    assert measure_onnx_agreement(model, tmp_path / "model.onnx") >= 0.999


def test_int8_with_many_bands_is_close_to_float32(tmp_path):
    save_model(build_band_model(FROZEN, 20), tmp_path / "model")
    image = np.random.default_rng(0).integers(5000, size=(64, 80, 20), dtype=np.uint16)
    expected, actual = (
        ddb.load(tmp_path / "model", "cpu", precision=name)(image, probabilities=True)
        for name in ("fp32", "int8")
    )
    assert 0 < np.abs(actual - expected).max() < 0.05 * np.ptp(expected)


def test_served_model_takes_multiband_tiff(tmp_path, monkeypatch):
    from mlflow import pyfunc

    from ddb.tracking.model_packaging import save_package

    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow adds the package's code
    save_model(build_band_model(TINY, 4), tmp_path / "model")
    save_package(tmp_path / "model", CLASS_NAMES, tmp_path / "package")
    write_field_dataset(tmp_path, seed=0, counts=(0, 1), nodata_rows=5)
    path = tmp_path / "val/images/val_0.tif"
    response = pyfunc.load_model(tmp_path / "package").predict({"image": [path.read_bytes()]})
    mask = np.asarray(Image.open(io.BytesIO(response["mask"][0])))
    assert np.array_equal(mask, ddb.load(tmp_path / "model")(path))
    assert (mask[:5] == IGNORE_INDEX).all() and (mask[5:] < len(CLASS_NAMES)).all()
