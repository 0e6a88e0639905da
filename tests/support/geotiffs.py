"""GeoTIFF and GeoJSON files, written with rasterio and json."""

import json

import numpy as np
import rasterio
from rasterio import Affine

UTM, ORIGIN = "EPSG:32633", (500_000, 5_000_000)


def build_transform(gsd=0.5, origin=ORIGIN):
    return Affine(gsd, 0, origin[0], 0, -gsd, origin[1])


def write_geotiff(path, values, **profile):
    """`values` is (H, W) or (H, W, C). By default in UTM, at 0.5 m per pixel."""
    bands = np.moveaxis(np.atleast_3d(values), -1, 0)
    path.parent.mkdir(parents=True, exist_ok=True)
    count, height, width = bands.shape
    profile = {"crs": UTM, "transform": build_transform()} | profile
    with rasterio.open(
        path, "w", "GTiff", width, height, count, dtype=bands.dtype, **profile
    ) as file:
        file.write(bands)
    return path


def read_band(path):
    with rasterio.open(path) as file:
        return file.read(1)


def draw_blocks(height, width, band_count=3, seed=0):
    """(H, W, C) uint8 blocks of 16 pixels, without the value 0."""
    shape = (height // 16 + 1, width // 16 + 1, band_count)
    blocks = np.random.default_rng(seed).integers(1, 256, shape, np.uint8)
    return blocks.repeat(16, 0).repeat(16, 1)[:height, :width]


def build_ring(top, left, bottom, right, transform=None):
    """The map coordinates of a rectangle of pixels."""
    corners = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
    return [list((transform or build_transform()) @ corner) for corner in corners]


def build_feature(*rings, **properties):
    geometry = {"type": "Polygon", "coordinates": list(rings)}
    return {"type": "Feature", "properties": properties, "geometry": geometry}


def write_geojson(path, features, crs="urn:ogc:def:crs:EPSG::32633"):
    document = {"type": "FeatureCollection", "name": path.stem, "features": features}
    if crs:
        document["crs"] = {"type": "name", "properties": {"name": crs}}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def lower_scene_limits(monkeypatch):
    """Make a georeferenced file of over 100x100 pixels a scene, with windows of 64."""
    monkeypatch.setattr("ddb.ingestion.scenes.scene_header.MAX_GEOREFERENCED_PIXELS", 100**2)
    monkeypatch.setattr("ddb.ingestion.scenes.splitting.WINDOW_SIDE", 64)
    monkeypatch.setattr("ddb.ingestion.scenes.splitting.MAX_WHOLE_PIXELS", 100**2)
