"""Rasterize Label Studio's polygons, rectangles, ellipses and brushes."""

import math
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from ddb.core.errors import UserError
from ddb.ingestion.annotations.brush_codec import decode_brush_opacity
from ddb.ingestion.annotations.coco import decode_segmentations
from ddb.ingestion.annotations.label_studio_schema import Geometry, LabeledShape
from ddb.ingestion.annotations.labelme import open_base64_image
from ddb.ingestion.annotations.regions import (
    MAX_TOTAL_AREA,
    Region,
    Size,
    compose_regions,
    read_upright_size,
    threshold_opacity,
    translate_rasterizer_errors,
)
from ddb.ingestion.image_source import Annotations, ImageSource

ELLIPSE_VERTICES = 360
MAX_ASPECT_RATIO_ERROR = 0.02  # relative


@dataclass(frozen=True, eq=False)
class LabelStudioAnnotations(Annotations):
    path: Path
    shapes: list[tuple[int, LabeledShape]]  # (class index, shape)

    def rasterize(self, image: ImageSource) -> np.ndarray:
        """Outlines are filled by pycocotools, so the mask equals that of the COCO export."""
        size = self._find_size(image)
        polygons, brushes = [], []
        with translate_rasterizer_errors(f"{image} in {self.path}"):
            for index, (_, geometry, _) in self.shapes:
                if _is_brush(geometry):
                    brushes.append((index, geometry))
                else:
                    polygons.append((index, [_compute_outline(geometry, size).ravel().tolist()]))
            if len(brushes) * math.prod(size) > MAX_TOTAL_AREA:
                raise ValueError(f"its brushes sum to more than {MAX_TOTAL_AREA} pixels")
            regions = chain(
                decode_segmentations(polygons, size),
                (Region(index, _decode_brush(geometry, size)) for index, geometry in brushes),
            )
            return compose_regions(size, regions)

    def _find_size(self, image: ImageSource) -> Size:
        """That of the brushes, which differs from the image's if the image was resized later."""
        height, width = size = read_upright_size(image)
        for _, shape in self.shapes:
            rows, columns = shape.size or (height, width)
            if abs(rows * width / (columns * height) - 1) > MAX_ASPECT_RATIO_ERROR + 1 / min(size):
                raise UserError(
                    f"{image} is {width}x{height} when upright, but {self.path} labels an image "
                    f"of {columns}x{rows}; use the file that Label Studio showed, with the same "
                    "EXIF orientation"
                )
            if _is_brush(shape.geometry):
                size = rows, columns
        return size


def _is_brush(geometry: Geometry) -> bool:
    return geometry.rle is not None or bool(geometry.imageDataURL)


def _decode_brush(geometry: Geometry, size: Size) -> np.ndarray:
    if geometry.rle is not None:
        return threshold_opacity(decode_brush_opacity(bytes(geometry.rle), size))
    bitmask = open_base64_image((geometry.imageDataURL or "").rpartition(",")[2])
    if bitmask.size[::-1] != size or not bitmask.has_transparency_data:
        raise ValueError(f"`imageDataURL` is not a transparent image of {size[1]}x{size[0]} pixels")
    return threshold_opacity(np.asarray(bitmask.convert("RGBA").getchannel("A")))


def _compute_outline(geometry: Geometry, size: Size) -> np.ndarray:
    """(N, 2) x, y in pixels. A rectangle rotates clockwise about its corner `x`, `y`."""
    pixels_per_percent = np.divide(size[::-1], 100)
    if geometry.points:
        return np.array(geometry.points) * pixels_per_percent
    if geometry.radiusX and geometry.radiusY:
        angles = np.linspace(0, 2 * np.pi, ELLIPSE_VERTICES, endpoint=False)
        offsets = np.c_[geometry.radiusX * np.cos(angles), geometry.radiusY * np.sin(angles)]
    else:
        offsets = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * np.array(
            [geometry.width, geometry.height]
        )
    cos, sin = math.cos(angle := math.radians(geometry.rotation)), math.sin(angle)
    rotated = (offsets * pixels_per_percent) @ np.array([[cos, sin], [-sin, cos]])
    return (geometry.x, geometry.y) * pixels_per_percent + rotated
