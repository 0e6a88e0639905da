"""GeoJSON polygons as labels, down to single pixels."""

import numpy as np
import pytest
from PIL import Image
from rasterio import Affine, features, warp

from ddb.core.errors import UserError
from ddb.ingestion.config import DatasetConfig
from ddb.ingestion.diagnostics import raise_for_problems
from ddb.ingestion.layouts.scanner import scan_dataset
from tests.support.geotiffs import (
    UTM,
    build_feature,
    build_ring,
    build_transform,
    draw_blocks,
    lower_scene_limits,
    write_geojson,
    write_geotiff,
)

IMAGE = draw_blocks(20, 30)
SQUARE = build_ring(2, 3, 6, 7)


def scan(root, **config):
    index = scan_dataset(DatasetConfig(path=str(root), **config))
    raise_for_problems(index.problems, root)
    return index


def rasterize_all(index):
    return {e.name: e.mask and e.mask.rasterize(e.image) for e in index.list_entries()}


def test_holes_multipolygons_and_overlaps(tmp_path):
    write_geotiff(tmp_path / "a.tif", IMAGE)
    pixels = [[[[x, y, 120.0] for x, y in build_ring(19, c, 20, c + 1)]] for c in (0, 29)]
    cars = build_feature(Class="car") | {
        "geometry": {"type": "MultiPolygon", "coordinates": pixels}
    }
    lake = build_feature(build_ring(-5, 0, 10, 10), build_ring(7, 7, 9, 9), Class="lake")
    deleted = build_feature(Class=None) | {"geometry": None}
    void = build_feature(build_ring(0, 20, 1, 22), Class="ignore")
    write_geojson(
        tmp_path / "a.geojson", [build_feature(SQUARE, Class="car"), lake, cars, deleted, void]
    )
    expected = np.zeros((20, 30), np.uint8)
    expected[:10, :10], expected[7:9, 7:9], expected[0, 20:22] = 2, 0, 255
    expected[2:6, 3:7] = expected[19, [0, 29]] = 1
    index = scan(tmp_path)
    assert index.layout == "geojson" and index.table.classes.names == ["background", "car", "lake"]
    assert (rasterize_all(index)["a.tif"] == expected).all()


@pytest.mark.parametrize(
    ("crs", "name"),
    [
        ("EPSG:4326", None),
        ("EPSG:4326", "urn:ogc:def:crs:OGC:1.3:CRS84"),
        ("EPSG:4326", "urn:ogc:def:crs:EPSG::4326"),
        ("EPSG:3857", "EPSG:3857"),
        (UTM, None),
    ],
)
def test_gdal_polygons_of_a_random_mask_give_that_mask(tmp_path, monkeypatch, crs, name):
    lower_scene_limits(monkeypatch)
    transform = build_transform() @ Affine.rotation(25)
    expected = draw_blocks(120, 110)[..., 0] // 86
    expected[tuple(np.random.default_rng(0).integers(110, size=(2, 30)))] = 2
    write_geotiff(tmp_path / "images/a.tif", draw_blocks(120, 110), transform=transform)
    polygons = [
        build_feature(*warp.transform_geom(UTM, crs, shape)["coordinates"], DN=value)
        for shape, value in features.shapes(expected, expected > 0, transform=transform)
    ]
    write_geojson(tmp_path / "labels.geojson", polygons, name)
    entries, actual = scan(tmp_path).list_entries(), np.zeros_like(expected)
    for entry in entries:
        actual[entry.image.region] = entry.mask.rasterize(entry.image)
    assert len(entries) == 4 and (actual == expected).all()


def test_shared_layers_label_the_tiles_within_their_extent(tmp_path):
    for column, name in enumerate(["train/a", "train/b", "val/c", "train/d"]):
        transform = build_transform() @ Affine.translation(30 * column, 0)
        write_geotiff(tmp_path / f"{name}.tif", IMAGE, transform=transform)
    roofs = [build_feature(SQUARE, id=1), build_feature(build_ring(0, 60, 1, 62), id=2)]
    write_geojson(tmp_path / "roofs.geojson", roofs)
    write_geojson(tmp_path / "trees.geojson", [build_feature(build_ring(9, 9, 10, 10))])
    write_geojson(tmp_path / "aoi.geojson", [build_feature(build_ring(0, 0, 20, 120))])
    index = scan(tmp_path)
    masks = rasterize_all(index)
    assert index.table.classes.names == ["background", "roofs", "trees"]
    assert [entry.name for entry in index.splits["val"]] == ["val/c.tif"]
    assert masks.pop("train/d.tif") is None
    assert {name: np.bincount(mask.ravel()).tolist() for name, mask in masks.items()} == {
        "train/a.tif": [583, 16, 1],
        "train/b.tif": [600],
        "val/c.tif": [598, 2],
    }


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("RGB_x_{}", "object"), ("RGB_x_{}_labels", "object"), ("buildings_x_{}", "buildings")],
)
def test_file_named_after_a_scene_labels_no_other_date(tmp_path, pattern, expected):
    for year, polygons in ((2020, []), (2024, [build_feature(SQUARE)])):
        write_geotiff(tmp_path / f"images/RGB_x_{year}.tif", IMAGE)
        write_geojson(tmp_path / f"labels/{pattern.format(year)}.geojson", polygons)
    index = scan(tmp_path)
    assert index.table.classes.names == ["background", expected]
    assert [mask.sum() for mask in rasterize_all(index).values()] == [0, 16]


def test_class_table_names_numbers_and_leaves_the_rest_unlabeled(tmp_path):
    write_geotiff(tmp_path / "a.tif", IMAGE)
    polygons = [build_feature(SQUARE, art=7), build_feature(build_ring(0, 0, 1, 1), art=3)]
    write_geojson(tmp_path / "a.geojson", polygons)
    with pytest.raises(UserError, match="art could hold the classes"):
        scan(tmp_path)
    (tmp_path / "classes.csv").write_text("name,value\nforest,7\nwater,3\n")
    mask = rasterize_all(scan(tmp_path, class_property="art"))["a.tif"]
    assert (mask[2, 3], mask[0, 0], mask[19, 29]) == (0, 1, 255)
    with pytest.raises(UserError, match="has the class '3'"):
        scan(tmp_path, class_property="art", classes={"7": "forest"})


@pytest.mark.parametrize(
    ("polygons", "crs", "message"),
    [
        ([build_feature(SQUARE)], "EPSG:32634", "no polygon of .* lies on"),
        ([build_feature(SQUARE)], "crs.wkt", "its `crs` has no name"),
        ([build_feature(SQUARE)], "EPSG:999999", "not valid GeoJSON"),
        ([build_feature([[0, float("nan")]] * 4)], UTM, "must be finite"),
        ([build_feature([[0]] * 4)], UTM, "needs 2 coordinates"),
        ([build_feature(SQUARE, label=None)], UTM, "property 'label' is None"),
        ([build_feature() | {"geometry": {"type": "LineString"}}], UTM, "buffer it"),
        ([[]], UTM, "not valid GeoJSON"),
    ],
)
def test_invalid_file_is_refused(tmp_path, polygons, crs, message):
    write_geotiff(tmp_path / "a.tif", IMAGE)
    write_geojson(tmp_path / "a.geojson", polygons, crs)
    with pytest.raises(UserError, match=message):
        scan(tmp_path)


def test_backup_and_missing_georeferencing_are_refused(tmp_path):
    write_geotiff(tmp_path / "a.tif", IMAGE)
    for name in ("labels", "labels_old"):
        write_geojson(tmp_path / f"{name}.geojson", [build_feature(SQUARE, label="roof")])
    with pytest.raises(UserError, match=r"labels\.geojson, .*labels_old\.geojson hold the same"):
        scan(tmp_path)
    Image.fromarray(IMAGE).save(tmp_path / "a.tif")
    with pytest.raises(UserError, match="has no geotransform"):
        scan(tmp_path, layout="geojson")


def test_files_of_a_survey_are_not_labels(tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "photo.jpg")
    plan = write_geojson(tmp_path / "flight.geojson", [build_feature(SQUARE)])
    assert scan(tmp_path).layout == "images"
    plan.rename(tmp_path / "boundary.geojson")
    write_geotiff(tmp_path / "mosaic.tif", IMAGE)
    camera = build_feature() | {"geometry": {"type": "Point", "coordinates": [15, 45]}}
    write_geojson(tmp_path / "shots.geojson", [camera], crs=None)
    index = scan(tmp_path)
    assert (index.layout, len(index.list_entries()), index.table) == ("images", 2, None)


def test_labels_that_are_named_like_an_outline(tmp_path):
    write_geotiff(tmp_path / "a.tif", IMAGE)
    write_geojson(tmp_path / "building_footprint.geojson", [build_feature(SQUARE)])
    flood = build_feature(build_ring(9, 9, 10, 11), Class="water")
    write_geojson(tmp_path / "flood_extent.geojson", [flood])
    assert np.bincount(rasterize_all(scan(tmp_path))["a.tif"].ravel()).tolist() == [582, 16, 2]


def test_file_with_too_many_values_is_refused_before_it_is_parsed(tmp_path):
    write_geotiff(tmp_path / "a.tif", IMAGE)
    (tmp_path / "a.geojson").write_bytes(b"[1,1]," * 4_000_001)
    with pytest.raises(UserError, match="over 8,000,000 values"):
        scan(tmp_path)
