"""Parse a GeoJSON file, and project its polygons to an image's pixel coordinates."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import numpy as np
from pydantic import AfterValidator, Discriminator, FailFast, TypeAdapter
from rasterio import warp
from rasterio.crs import CRS

from ddb.core.errors import UserError
from ddb.ingestion.annotations.json_documents import parse_json_file, translate_format_errors
from ddb.ingestion.decoding.image_decoder import translate_errors
from ddb.ingestion.scenes.georeference import WGS84, Georeference
from ddb.ingestion.scenes.polygons import compute_bounds, find_overlapping
from ddb.ingestion.scenes.raster import create_gdal_environment
from ddb.ingestion.scenes.scene_header import Size

MAX_GEOJSON_BYTES = 128 * 2**20
MAX_VALUE_COUNT = 8_000_000  # parsing takes a few hundred bytes for each
MAX_MAP_COORDINATE, MAX_PIXEL_COORDINATE = 1e10, 1e9  # GDAL rasterizes with 32-bit integers
BOUNDS_MARGIN = 0.05  # relative; an image's straight edges are curved in another CRS
# As in urn:ogc:def:crs:EPSG::32640, EPSG:32640 and http://www.opengis.net/def/crs/EPSG/0/32640.
CRS_NAME = re.compile(r"(EPSG|ESRI|IGNF|OGC)[:/](?:[\d.]*[:/])?(\w+)$", re.IGNORECASE)


def _convert_ring(positions: list[list[float]]) -> np.ndarray:
    """(N, 2), closed, without heights. Empty if it encloses no area."""
    if any(len(position) < 2 for position in positions):
        raise ValueError("a position needs 2 coordinates")
    ring = np.array([position[:2] for position in positions + positions[:1]]).reshape(-1, 2)
    if not (np.abs(ring) < MAX_MAP_COORDINATE).all():
        raise ValueError(f"coordinates must be finite, and below {MAX_MAP_COORDINATE:g}")
    return ring if len(ring) > 3 else ring[:0]


Ring = Annotated[
    list[Annotated[list[float], FailFast()]], FailFast(), AfterValidator(_convert_ring)
]
Rings = Annotated[list[Ring], FailFast()]


class PolygonGeometry(TypedDict):
    type: Literal["Polygon"]
    coordinates: Rings


class MultiPolygonGeometry(TypedDict):
    type: Literal["MultiPolygon"]
    coordinates: Annotated[list[Rings], FailFast()]


class LinearGeometry(TypedDict):
    type: Literal["Point", "MultiPoint", "LineString", "MultiLineString"]


class GeometryCollection(TypedDict):
    type: Literal["GeometryCollection"]
    geometries: Annotated[list["Geometry"], FailFast()]


Geometry = Annotated[
    PolygonGeometry | MultiPolygonGeometry | LinearGeometry | GeometryCollection,
    Discriminator("type"),
]


class Feature(TypedDict):
    type: Literal["Feature"]
    geometry: Geometry | None
    properties: NotRequired[dict[str, Any] | None]
    crs: NotRequired[dict[str, dict[str, Any] | str] | None]


class FeatureCollection(TypedDict):
    type: Literal["FeatureCollection"]
    features: Annotated[list[Feature], FailFast()]
    crs: NotRequired[dict[str, dict[str, Any] | str] | None]


_ADAPTER: TypeAdapter[Any] = TypeAdapter(
    Annotated[FeatureCollection | Feature, Discriminator("type")]
)


@dataclass(frozen=True, eq=False)
class Layer:
    """The polygons of one file. A multipolygon gives several."""

    path: Path
    crs: CRS | None  # None if the coordinates can only be those of the images' CRS
    polygons: list[list[np.ndarray]]  # the (N, 2) x, y rings of each, the exterior first
    properties: list[dict[str, Any]]  # of each polygon's feature
    bounds: np.ndarray  # (N, 4)
    extent: np.ndarray  # (1, 4): the bounds of all polygons; (0, 4) without any

    def project_polygons(
        self, image: Path, georeference: Georeference, size: Size
    ) -> dict[int, list[np.ndarray]]:
        """The rings, in pixels, of the polygons whose bounds intersect the image, by index."""
        indices = find_overlapping(
            self.bounds, self.compute_footprint(image, georeference, size, BOUNDS_MARGIN)
        ).tolist()
        if not (rings := [ring for index in indices for ring in self.polygons[index]]):
            return {}
        with translate_errors(f"{self.path}, in the CRS of {image},"), create_gdal_environment():
            xs, ys = np.concatenate(rings).T
            if self.crs and georeference.crs and self.crs != georeference.crs:
                xs, ys = np.array(warp.transform(self.crs, georeference.crs, xs, ys))
            points = georeference.convert_to_pixels(xs, ys)
            if not (np.abs(points) < MAX_PIXEL_COORDINATE).all():
                raise ValueError("a polygon reaches far outside that CRS")
        pieces = iter(np.split(points, np.cumsum([len(ring) for ring in rings])))
        projected = [[next(pieces) for _ in self.polygons[index]] for index in indices]
        bounds = compute_bounds([rings[0] for rings in projected])
        return {indices[i]: projected[i] for i in find_overlapping(bounds, (0, 0, *size[::-1]))}

    def compute_footprint(
        self, image: Path, georeference: Georeference, size: Size, margin: float = 0
    ) -> tuple[float, ...]:
        """The image's bounds in this layer's CRS."""
        transform = georeference.fit_transform()
        assert transform
        fractions = np.array([[0, 0, 1, 1], [0, 1, 0, 1]]) * (1 + 2 * margin) - margin
        corners = np.column_stack(transform @ (fractions[0] * size[1], fractions[1] * size[0]))
        box = tuple(compute_bounds([corners])[0])
        if not self.crs or not georeference.crs or self.crs == georeference.crs:
            return box
        with translate_errors(f"{self.path}, in the CRS of {image},"), create_gdal_environment():
            left, top, right, bottom = warp.transform_bounds(georeference.crs, self.crs, *box)
        # Bounds that cross the antimeridian have left > right.
        return (left, top, right, bottom) if left <= right else (-180, top, 180, bottom)


def read_layer(path: Path) -> Layer:
    _validate_value_count(path)
    polygons, properties = [], []
    with translate_format_errors(path, "GeoJSON"):
        document = parse_json_file(path, _ADAPTER, MAX_GEOJSON_BYTES)
        for feature in document.get("features", [document]):
            parts = _list_polygons(feature["geometry"], path)
            polygons += parts
            properties += [feature.get("properties") or {}] * len(parts)
        bounds = compute_bounds([rings[0] for rings in polygons])
        with create_gdal_environment():
            crs = _parse_crs(document.get("crs"), bounds)
    extent = compute_bounds([bounds.reshape(-1, 2)] if polygons else [])
    return Layer(path, crs, polygons, properties, bounds, extent)


def _validate_value_count(path: Path) -> None:
    with translate_errors(path), path.open("rb") as file:
        if file.read(MAX_GEOJSON_BYTES).count(b",") > MAX_VALUE_COUNT:
            raise UserError(
                f"{path} holds over {MAX_VALUE_COUNT:,} values; simplify its polygons, or export "
                "one file for each scene"
            )


def _list_polygons(geometry: Any, path: Path) -> list[list[np.ndarray]]:
    match geometry:
        case None:
            return []
        case {"type": "GeometryCollection", "geometries": members}:
            return [rings for member in members for rings in _list_polygons(member, path)]
        case {"type": "Polygon", "coordinates": rings}:
            polygons = [rings]
        case {"type": "MultiPolygon", "coordinates": polygons}:
            pass
        case _:
            raise UserError(
                f"{path} holds a {geometry['type']}, which covers no pixels; buffer it to a "
                "polygon, or remove it"
            )
    return [[r for r in rings if len(r)] for rings in polygons if rings and len(rings[0])]


def _parse_crs(member: dict[str, Any] | None, bounds: np.ndarray) -> CRS | None:
    """Only an authority's code is passed on: GDAL would open a URL or a file name."""
    if not member:  # QGIS also omits it for a CRS that has no code
        return CRS.from_string(WGS84) if (np.abs(bounds) <= (360, 90, 360, 90)).all() else None
    properties = member.get("properties")
    name = properties.get("name") if isinstance(properties, dict) else None
    if not (match := CRS_NAME.search(str(name))):
        raise ValueError("its `crs` has no name such as urn:ogc:def:crs:EPSG::32633")
    return CRS.from_authority(match[1].upper(), match[2])
