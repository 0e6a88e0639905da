"""Rasterize COCO's polygons and RLE masks with pycocotools."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from ddb.core.errors import UserError
from ddb.ingestion.annotations.coco_schema import decode_run_lengths
from ddb.ingestion.annotations.regions import (
    Region,
    Size,
    compose_regions,
    read_upright_size,
    translate_rasterizer_errors,
    validate_geometry,
)
from ddb.ingestion.decoding.image_decoder import read_size
from ddb.ingestion.image_source import Annotations, ImageSource


@dataclass(frozen=True, eq=False)
class CocoAnnotations(Annotations):
    """COCO's annotations of one image."""

    size: Size
    regions: list[tuple[int, Any]]  # (class index, polygons or RLE)
    # Label Studio multiplies fractions of the upright image by the size before EXIF rotation.
    is_from_label_studio: bool = False

    def rasterize(self, image: ImageSource) -> np.ndarray:
        upright_size = read_upright_size(image)
        size, regions = self.size, self.regions
        if upright_size != read_size(image) and _is_transposed(size, upright_size):
            size, regions = upright_size, self._get_upright_regions(image, upright_size)
        with translate_rasterizer_errors(image):
            return compose_regions(size, decode_segmentations(regions, size))

    def _get_upright_regions(self, image: ImageSource, size: Size) -> list[tuple[int, Any]]:
        has_run_lengths = any(isinstance(segmentation, dict) for _, segmentation in self.regions)
        if self.regions and (has_run_lengths or not self.is_from_label_studio):
            # Tools write the stored size both with upright coordinates and with stored ones.
            raise UserError(
                f"{image} is {size[1]}x{size[0]} after its EXIF rotation, but its COCO entry says "
                f"{self.size[1]}x{self.size[0]}, so the annotations' orientation is ambiguous. If "
                "they were drawn on the unrotated image, remove its EXIF orientation tag. If on "
                "the upright image, save it upright and export them again"
            )
        factors = np.divide(size, self.size)[::-1]
        return [
            (index, [(np.reshape(xy, (-1, 2)) * factors).ravel().tolist() for xy in polygons])
            for index, polygons in self.regions
        ]


def _is_transposed(size: Size, other: Size) -> bool:
    return (size[0] - size[1]) * (other[0] - other[1]) < 0


def decode_segmentations(regions: list[tuple[int, Any]], size: Size) -> Iterator[Region]:
    """Validate all (class index, polygons or RLE) pairs at once, and decode them lazily."""
    # pycocotools would read four numbers as a box; two points enclose no area.
    regions = [
        (index, [xy for xy in shape if len(xy) >= 6] if isinstance(shape, list) else shape)
        for index, shape in regions
    ]
    polygons = [xy for _, shape in regions if isinstance(shape, list) for xy in shape]
    validate_geometry(size, [np.reshape(xy, (-1, 2)) for xy in polygons])
    return (
        _decode_region(index, _compute_run_lengths(shape, size), size[0])
        for index, shape in regions
        if shape
    )


def _compute_run_lengths(segmentation: Any, size: Size) -> np.ndarray:
    # pycocotools' own decoder warns under NumPy 2, and no thread can silence a warning.
    if isinstance(segmentation, list):
        merged = coco_mask.merge(coco_mask.frPyObjects(segmentation, *size))
        return decode_run_lengths(merged["counts"].decode())
    if tuple(segmentation["size"]) != size:
        raise ValueError(f"a region of size {segmentation['size']} is in an image of {list(size)}")
    counts = segmentation["counts"]
    return decode_run_lengths(counts) if isinstance(counts, str) else np.array(counts, np.int64)


def _decode_region(class_index: int, runs: np.ndarray, height: int) -> Region:
    """Expand the columns that the region touches. `runs` alternate, starting with background."""
    left, first_run = divmod(int(runs[0]), height)
    if len(runs) % 2:
        runs[-1] %= height
    runs[0] = first_run
    pixels = (np.arange(len(runs)) % 2 == 1).repeat(runs).reshape(-1, height).T
    return Region(class_index, pixels, left=left)
