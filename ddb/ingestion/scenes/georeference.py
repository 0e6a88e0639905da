"""An image's position on the ground, from GeoTIFF tags or from sidecar files.

Sidecar files are parsed here and not by GDAL, which would open any file or URL that they name.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from rasterio import Affine, warp
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.rpc import RPC
from rasterio.transform import GCPTransformer, RPCTransformer, from_gcps

from ddb.core.text import read_text
from ddb.ingestion.decoding.image_decoder import translate_errors
from ddb.ingestion.decoding.tiff_header import is_tiff
from ddb.ingestion.scenes.raster import create_gdal_environment, open_raster

WGS84, GEOCENTRIC = "EPSG:4326", "EPSG:4978"


@dataclass(frozen=True)
class Georeference:
    crs: CRS | None = None  # of `transform` or `gcps`
    transform: Affine | None = None  # from (column, row) of a pixel's corner to (x, y)
    gcps: tuple[GroundControlPoint, ...] = ()
    rpcs: RPC | None = None

    def fit_transform(self) -> Affine | None:
        """`transform`, or else the least-squares fit to the ground control points."""
        return self.transform or (from_gcps(self.gcps) if len(self.gcps) >= 3 else None)

    def convert_to_pixels(self, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
        """(N, 2) columns and rows of (N,) coordinates in `crs`."""
        if self.transform:
            return np.column_stack(~self.transform @ (xs, ys))
        with GCPTransformer(list(self.gcps)) as transformer:
            return np.column_stack(transformer.rowcol(xs, ys, op=np.positive)[::-1])

    def compute_gsd(self, height: int, width: int) -> float | None:
        """The square root of the central pixel's ground area, in meters. None without a CRS."""
        columns, rows = width / 2 + np.array([0, 1, 0]), height / 2 + np.array([0, 0, 1])
        with create_gdal_environment():
            if (transform := self.fit_transform()) and (crs := self.crs):
                if not crs.is_geographic and not crs.is_projected:  # a local grid
                    return float(math.sqrt(abs(transform.determinant)) * crs.units_factor[1])
                xs, ys = transform @ (columns, rows)
            elif self.rpcs:
                with RPCTransformer(self.rpcs) as transformer:
                    crs, (xs, ys) = WGS84, transformer.xy(rows, columns, self.rpcs.height_off)
            else:
                return None
            origin, right, below = np.array(warp.transform(crs, GEOCENTRIC, xs, ys, [0] * 3)).T
        gsd = math.sqrt(np.linalg.norm(np.cross(right - origin, below - origin)))
        return gsd if 0 < gsd < math.inf else None


def read_georeference(path: Path) -> Georeference | None:
    """As in GDAL, NAME.aux.xml overrides the tags, and they override a world file."""
    with translate_errors(path), path.open("rb") as file:
        has_tags = is_tiff(file)
    result = _read_tags(path) if has_tags else Georeference()
    if sidecar := _find_sidecar(path, [f"{path.suffix}.aux.xml"]):
        with translate_errors(sidecar), create_gdal_environment():
            result = _apply_auxiliary_metadata(result, read_text(sidecar))
    extension = path.suffix[1:]
    world_suffixes = [f".{extension[:1]}{extension[-1:]}w", f".{extension}w", ".wld"]
    if not result.transform and (sidecar := _find_sidecar(path, world_suffixes)):
        with translate_errors(sidecar):
            result = replace(result, transform=_parse_world_file(read_text(sidecar)))
    if result.transform and not result.crs and (sidecar := _find_sidecar(path, [".prj"])):
        with translate_errors(sidecar), create_gdal_environment():
            result = replace(result, crs=CRS.from_wkt(read_text(sidecar).strip()))
    return result if result.transform or result.gcps or result.rpcs else None


def _read_tags(path: Path) -> Georeference:
    with open_raster(path) as dataset:
        gcps, gcp_crs = dataset.gcps
        transform = None if dataset.transform.is_identity else dataset.transform
        return Georeference(dataset.crs or gcp_crs, transform, tuple(gcps), dataset.rpcs)


def _find_sidecar(path: Path, suffixes: list[str]) -> Path | None:
    variants = [v for suffix in suffixes for v in (suffix, suffix.lower(), suffix.upper())]
    candidates = (path.with_name(path.stem + suffix) for suffix in variants)
    return next(filter(Path.is_file, candidates), None)


def _parse_coefficients(fields: list[str]) -> list[float]:
    coefficients = [float(field) for field in fields]
    if len(coefficients) != 6 or not all(map(math.isfinite, coefficients)):
        raise ValueError("a geotransform has 6 finite numbers")
    return coefficients


def _parse_world_file(text: str) -> Affine:
    """A world file locates the center of the first pixel, and may have decimal commas."""
    a, d, b, e, x, y = _parse_coefficients(text.replace(",", ".").split())
    return Affine(a, b, x, d, e, y) @ Affine.translation(-0.5, -0.5)


def _apply_auxiliary_metadata(georeference: Georeference, text: str) -> Georeference:
    root = ElementTree.fromstring(text)
    if coefficients := root.findtext("GeoTransform"):
        transform = Affine.from_gdal(*_parse_coefficients(coefficients.split(",")))
        georeference = replace(georeference, transform=transform)
    wkt = root.findtext("SRS")
    if (gcp_list := root.find("GCPList")) is not None and not georeference.transform:
        gcps = tuple(
            GroundControlPoint(
                *(float(gcp.get(key, 0)) for key in ("Line", "Pixel", "X", "Y", "Z"))
            )
            for gcp in gcp_list.iter("GCP")
        )
        georeference, wkt = replace(georeference, gcps=gcps), gcp_list.get("Projection")
    return replace(georeference, crs=CRS.from_wkt(wkt)) if wkt else georeference
