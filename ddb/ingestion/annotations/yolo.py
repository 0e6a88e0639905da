"""Parse YOLO's label files and class names, and rasterize its polygons."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ddb.core.classes import MAX_CLASSES
from ddb.core.errors import UserError
from ddb.core.text import read_text
from ddb.ingestion.annotations.regions import (
    Region,
    Size,
    compose_regions,
    read_upright_size,
    translate_rasterizer_errors,
    validate_geometry,
)
from ddb.ingestion.decoding.image_decoder import translate_errors
from ddb.ingestion.image_source import Annotations, ImageSource

# Exporters leave vertices slightly outside the image. Pixel coordinates are far beyond this.
MAX_OVERHANG = 0.5
MAX_POLYGONS = 100_000  # of one image


@dataclass(frozen=True, eq=False)
class YoloAnnotations(Annotations):
    path: Path | None  # None if the image has no label file
    polygons: list[tuple[int, np.ndarray]]  # (class index, (N, 2) fractions of width and height)

    def rasterize(self, image: ImageSource) -> np.ndarray:
        """A vertex is rounded to a pixel, and the outline belongs to the polygon.

        That inverts the exporters of Ultralytics and supervision, which trace boundary pixels.
        """
        size = read_upright_size(image)
        with translate_rasterizer_errors(self.path or image):
            polygons = [(index, np.round(points * size[::-1])) for index, points in self.polygons]
            validate_geometry(size, [points for _, points in polygons])
            return compose_regions(size, (_fill_polygon(*pair, size) for pair in polygons))


def _fill_polygon(class_index: int, points: np.ndarray, size: Size) -> Region:
    limits = np.subtract(size[::-1], 1)
    start, end = (bound.clip(0, limits).astype(int) for bound in (points.min(0), points.max(0)))
    pixels = np.zeros((end - start + 1)[::-1], np.uint8)
    cv2.fillPoly(pixels, [(points - start).astype(np.int32)], (1,))
    return Region(class_index, pixels.view(bool), top=int(start[1]), left=int(start[0]))


def read_yolo_labels(path: Path, index_by_id: dict[int, int]) -> YoloAnnotations:
    """Each line is a class id and the x, y pairs of a polygon."""
    with translate_errors(path):
        lines = read_text(path).splitlines()
    if len(lines) > MAX_POLYGONS:
        raise UserError(f"{path} has more than {MAX_POLYGONS} lines; is it a YOLO label file?")
    polygons = []
    for line_number, line in enumerate(lines, start=1):
        try:
            if fields := line.split():
                polygons.append(_parse_polygon(fields, index_by_id))
        except ValueError as error:
            raise UserError(f"{path}, line {line_number}: {error}") from None
    return YoloAnnotations(path, polygons)


def _parse_polygon(fields: list[str], index_by_id: dict[int, int]) -> tuple[int, np.ndarray]:
    try:
        class_id, *coordinates = map(float, fields)
    except ValueError as error:
        raise ValueError(
            f"{error!s:.80}; write `class x1 y1 x2 y2 ...`, with spaces and decimal points"
        ) from None
    if len(coordinates) in (4, 5):
        raise ValueError("a box without a polygon; export YOLO segmentation, or outline the object")
    if len(coordinates) < 6 or len(coordinates) % 2:
        raise ValueError(
            f"{len(coordinates)} numbers follow the class id; write 3 or more x y pairs, "
            "without a confidence"
        )
    if not class_id.is_integer() or int(class_id) not in index_by_id:
        raise ValueError(f"the class id {fields[0]:.20} has no name; add it to the class names")
    points = np.reshape(coordinates, (-1, 2))
    if not (is_valid := abs(points - 0.5) <= 0.5 + MAX_OVERHANG).all():
        raise ValueError(
            f"the coordinate {points[~is_valid][0]:g} is not from 0 to 1; "
            "divide pixels by the image's width and height"
        )
    return index_by_id[int(class_id)], points


def parse_class_names(settings: dict[Any, Any], origin: Path) -> dict[int, str]:
    """Class id -> name, from the `names` and `nc` keys of a data.yaml."""
    names, count = settings.get("names"), settings.get("nc")
    if names is None and isinstance(count, int) and 0 < count <= MAX_CLASSES:
        names = [f"class_{index}" for index in range(count)]  # as Ultralytics names them
    names = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(names, dict) or not all(
        re.fullmatch(r"\d{1,9}", str(key)) and isinstance(name, str | int | float)
        for key, name in names.items()
    ):
        raise UserError(f"{origin} has no valid `names`; write a list, or `0: name` lines")
    if isinstance(count, int) and count != len(names):
        raise UserError(f"{origin} has {len(names)} names, but `nc: {count}`; correct one of them")
    return dict(sorted((int(key), str(name)) for key, name in names.items()))
