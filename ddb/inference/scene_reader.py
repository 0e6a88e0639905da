"""The sliding windows of a scene, preprocessed one at a time. It does not import torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ddb.core.errors import UserError
from ddb.core.parallel import threaded_map
from ddb.inference.preprocessing import DecodedImage, PixelConverter, Preprocessor
from ddb.inference.tiling import Tile, generate_tiles
from ddb.ingestion.scenes.scene_header import (
    MAX_SCENE_PIXELS,
    Size,
    compute_pixel_bytes,
    get_page_size,
    is_scene,
    read_scene_page,
    validate_scene_size,
)
from ddb.ingestion.scenes.windows import SceneWindow, clear_window_cache

MAX_TILE_SIDE, MAX_TILE_BYTES = 4096, 128 * 2**20  # as stored


def is_scene_file(path: Path) -> bool:
    """False for a file whose header is invalid, which is reported when it is read."""
    try:
        return (page := read_scene_page(path)) is not None and is_scene(path, page)
    except UserError:
        return False


@dataclass(frozen=True)
class SceneReader:
    path: Path
    size: Size
    tiles: list[Tile]
    converter: PixelConverter
    resize_factor: float
    notes: tuple[str, ...]

    @classmethod
    def from_file(cls, path: Path, preprocessor: Preprocessor) -> Self:
        """Bands and ranges are fitted once, so that all windows are mapped alike."""
        from ddb.ingestion.scenes.sampling import read_scene_sample

        page = read_scene_page(path)
        assert page
        validate_scene_size(path, page)
        size = get_page_size(page)
        factor, scale_notes = preprocessor.select_factor(path, size)
        if math.prod(size) * factor**2 > MAX_SCENE_PIXELS:
            raise UserError(f"{path} would be too large once resized; give a smaller resize factor")
        converter, notes = preprocessor.build_converter(read_scene_sample(path, page), path)
        side = min(
            int(preprocessor.options.window / (factor * max(preprocessor.scale_factors))),
            math.isqrt(MAX_TILE_BYTES // compute_pixel_bytes(page)),
            MAX_TILE_SIDE,
        )
        tiles = list(generate_tiles(*size, side))
        return cls(path, size, tiles, converter, factor, (*notes, *scale_notes))

    def iterate_windows(self) -> Iterator[tuple[Tile, DecodedImage]]:
        """Each tile with the pixels of its window, in row-major order."""
        try:
            yield from threaded_map(self._decode_window, self.tiles, prefetch_count=1)
        finally:
            clear_window_cache()

    def _decode_window(self, tile: Tile) -> tuple[Tile, DecodedImage]:
        pixels = SceneWindow.from_region(self.path, tile.window, self.size).read_pixels()
        image, valid_mask = self.converter(pixels)
        return tile, DecodedImage(image, (), valid_mask, self.resize_factor)
