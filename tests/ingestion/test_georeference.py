"""Scale rules, ground sample distances and sidecar files."""

import math

import numpy as np
import pytest
import rasterio.shutil
from PIL import Image
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS

from ddb.core.base_config import validate_config
from ddb.core.errors import UserError
from ddb.core.image_scale import Scale
from ddb.ingestion.scenes.georeference import read_georeference
from ddb.ingestion.scenes.resolution import compute_resize_factor, read_gsd, select_inference_factor
from tests.support.geotiffs import UTM, build_transform, write_geotiff

PIXELS = np.zeros((8, 8), np.uint8)
MERCATOR_60N = 6378137 * math.log(math.tan(math.radians(75)))
GCPS = [GroundControlPoint(r, c, 500_000 + 2 * c, 5e6 - 2 * r) for r, c in [(0, 0), (0, 8), (8, 0)]]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"short": 64}, '{"short":64,"long":null}'),
        ({"short": 64, "long": 99, "factor": 1, "gsd": None}, '{"factor":1.0}'),
        ({"gsd": 1, "image_gsd": 2, "short": 64, "factor": None}, '{"short":64,"long":null}'),
        ({"short": None, "long": None, "gsd": 0.5}, '{"gsd":0.5}'),
    ],
)
def test_last_rule_applies_and_is_stored_alone(values, expected):
    scale = Scale(**values)
    assert scale.model_dump_json() == expected
    assert Scale.model_validate_json(expected) == scale
    for rule in ("short", "factor", "gsd"):  # as `dvc exp run -S` sets an existing key
        params, value = scale.dump_params(), 16
        assert rule in params and getattr(Scale(**params | {rule: value}), rule) == value


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "set one of short, factor and gsd"),
        ({"factor": 1, "long": 99}, "long applies only with short"),
        ({"factor": 1, "image_gsd": 1}, "image_gsd applies only with gsd"),
        ({"gsd": 0}, "greater than 0"),
    ],
)
def test_invalid_scale_is_refused(values, message):
    with pytest.raises(UserError, match=message):
        validate_config(Scale, values, "params.yaml")


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        ({}, 0.5 / 0.9996),  # UTM's scale on its central meridian
        ({"transform": build_transform() @ Affine.rotation(30)}, 0.5 / 0.9996),
        ({"transform": build_transform() @ Affine.scale(4, 1)}, 1 / 0.9996),
        ({"crs": "EPSG:2263", "transform": build_transform(1, (1e6, 2e5))}, 0.3048),  # US feet
        # At 60°, a degree is 55,800 m to the east and 111,412 m to the north.
        ({"crs": "EPSG:4326", "transform": build_transform(1e-5, (10, 60))}, 0.78847),
        ({"crs": "EPSG:3857", "transform": build_transform(1, (0, MERCATOR_60N))}, 0.50084),
        ({"transform": None, "gcps": GCPS}, 2 / 0.9996),
        ({"crs": CRS.from_wkt('LOCAL_CS["site",UNIT["foot",0.3048]]')}, 0.1524),
        ({"crs": None}, None),
    ],
)
def test_gsd_is_the_size_on_the_ground(tmp_path, profile, expected):
    path = write_geotiff(tmp_path / "a.tif", PIXELS, **profile)
    assert read_gsd(path, (8, 8)) == (expected and pytest.approx(expected, rel=2e-4))


@pytest.mark.parametrize("world_file", ["NO", "YES"])
@pytest.mark.parametrize(
    ("name", "options"), [("a.png", {}), ("a.tif", {"driver": "GTiff", "profile": "BASELINE"})]
)
def test_sidecars_that_gdal_writes_are_read(tmp_path, name, options, world_file):
    transform, path = build_transform() @ Affine.rotation(10), tmp_path / name
    options = options | {"tfw" if options else "worldfile": world_file}
    profile = {"width": 8, "height": 8, "count": 1, "dtype": "uint8", "transform": transform}
    with rasterio.open(path, "w", crs=UTM, **profile, **options) as file:
        file.write(PIXELS, 1)
    if world_file == "YES":
        (tmp_path / f"{name}.aux.xml").unlink()
        (tmp_path / "a.prj").write_text(CRS.from_string(UTM).to_wkt(version="WKT1_ESRI"))
    georeference = read_georeference(path)
    assert georeference.transform.almost_equals(transform) and georeference.crs.to_epsg() == 32633


def test_file_names_in_a_sidecar_or_a_file_are_not_opened(tmp_path):
    other = write_geotiff(tmp_path / "other.tif", PIXELS)
    (tmp_path / "crs.wkt").write_text(CRS.from_string(UTM).to_wkt())
    Image.fromarray(PIXELS).save(path := tmp_path / "a.tif")
    (tmp_path / "a.tif.aux.xml").write_text(
        f"<PAMDataset><SRS>{tmp_path}/crs.wkt</SRS></PAMDataset>"
    )
    with pytest.raises(UserError, match=r"a\.tif\.aux\.xml cannot be read"):
        read_georeference(path)
    rasterio.shutil.copy(other, tmp_path / "virtual.tif", driver="VRT")
    assert read_georeference(tmp_path / "virtual.tif") is None


def test_gsd_rule_needs_georeferencing_or_image_gsd(tmp_path):
    tile = write_geotiff(tmp_path / "tile.tif", PIXELS)
    Image.fromarray(PIXELS).save(plain := tmp_path / "plain.tif")
    assert compute_resize_factor(Scale(gsd=0.5), tile, (8, 8)) == 1
    scale = Scale(gsd=1, image_gsd=0.25)
    assert compute_resize_factor(scale, tile, (8, 8)) == pytest.approx(0.5, rel=1e-3)
    assert compute_resize_factor(scale, plain, (8, 8)) == 0.25
    with pytest.raises(UserError, match=r"plain\.tif has no georeferencing.*scale\.image_gsd"):
        compute_resize_factor(Scale(gsd=1), plain, (8, 8))
    with pytest.raises(UserError, match="check its CRS"):
        compute_resize_factor(Scale(gsd=0.01), tile, (8, 8))


def test_short_side_shrinks_no_large_input_without_a_note(tmp_path):
    scale, trained, size = Scale(short=264), (528, 528), (2538, 3297)
    mosaic = write_geotiff(tmp_path / "a.tif", PIXELS)
    assert select_inference_factor(scale, trained, mosaic, (600, 600)) == (0.44, ())
    factor, (note,) = select_inference_factor(scale, trained, mosaic, size)
    assert factor == 0.5 and "georeferenced" in note
    factor, (note,) = select_inference_factor(scale, trained, None, size)
    assert factor == 264 / 2538 and "--resize 0.5" in note
    factor, (note,) = select_inference_factor(scale, None, mosaic, size)
    assert factor == 264 / 2538 and "--resize" in note
    assert select_inference_factor(scale, size, None, size) == (264 / 2538, ())
