"""Large scenes are indexed, checked and prepared in windows."""

import numpy as np
import pytest
import rasterio
from PIL import Image

from ddb.core.errors import UserError
from ddb.core.image_scale import Scale
from ddb.data.prepared_dataset import PreparedDataset
from ddb.ingestion.config import DataConfig, DatasetConfig, TargetConfig
from ddb.ingestion.layouts.scanner import scan_dataset
from ddb.ingestion.prepare import DatasetWriter
from ddb.ingestion.sample_reader import SampleReader
from ddb.ingestion.scenes import windows
from tests.support.geotiffs import build_transform, draw_blocks, lower_scene_limits, write_geotiff

IMAGE = draw_blocks(150, 200)
MASK = IMAGE[..., 0] // 128
TILED = {"tiled": True, "blockxsize": 32, "blockysize": 32, "compress": "deflate"}


@pytest.fixture(autouse=True)
def use_small_scenes(monkeypatch):
    lower_scene_limits(monkeypatch)


def write_scene(root, name="a", image=IMAGE, mask=MASK, **profile):
    write_geotiff(root / f"images/{name}.tif", image, **profile)
    write_geotiff(root / f"masks/{name}.tif", mask, **profile)
    (root / "classes.csv").write_text("name,value\nland,0\nwater,1\n")
    return root


def assemble_scene(root, **config):
    """The image and the mask, from the windows of the dataset's one scene."""
    index = scan_dataset(DatasetConfig(path=str(root), **config))
    assert not index.problems and len(index.splits["train"]) > 1
    image, mask = np.zeros_like(IMAGE), np.full_like(MASK, 255)
    for entry in index.splits["train"]:
        sample = SampleReader.from_index(index)(entry)
        assert not sample.diagnostics.problems and not image[entry.image.region].any()
        image[entry.image.region], mask[entry.image.region] = sample.image, sample.mask
    return image, mask


@pytest.mark.parametrize(
    "profile", [TILED, {"compress": "lzw"}, {"bigtiff": "yes", "interleave": "band"}]
)
@pytest.mark.parametrize("max_strip_bytes", [20_000, 2**20])
def test_windows_partition_a_scene_and_its_mask(tmp_path, monkeypatch, profile, max_strip_bytes):
    monkeypatch.setattr(windows, "MAX_STRIP_BYTES", max_strip_bytes)
    image, mask = assemble_scene(write_scene(tmp_path, **profile))
    assert (image == IMAGE).all() and (mask == MASK).all()


def test_png_mosaic_is_split_only_at_a_native_scale(tmp_path):
    for directory, values in (("images", IMAGE), ("masks", MASK)):
        (tmp_path / directory).mkdir()
        Image.fromarray(values).save(tmp_path / directory / "a.png")
    (tmp_path / "classes.csv").write_text("name,value\nland,0\nwater,1\n")
    image, mask = assemble_scene(tmp_path, scale=Scale(factor=1))
    assert (image == IMAGE).all() and (mask == MASK).all()
    config = DatasetConfig(path=str(tmp_path), scale=Scale(short=64))
    assert len(scan_dataset(config).list_entries()) == 1


@pytest.mark.parametrize(("dtype", "nodata"), [(np.uint8, 0), (np.float32, np.nan)])
def test_only_windows_without_any_data_are_dropped(tmp_path, dtype, nodata):
    image = np.full(IMAGE.shape, nodata, dtype)
    image[:50, :50], image[149, 199] = IMAGE[:50, :50], 9
    write_geotiff(tmp_path / "a.tif", image, nodata=nodata)
    index = scan_dataset(DatasetConfig(path=str(tmp_path)))
    assert [entry.name for entry in index.list_entries()] == ["a_r000_c000.tif", "a_r100_c150.tif"]


def test_datasets_are_prepared_at_one_ground_sample_distance(tmp_path):
    root = tmp_path / "data"
    write_scene(root, "coarse", IMAGE[:20, :30], MASK[:20, :30], transform=build_transform(2))
    write_scene(root, "fine", transform=build_transform(0.5))
    DatasetWriter(DatasetConfig(path=str(root)), DataConfig(scale=Scale(gsd=1))).write(
        tmp_path / "out"
    )
    prepared = PreparedDataset(tmp_path / "out")
    images = prepared.open_images("train")
    assert [images[index].shape[:2] for index in range(len(images))] == [(40, 60), *[(38, 50)] * 4]
    assert prepared.manifest.scale == Scale(gsd=1)


@pytest.mark.parametrize("scene_count", [1, 5])
def test_val_split_is_whole_scenes_or_one_block(tmp_path, scene_count):
    for seed in range(scene_count):
        image = np.random.default_rng(seed).integers(1, 256, (150, 200, 3), np.uint8)
        write_scene(tmp_path, "vwxyz"[seed] * 3, image, image[..., 0] // 128)
    config = TargetConfig(path=str(tmp_path))
    splits = DatasetWriter(config, DataConfig(scale=Scale(factor=1))).dataset_index.splits
    assert splits["val"]
    if scene_count > 1:
        assert not {entry.group for entry in splits["val"]} & {e.group for e in splits["train"]}
    else:
        assert max(entry.name for entry in splits["train"]) < min(e.name for e in splits["val"])


@pytest.mark.parametrize(
    ("mask", "transform", "message"),
    [
        (MASK[:, 1:], build_transform(), "is 199x150"),
        (MASK, build_transform(origin=(500_001, 5e6)), "another geotransform"),
    ],
)
def test_mask_on_another_grid_is_refused(tmp_path, mask, transform, message):
    write_geotiff(write_scene(tmp_path) / "masks/a.tif", mask, transform=transform)
    (problem,) = scan_dataset(DatasetConfig(path=str(tmp_path))).problems
    assert message in problem and "rio warp" in problem


@pytest.mark.parametrize(
    ("side", "transform", "is_refused"),
    [
        (32, build_transform(origin=(500_000.25, 5e6)), False),  # half a pixel
        (16, build_transform(1), False),
        (32, build_transform(origin=(500_002, 5e6)), True),
        (16, build_transform(), True),  # a quarter of the image
        (32, rasterio.Affine(0.5, 0, 500_000, 0, 0.5, 5e6 - 16), True),  # south is up
    ],
)
def test_mask_of_a_tile_must_cover_the_same_ground(tmp_path, side, transform, is_refused):
    root = write_scene(tmp_path, image=IMAGE[:32, :32])
    write_geotiff(root / "masks/a.tif", MASK[:side, :side], transform=transform)
    problems = scan_dataset(DatasetConfig(path=str(root))).problems
    assert ["another geotransform" in problem for problem in problems] == [True] * is_refused


@pytest.mark.parametrize("profile", [TILED, {}])
def test_truncated_scene_is_one_problem(tmp_path, profile):
    noise = np.random.default_rng(0).integers(256, size=IMAGE.shape, dtype=np.uint8)
    path = write_geotiff(tmp_path / "a.tif", noise, **profile)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    (problem,) = scan_dataset(DatasetConfig(path=str(tmp_path))).problems
    assert f"{path} cannot be read" in problem and "truncated" in problem


@pytest.mark.parametrize(
    ("side", "block_side", "message"),
    [(200_000, 4096, "20 gigapixels"), (32_000, 32_000, "rewrite it in tiles")],
)
def test_oversized_scene_is_refused_from_its_header(tmp_path, side, block_side, message):
    blocks = {"tiled": True, "blockxsize": block_side, "blockysize": block_side, "sparse_ok": True}
    profile = {"dtype": "uint8", "transform": build_transform(), "compress": "deflate", **blocks}
    rasterio.open(tmp_path / "a.tif", "w", "GTiff", side, side, 1, **profile).close()
    with pytest.raises(UserError, match=message):
        DatasetWriter(TargetConfig(path=str(tmp_path)), DataConfig(scale=Scale(factor=1)))
