"""Merge an image's binary masks, one for each class or object, into class indices."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from ddb.core.errors import UserError, format_truncated_list
from ddb.ingestion.annotations.regions import (
    BACKGROUND,
    Region,
    Size,
    compose_regions,
    read_upright_size,
    threshold_opacity,
    translate_rasterizer_errors,
    validate_geometry,
)
from ddb.ingestion.class_tables.class_table import ClassTable
from ddb.ingestion.class_tables.table_files import build_inline_table
from ddb.ingestion.decoding.image_decoder import read_pixels
from ddb.ingestion.decoding.lossy_masks import threshold_lossy_mask
from ddb.ingestion.decoding.mask_decoder import read_mask
from ddb.ingestion.image_source import Annotations, ImageSource

BLACK_AND_WHITE = build_inline_table({"0": "background", "255": "object"}, "a binary mask")
MIN_SOFT_MAXIMUM = 100  # with a lower maximum, several values are class indices, not soft edges
FLAT_SIDE = 5  # a soft edge has no square of this side with a single value


def read_binary_mask(path: Path) -> np.ndarray:
    """(H, W) bool. The background is 0, black or transparent."""
    pixels = read_pixels(path, is_mask=True)
    if pixels.is_lossy:
        return threshold_lossy_mask(pixels.values, BLACK_AND_WHITE, path).astype(bool)
    values = pixels.values
    if pixels.palette is not None and pixels.palette.any():
        values = pixels.palette.max(axis=1)[values]
    elif values.ndim == 3:
        values = np.maximum.reduce(list(values.transpose(2, 0, 1)))
    if pixels.alpha is not None and not pixels.alpha.all():
        is_uniform = np.ptp(values[pixels.alpha > 0]) == 0 if pixels.alpha.any() else True
        values = pixels.alpha if is_uniform else values * (pixels.alpha > 0)
    is_intermediate = (values != 0) & (values != values.max())
    if is_intermediate.any() and not _is_soft_edge(values, is_intermediate):
        raise UserError(
            f"{path} holds {format_truncated_list(np.unique(values).tolist())}, so it is not a "
            "binary mask; save one class in each file, with 0 as the background"
        )
    return threshold_opacity(values)


def _is_soft_edge(values: np.ndarray, is_intermediate: np.ndarray) -> bool:
    levels, square = values.astype(np.float32), np.ones((FLAT_SIDE, FLAT_SIDE), np.uint8)
    is_flat = cv2.morphologyEx(levels, cv2.MORPH_GRADIENT, square) == 0
    return bool(
        values.max() >= MIN_SOFT_MAXIMUM
        and is_intermediate.mean() < 0.5
        and not (is_flat & is_intermediate).any()
    )


@dataclass(frozen=True, eq=False)
class BinaryMasks(Annotations):
    # (class index, file). With None, `table` gives the class of the file's values.
    files: list[tuple[int | None, Path]]
    table: ClassTable | None = None
    background: int = BACKGROUND

    def rasterize(self, image: ImageSource) -> np.ndarray:
        size = read_upright_size(self.files[0][1])
        with translate_rasterizer_errors(image):
            validate_geometry(size)
        return compose_regions(size, self._read_regions(size), self.background)

    def _read_regions(self, size: Size) -> Iterator[Region]:
        for class_index, path in self.files:
            for index, pixels in self._read_objects(class_index, path):
                if pixels.shape != size:
                    raise UserError(
                        f"{path} is {pixels.shape[1]}x{pixels.shape[0]}, but {self.files[0][1]} "
                        f"is {size[1]}x{size[0]}; export an image's masks at one size"
                    )
                left, top, width, height = cv2.boundingRect(pixels.view(np.uint8))
                yield Region(index, pixels[top : top + height, left : left + width], top, left)

    def _read_objects(self, class_index: int | None, path: Path) -> list[tuple[int, np.ndarray]]:
        """(class index, (H, W) bool) pairs."""
        if class_index is not None:
            return [(class_index, read_binary_mask(path))]
        assert self.table
        labels = read_mask(path, self.table).labels
        indices = np.unique(labels[labels != self.background]).tolist()
        return [(index, labels == index) for index in indices]
