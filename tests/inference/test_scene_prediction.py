"""GeoTIFF results of `ddb predict`, and scenes that are predicted window by window."""

import json
import resource
import shutil
import signal

import numpy as np
import pytest
import rasterio
import torch
from PIL import Image
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp
from rasterio.rpc import RPC

import ddb
from ddb.cli.predict import run_predict
from ddb.core.errors import UserError
from ddb.inference import scene_input
from ddb.inference.geotiff_writer import stream_geotiff
from ddb.inference.prediction import ScenePreview
from ddb.inference.scene_reader import is_scene_file
from ddb.inference.tiling import generate_tiles
from ddb.ingestion.config import TargetConfig
from ddb.ingestion.layouts.scanner import scan_dataset
from ddb.ingestion.prepare import select_role_splits
from ddb.ingestion.scenes.georeference import Georeference
from tests.support.geotiffs import (
    build_transform,
    draw_blocks,
    lower_scene_limits,
    read_band,
    write_geotiff,
)
from tests.support.saved_models import save_random_model

IMAGE = draw_blocks(120, 140).copy()
IMAGE[:70, :70] = IMAGE[100, 100] = 0
IS_VALID = IMAGE.any(2)
OPTIONS = {"device": "cpu", "window": 96}
GCPS = [GroundControlPoint(r, c, 5e5 + c / 2, 5e6 - r / 2) for r, c in [(0, 0), (0, 9), (9, 0)]]
UNIT_TERMS = np.eye(20).tolist()
RPCS = RPC(0, 100, 45, 3e-4, UNIT_TERMS[0], UNIT_TERMS[2], 60, 60, 15, 4e-4,
           UNIT_TERMS[0], UNIT_TERMS[1], 70, 70)  # fmt: skip


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = save_random_model(tmp_path_factory.mktemp("model"))
    path = directory / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"scale": {"gsd": 0.5}}))
    return directory


@pytest.fixture(params=["whole", "windows"])
def reading_mode(request, monkeypatch):
    if request.param == "windows":
        lower_scene_limits(monkeypatch)


def predict(model, path, output_directory, overlays=True):
    run_predict(model, path, output_directory, overlays, True, OPTIONS)
    return output_directory / "masks" / f"{path.stem}.tif"


@pytest.mark.usefixtures("reading_mode")
@pytest.mark.parametrize(
    "profile",
    [
        {"transform": build_transform() @ Affine.rotation(20)},
        {"transform": None, "gcps": GCPS},
        {"transform": None, "crs": None, "rpcs": RPCS},
    ],
)
def test_mask_keeps_georeferencing_and_nodata(model, tmp_path, profile):
    path = write_geotiff(tmp_path / "a.tif", IMAGE, nodata=0, **profile)
    predict(model, path, tmp_path / "out")
    expected = ddb.load(model, **OPTIONS).predict(path, confidence=True)
    for kind, values in (("masks", expected.mask), ("confidence", 255 * expected.confidence)):
        with rasterio.open(path) as image, rasterio.open(tmp_path / f"out/{kind}/a.tif") as result:
            assert (result.crs, result.transform, result.rpcs) == (
                image.crs,
                image.transform,
                image.rpcs,
            )
            assert repr(result.gcps) == repr(image.gcps)
            assert result.block_shapes == [(256, 256)] and result.compression
            assert ((result.read_masks(1) > 0) == IS_VALID).all()
            assert np.abs(result.read(1) - values.astype(float)).max() <= 0.501
    with rasterio.open(tmp_path / "out/masks/a.tif") as result:
        assert result.nodata == 255 and result.colorinterp == (ColorInterp.palette,)
        assert result.colormap(1)[1] == (13, 128, 242, 255)
        assert result.tags(1)["CLASS_1"] == expected.classes.names[1]
    assert Image.open(tmp_path / "out/overlays/a.jpg").size == (140, 120)


@pytest.mark.parametrize(("gsd", "multiplier"), [(0.5, 1), (0.3, 1), (0.5, 13)])
@pytest.mark.filterwarnings("ignore:.*scaled to 8 bits")
def test_windows_give_the_result_of_the_whole_image(model, tmp_path, monkeypatch, gsd, multiplier):
    image = IMAGE * np.uint16(multiplier) if multiplier > 1 else IMAGE
    path = write_geotiff(tmp_path / "a.tif", image, nodata=0, transform=build_transform(gsd))
    predictor = ddb.load(model, "cpu", window=64)
    whole = predictor.predict(path, probabilities=True)
    lower_scene_limits(monkeypatch)
    windowed = predictor.predict(path, probabilities=True)
    assert is_scene_file(path) and len(np.unique(whole.mask)) > 2
    if multiplier == 1:
        assert (windowed.probabilities == whole.probabilities).all()
        assert (windowed.overlay() == whole.overlay()).all()
        assert (predictor(tmp_path)["a.tif"] == whole.mask).all()
    else:  # the range is estimated from a sample, but is the same in all windows
        levels = np.unique(
            np.stack([image[IS_VALID], windowed.image[IS_VALID]]).reshape(2, -1), axis=1
        )
        assert len(set(levels[0])) == levels.shape[1]


def test_input_is_resampled_to_the_models_gsd(model, tmp_path):
    image, predictor = draw_blocks(64, 64), ddb.load(model, "cpu")
    path = write_geotiff(tmp_path / "a.tif", image, transform=build_transform(1))
    assert (predictor(path) == ddb.load(model, "cpu", resize=2)(image)).all()
    with pytest.warns(UserWarning, match="taken to have a ground sample distance of 0.5 m"):
        mask = predictor(torch.from_numpy(image.copy()).permute(2, 0, 1))
    assert (mask == ddb.load(model, "cpu", resize=1)(image)).all()
    Image.fromarray(image).save(tmp_path / "b.png")
    with pytest.raises(UserError, match=r"b\.png has no georeferencing.*--resize"):
        predictor(tmp_path / "b.png")


@pytest.mark.usefixtures("reading_mode")
def test_predicted_mask_is_an_uncorrected_label_until_it_is_edited(model, tmp_path):
    path = write_geotiff(tmp_path / "images/a.tif", IMAGE, nodata=0)
    mask_path, config = (
        predict(model, path, tmp_path),
        TargetConfig(path=str(tmp_path), val_share=0),
    )
    result = ddb.evaluate_model(ddb.load(model, **OPTIONS), tmp_path)
    assert result.miou == 100 and any("not corrected" in note for note in result.notes)
    assert not select_role_splits(scan_dataset(config), config).list_labeled("train")
    predict(model, path, tmp_path)
    with rasterio.open(mask_path, "r+") as file:
        file.write(np.ones((1, 120, 140), np.uint8))
    predict(model, path, tmp_path)
    assert (read_band(mask_path) == 1).all()
    assert select_role_splits(scan_dataset(config), config).list_labeled("train")


@pytest.mark.usefixtures("reading_mode")
def test_foreign_file_is_kept_and_stale_png_is_removed(model, tmp_path):
    path, output_directory = tmp_path / "a.tif", tmp_path / "out"
    Image.fromarray(IMAGE).save(path)
    run_predict(model, path, output_directory, False, False, OPTIONS | {"resize": 1})
    assert (output_directory / "masks/a.png").exists()
    mask_path = predict(model, write_geotiff(path, IMAGE), output_directory)
    assert list(mask_path.parent.iterdir()) == [mask_path]
    shutil.copy(path, output_directory / "masks/b.tif")
    with pytest.raises(UserError, match=r"b\.tif is not an earlier prediction"):
        predict(model, path, output_directory)


def test_damaged_scene_leaves_the_earlier_result(model, tmp_path, monkeypatch):
    lower_scene_limits(monkeypatch)
    monkeypatch.setattr(scene_input, "MAX_OVERLAY_PIXELS", 1000)
    path = write_geotiff(tmp_path / "a.tif", IMAGE)
    mask_path = predict(model, path, tmp_path / "out")
    assert Image.open(tmp_path / "out/overlays/a.jpg").size == (28, 24)
    content = mask_path.read_bytes()
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(UserError, match=r"1 problem.*\n.*truncated"):
        predict(model, path, tmp_path / "out")
    assert mask_path.read_bytes() == content and list(mask_path.parent.iterdir()) == [mask_path]


def test_failed_flush_is_an_error(tmp_path):
    noise = np.random.default_rng(0).integers(255, size=(200, 200), dtype=np.uint8)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
        with (
            pytest.raises(OSError),
            stream_geotiff(tmp_path / "a", (200, 200), None, None) as write,
        ):
            write(np.s_[0:200, 0:200], noise)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_preview_holds_every_nth_pixel():
    rng = np.random.default_rng(0)
    for _ in range(30):
        size = tuple(rng.integers(1, 90, 2).tolist())
        image = rng.integers(256, size=(*size, 3), dtype=np.uint8)
        preview = ScenePreview(size, int(rng.integers(1, 500)))
        for tile in generate_tiles(*size, int(rng.integers(8, 40))):
            preview.add_region(tile.output_region, image[tile.output_region])
        assert (preview.image == image[:: preview.stride, :: preview.stride]).all()


def test_streamed_file_holds_the_values_of_all_regions(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(5):
        size = tuple(rng.integers(1, 900, 2).tolist())
        values = rng.integers(255, size=size, dtype=np.uint8)
        georeference = Georeference(transform=build_transform())
        with stream_geotiff(tmp_path / "a.tif", size, georeference, None) as write:
            for tile in generate_tiles(*size, int(rng.integers(60, 500))):
                write(tile.output_region, values[tile.output_region])
        assert (read_band(tmp_path / "a.tif") == values).all()
