"""Find the parts of a scene that hold data, and decode as little of it as possible."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ddb.ingestion.decoding.band_selection import count_bands, extract_bands, is_alpha_measurement
from ddb.ingestion.decoding.image_decoder import PixelData
from ddb.ingestion.decoding.tiff_header import TiffPage
from ddb.ingestion.scenes.raster import open_raster
from ddb.ingestion.scenes.scene_header import get_page_size
from ddb.ingestion.scenes.windows import SceneWindow, generate_windows, map_pixel_arrays

SAMPLE_GRID, SAMPLE_PATCH_SIDE, SEARCH_WINDOW_SIDE = 12, 64, 512


def _has_data(pixels: PixelData) -> bool:
    """Whether any band has a pixel that is not nodata."""
    has_alpha_band, indices = is_alpha_measurement(pixels), range(1, count_bands(pixels) + 1)
    masks = (extract_bands(pixels, [index], has_alpha_band).valid_mask for index in indices)
    return any(valid_mask is None or valid_mask.any() for valid_mask in masks)


def _crop_center(window: SceneWindow, side: int) -> SceneWindow:
    top, left = window.top + (window.height - side) // 2, window.left + (window.width - side) // 2
    return replace(window, top=top, left=left, height=side, width=side)


def select_windows_with_data(
    path: Path, page: TiffPage, windows: Sequence[SceneWindow]
) -> list[SceneWindow]:
    """A window is decoded whole only if its central pixel is nodata."""
    with open_raster(path) as dataset:
        return [
            window
            for window in windows
            if _has_data(_crop_center(window, 1).decode_pixels(dataset, page))
            or _has_data(window.decode_pixels(dataset, page))
        ]


def read_scene_sample(path: Path, page: TiffPage) -> PixelData:
    """A column of patches from all over a scene. It has data unless the scene has none."""
    size = get_page_size(page)
    cells = list(generate_windows(path, size, math.ceil(max(size) / SAMPLE_GRID)))
    side = min(SAMPLE_PATCH_SIDE, *(min(cell.read_size()) for cell in cells))
    with open_raster(path) as dataset:
        patches = [_crop_center(cell, side).decode_pixels(dataset, page) for cell in cells]
        if with_data := list(filter(_has_data, patches)):
            return map_pixel_arrays(lambda *arrays: np.concatenate(arrays), *with_data)
        windows = generate_windows(path, size, SEARCH_WINDOW_SIDE)
        pieces = (window.decode_pixels(dataset, page) for window in windows)
        return next(filter(_has_data, pieces), patches[0])
