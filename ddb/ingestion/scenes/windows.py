"""A rectangle of a scene, as an image of a dataset."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, product
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from ddb.core.errors import UserError
from ddb.ingestion.decoding.image_decoder import PixelData, has_high_bit_depth, read_pixels
from ddb.ingestion.decoding.tiff_header import SIGNED_INTEGER, Tag, TiffPage
from ddb.ingestion.image_source import Annotations, ImagePart, ImageSource
from ddb.ingestion.scenes.scene_header import Size, compute_pixel_bytes, read_scene_page

if TYPE_CHECKING:
    from rasterio.io import DatasetReader

MAX_STRIP_BYTES = 256 * 2**20  # of the rows of a striped TIFF that are decoded together


@dataclass(frozen=True)
class SceneWindow(ImagePart):
    top: int
    left: int
    height: int
    width: int
    scene_size: Size

    @classmethod
    def from_region(cls, path: Path, region: tuple[slice, slice], scene_size: Size) -> Self:
        rows, columns = region
        height, width = rows.stop - rows.start, columns.stop - columns.start
        return cls(path, rows.start, columns.start, height, width, scene_size)

    def __str__(self) -> str:
        return f"{self.path} (window at row {self.top}, column {self.left})"

    @property
    def region(self) -> tuple[slice, slice]:
        return np.s_[self.top : self.top + self.height, self.left : self.left + self.width]

    def contains_window(self, other: "SceneWindow") -> bool:
        return all(
            outer.start <= inner.start and inner.stop <= outer.stop
            for outer, inner in zip(self.region, other.region, strict=True)
        )

    def read_size(self) -> Size:
        return self.height, self.width

    def has_high_bit_depth(self) -> bool:
        if (page := read_scene_page(self.path)) is None:
            return has_high_bit_depth(self.path)
        return page.bit_depth > 8 or page.tags.get(Tag.SAMPLE_FORMAT) == SIGNED_INTEGER

    def read_pixels(self, is_mask: bool = False) -> PixelData:
        """A file without tiles is decoded in larger pieces, which the next windows share."""
        key = (self.path, is_mask, self.path.stat().st_mtime_ns if self.path.exists() else 0)
        if (page := read_scene_page(self.path)) is None:
            return _cache.read_window(
                key, self, self.expand_to_scene(), lambda _: read_pixels(self.path, is_mask)
            )
        from ddb.ingestion.scenes.raster import open_raster

        with open_raster(self.path) as dataset:
            if dataset.block_shapes[0][1] < dataset.width:
                return self.decode_pixels(dataset, page, is_mask)
            max_width = max(self.width, MAX_STRIP_BYTES // compute_pixel_bytes(page) // self.height)
            left = 0 if dataset.width <= max_width else self.left
            strip = replace(self, left=left, width=min(max_width, dataset.width - left))
            return _cache.read_window(
                key, self, strip, lambda window: window.decode_pixels(dataset, page, is_mask)
            )

    def decode_pixels(
        self, dataset: "DatasetReader", page: TiffPage, is_mask: bool = False
    ) -> PixelData:
        """From the open file, whose header is `page`."""
        from ddb.ingestion.scenes.raster import decode_region

        return decode_region(dataset, page, self.path, self.region, is_mask)

    def expand_to_scene(self) -> "SceneWindow":
        return SceneWindow(self.path, 0, 0, *self.scene_size, self.scene_size)


@dataclass(frozen=True, eq=False)
class CroppedAnnotations(Annotations):
    """A window of annotations that can only be rasterized for the whole image."""

    annotations: Annotations

    def rasterize(self, image: ImageSource) -> np.ndarray:
        assert isinstance(image, SceneWindow)

        def rasterize_scene(scene: SceneWindow) -> PixelData:
            labels = self.annotations.rasterize(scene.path)
            if labels.shape != scene.scene_size:
                raise UserError(
                    f"{scene.path} is {scene.width}x{scene.height}, but its annotations are for "
                    f"{labels.shape[1]}x{labels.shape[0]}; export them again"
                )
            return PixelData(labels, None, None, 1)

        scene = image.expand_to_scene()
        return _cache.read_window((image.path, self), image, scene, rasterize_scene).values


def generate_windows(path: Path, size: Size, max_side: int) -> Iterator[SceneWindow]:
    """Windows of nearly equal size that partition the scene, row by row."""

    def split_axis(length: int) -> Iterator[slice]:
        count = math.ceil(length / max_side)
        bounds = (length * index // count for index in range(count + 1))
        return (slice(*pair) for pair in pairwise(bounds))

    for region in product(split_axis(size[0]), split_axis(size[1])):
        yield SceneWindow.from_region(path, region, size)


def map_pixel_arrays(function: Callable[..., np.ndarray], *pieces: PixelData) -> PixelData:
    """Apply `function` to the corresponding (H, W, ...) arrays of `pieces` of one file."""
    names = [n for n in ("values", "alpha", "valid_mask") if getattr(pieces[0], n) is not None]
    arrays = {name: function(*(getattr(piece, name) for piece in pieces)) for name in names}
    return pieces[0]._replace(**arrays)  # type: ignore[arg-type]


class _CacheEntry(NamedTuple):
    key: object
    window: SceneWindow
    pixels: PixelData


class _WindowCache:
    """The pieces that were decoded last: enough for an image and its mask at a change of rows."""

    def __init__(self) -> None:
        self.entries: deque[_CacheEntry] = deque(maxlen=3)
        self.lock = threading.Lock()

    def read_window(
        self,
        key: object,
        window: SceneWindow,
        piece: SceneWindow,
        decode: Callable[[SceneWindow], PixelData],
    ) -> PixelData:
        """A copy of `window`. On a miss, `decode(piece)` is cached, which contains it."""
        with self.lock:
            hits = (e for e in self.entries if e.key == key and e.window.contains_window(window))
            if (entry := next(hits, None)) is None:
                if len(self.entries) == self.entries.maxlen:
                    self.entries.popleft()  # before the next piece is allocated
                self.entries.append(entry := _CacheEntry(key, piece, decode(piece)))
        top, left = window.top - entry.window.top, window.left - entry.window.left
        region = replace(window, top=top, left=left).region
        return map_pixel_arrays(lambda array: array[region].copy(), entry.pixels)


_cache = _WindowCache()


def clear_window_cache() -> None:
    with _cache.lock:
        _cache.entries.clear()
