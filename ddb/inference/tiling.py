"""Overlapping windows over an image that is too large for one pass."""

import math
from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

Region = tuple[slice, slice]
WINDOW = 1536  # holds a whole frame of 2048x1024
MARGIN_FRACTION = 1 / 8  # of a window's side, per edge: context whose predictions are discarded


class Tile(NamedTuple):
    window: Region  # of the image
    output_region: Region  # of the image
    region_in_window: Region  # the same pixels, within the window


def _split_axis(length: int, window_size: int) -> Iterator[tuple[slice, slice, slice]]:
    margin = int(MARGIN_FRACTION * window_size)
    tile_count = 1 if length <= window_size else math.ceil(length / (window_size - 2 * margin))
    for start, stop in pairwise(length * index // tile_count for index in range(tile_count + 1)):
        first, last = max(start - margin, 0), min(stop + margin, length)
        yield slice(first, last), slice(start, stop), slice(start - first, stop - first)


def generate_tiles(height: int, width: int, window_size: int) -> Iterator[Tile]:
    """A single tile up to `window_size`² pixels. The output regions partition the image."""
    window_size = max(height, width) if height * width <= window_size**2 else max(window_size, 1)
    for rows, columns in product(_split_axis(height, window_size), _split_axis(width, window_size)):
        yield Tile(*zip(rows, columns, strict=True))
