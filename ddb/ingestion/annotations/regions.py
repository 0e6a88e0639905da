"""What all annotation formats share: limits, the image's size, and the overlap of regions."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ddb.core.classes import IGNORE_INDEX, IGNORE_NAME
from ddb.core.errors import UserError
from ddb.ingestion.class_tables.class_table import ClassRow, ClassTable, build_class_table
from ddb.ingestion.decoding.image_decoder import MAX_PIXELS, read_orientation, read_size
from ddb.ingestion.image_source import ImageSource

BACKGROUND, BACKGROUND_NAME = 0, "background"
# The rasterizers' time grows with these. pycocotools also allocates about 100 bytes for each pixel
# of a perimeter.
MAX_PERIMETER = 4_000_000
MAX_TOTAL_AREA = 10_000_000_000  # of the bounding boxes of one image's shapes

Size = tuple[int, int]  # (height, width)


class Region(NamedTuple):
    """The pixels of one object."""

    class_index: int
    pixels: np.ndarray  # (h, w) bool; it may cross the image's border
    top: int = 0
    left: int = 0

    def clip_to_image(self, size: Size) -> tuple[tuple[slice, slice], np.ndarray]:
        """The window of the image that the region covers, and its pixels there."""
        top, left = max(self.top, 0), max(self.left, 0)
        pixels = self.pixels[top - self.top :, left - self.left :]
        pixels = pixels[: max(size[0] - top, 0), : max(size[1] - left, 0)]
        return np.s_[top : top + pixels.shape[0], left : left + pixels.shape[1]], pixels


def compose_regions(
    size: Size, regions: Iterable[Region], background: int = BACKGROUND
) -> np.ndarray:
    """(H, W) uint8 class indices. The smaller region is on top, or the later of two equal ones."""
    labels = np.full(size, background, np.uint8)
    priorities = np.zeros(size, np.uint32)
    for region in regions:
        window, pixels = region.clip_to_image(size)
        priority = labels.size - int(np.count_nonzero(pixels))
        is_on_top = pixels & (priorities[window] <= priority)
        np.copyto(labels[window], region.class_index, where=is_on_top)
        np.copyto(priorities[window], priority, where=is_on_top)
    return labels


def build_region_table(names: Iterable[str], origin: object) -> ClassTable:
    """`background`, for the pixels outside all regions, and then `names`."""
    rows = [ClassRow(BACKGROUND_NAME), *map(ClassRow, names), ClassRow(IGNORE_NAME, IGNORE_INDEX)]
    return build_class_table(rows, origin)


def get_class_index(table: ClassTable, name: str) -> int:
    return int(table.classes.build_lookup_table([name])[0])


def read_upright_size(image: ImageSource) -> Size:
    """The size after the EXIF orientation is applied, from the header alone."""
    height, width = read_size(image)
    return (width, height) if read_orientation(image) >= 5 else (height, width)


@contextmanager
def translate_rasterizer_errors(origin: object) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # pycocotools raises bare Exceptions
        raise UserError(
            f"the annotations of {origin} cannot be rasterized ({error}); export them again"
        ) from None


def validate_geometry(size: Size, polygons: Sequence[np.ndarray] = ()) -> None:
    """Bound a rasterizer's time and memory. Raises ValueError.

    An (N, 2) polygon of x, y pixels may cross the image's border, but not by orders of magnitude.
    """
    height, width = size
    if not 0 < height * width <= MAX_PIXELS:
        raise ValueError(f"its size is given as {width}x{height}")
    total_area = 0.0
    for points in polygons:
        if (distance := np.abs(points).max()) > 100 * max(size):
            raise ValueError(
                f"the coordinate {distance:g} is far outside its {width}x{height} pixels"
            )
        if np.abs(np.diff(points, axis=0)).max(axis=1).sum() > MAX_PERIMETER:
            raise ValueError(f"a polygon's perimeter is more than {MAX_PERIMETER} pixels")
        total_area += np.ptp(points.clip(0, (width, height)), axis=0).prod()
    if total_area > MAX_TOTAL_AREA:
        raise ValueError(
            f"the bounding boxes of its {len(polygons)} shapes sum to more than "
            f"{MAX_TOTAL_AREA} pixels"
        )


def threshold_opacity(opacity: np.ndarray) -> np.ndarray:
    """(H, W) bool: above half of the maximum, since a brush has soft edges and any opacity."""
    return opacity > opacity.max() / 2
