"""A model whose targets have different bands or ranges maps an image as its own target did."""

import json

import numpy as np
import pytest

import ddb
from ddb.core.errors import UserError
from ddb.core.paths import ProjectPaths
from ddb.data.catalog import build_catalog
from ddb.inference.preprocessing import Preprocessor
from ddb.ingestion.config import TargetConfig
from tests.support.band_datasets import (
    SIDE,
    prepare_band_dataset,
    sample_bands,
    write_band_dataset,
    write_bands,
)

VALUES = sample_bands(5, "u2") * np.uint16(10)


def build_metadata(root, targets):
    """ONNX metadata, and the prepared image of each target. `targets` holds (values, bands)."""
    paths, images = ProjectPaths(root, root), {}
    source = write_band_dataset(root / "source", [targets["a"][0]])
    prepare_band_dataset(source, paths.prepared / "sources/source", bands=targets["a"][1])
    for name, (values, bands) in targets.items():
        write_bands(root / name / "0.tif", values)
        directory = paths.prepared / "targets" / name
        dataset = prepare_band_dataset(root / name, directory, schema=TargetConfig, bands=bands)
        images[name] = dataset.open_images("train")[0]
    fields = json.loads(
        build_catalog(paths, ["source"], targets, {}, {}).dump_source_catalog(paths)
    )
    return {key: json.dumps(value) for key, value in fields.items()}, images


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((VALUES, "auto"), (VALUES // 2 + 100, "auto")),
        ((VALUES[..., :1], "auto"), (VALUES[..., :1] // 2, "auto")),
        ((sample_bands(3), "auto"), (VALUES[..., :3], "auto")),
        ((sample_bands(5), [1, 2, 3, 5]), (sample_bands(5), [3, 2, 1, 5])),
    ],
    ids=["band ranges", "gray range", "bit depth", "band order"],
)
def test_option_target_gives_the_training_image(tmp_path, first, second):
    metadata, images = build_metadata(tmp_path, {"a": first, "b": second})
    for name, expected in images.items():
        preprocessor = Preprocessor.from_onnx_metadata(metadata, window=1024, target=name)
        decoded = preprocessor.decode_image(tmp_path / name / "0.tif")
        np.testing.assert_equal(decoded.image, expected)
    with pytest.raises(UserError, match=r"set --target .* to a or b"):
        ddb.load_preprocessor(metadata).read_image(tmp_path / "b/0.tif")
    with pytest.raises(UserError, match="the model's targets are a, b"):
        Preprocessor.from_onnx_metadata(metadata, window=1024, target="c")


def test_array_of_the_selected_bands_is_ambiguous_too(tmp_path):
    metadata, _ = build_metadata(tmp_path, {"a": (VALUES, [2, 4]), "b": (VALUES // 2, [2, 4])})
    with pytest.raises(UserError, match="set --target"):
        ddb.load_preprocessor(metadata).read_image(VALUES[..., [1, 3]])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (VALUES, VALUES + 20),
        (sample_bands(5), sample_bands(5) // 2),
        (sample_bands(3), VALUES[..., :3]),
    ],
    ids=["similar ranges", "8-bit", "8-bit input"],
)
def test_unambiguous_image_needs_no_target(tmp_path, first, second):
    metadata, images = build_metadata(tmp_path, {"a": (first, "auto"), "b": (second, "auto")})
    image = ddb.load_preprocessor(metadata).read_image(tmp_path / "a/0.tif")
    assert image.shape[:2] == (SIDE, SIDE)
    np.testing.assert_equal(image, images["a"])
