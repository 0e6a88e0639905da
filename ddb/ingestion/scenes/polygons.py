"""Labels as polygons in a scene's pixel coordinates."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ddb.ingestion.decoding.image_decoder import read_size
from ddb.ingestion.image_source import Annotations, ImageSource
from ddb.ingestion.scenes.windows import SceneWindow


class Polygon(NamedTuple):
    class_index: int
    rings: list[np.ndarray]  # (N, 2) float64 x, y: the exterior, and then the holes

    def compute_area(self) -> float:
        areas = []
        for ring in self.rings:
            x, y = (ring - ring[0]).T
            areas.append(abs(x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2)
        return float(areas[0] - sum(areas[1:]))


def compute_bounds(rings: list[np.ndarray]) -> np.ndarray:
    """(N, 4): left, top, right and bottom, as the minimum and maximum of x and y."""
    return np.array([(*ring.min(0), *ring.max(0)) for ring in rings]).reshape(-1, 4)


def find_overlapping(bounds: np.ndarray, box: tuple[float, ...]) -> np.ndarray:
    """The indices of the (N, 4) `bounds` that intersect `box`."""
    return np.flatnonzero(((bounds[:, :2] < box[2:]) & (bounds[:, 2:] > box[:2])).all(1))


@dataclass(frozen=True, eq=False)
class PolygonAnnotations(Annotations):
    polygons: list[Polygon]  # in the order of drawing
    bounds: np.ndarray  # (N, 4), of their exteriors
    background: int  # the class of the pixels outside all polygons

    @classmethod
    def from_polygons(cls, polygons: list[Polygon], background: int) -> "PolygonAnnotations":
        """The smaller polygon is on top, or the later of two equal ones."""
        polygons = sorted(polygons, key=lambda polygon: -round(polygon.compute_area(), 3))
        return cls(polygons, compute_bounds([polygon.rings[0] for polygon in polygons]), background)

    def select_window(self, window: SceneWindow) -> "PolygonAnnotations":
        rows, columns = window.region
        indices = find_overlapping(
            self.bounds, (columns.start, rows.start, columns.stop, rows.stop)
        )
        return replace(
            self, polygons=[self.polygons[index] for index in indices], bounds=self.bounds[indices]
        )

    def rasterize(self, image: ImageSource) -> np.ndarray:
        """A pixel belongs to a polygon that contains its center, as in GDAL."""
        from rasterio import Affine, features

        from ddb.ingestion.scenes.raster import create_gdal_environment

        labels = np.full(read_size(image), self.background, np.uint8)
        if not self.polygons:
            return labels
        origin = (image.left, image.top) if isinstance(image, SceneWindow) else (0, 0)
        shapes = [
            ({"type": "Polygon", "coordinates": [ring.tolist() for ring in rings]}, class_index)
            for class_index, rings in self.polygons
        ]
        with create_gdal_environment():
            features.rasterize(shapes, out=labels, transform=Affine.translation(*origin))
        return labels
